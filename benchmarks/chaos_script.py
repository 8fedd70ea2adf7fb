"""Scripts that chaos.py submits, written as for a laptop: chaos_script.py KIND SEED STEPS STEP_S.

They know nothing of yarn-gpu. Each rank works alone, in a folder of its own.
"""

import hashlib
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

# Large enough to be stored as a file of its own, and not in a pack.
MODEL_BYTES = 5 << 20
SAVE_EVERY_STEPS = 30


def model_of(state):
    return state.encode() + random.Random(state).randbytes(MODEL_BYTES)


def save(folder, step, state):
    folder.mkdir(exist_ok=True)
    (folder / "model.bin").write_bytes(model_of(state))
    (folder / "step.txt").write_text(f"{step} {state}")


def load(folder):
    step, state = (folder / "step.txt").read_text().split()
    if (folder / "model.bin").read_bytes() != model_of(state):
        raise ValueError(f"The files of {folder} are not those of one save.")
    return int(step), state


def numbered_saves(out):
    return sorted(out.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))


def train(kind, seed, steps, step_s):
    out = Path(f"out-{os.environ.get('RANK', '0')}")
    out.mkdir(exist_ok=True)
    stops = []
    if kind == "saves on a signal":
        signal.signal(signal.SIGUSR1, lambda *_: stops.append(True))
    saves = [*numbered_saves(out), *out.glob("last")]
    done, state = load(saves[-1]) if saves else (0, f"{seed} {out}")
    with (out / "history.csv").open("a+") as history:
        history.seek(0)
        history.truncate(sum(map(len, history.readlines()[:done])))
        for step in range(done + 1, steps + 1):
            time.sleep(step_s)
            state = hashlib.sha256(f"{state} {step}".encode()).hexdigest()
            print(f"{step},{state}", file=history, flush=True)
            if kind == "saves by itself" and step % SAVE_EVERY_STEPS == 0:
                save(out / f"checkpoint-{step}", step, state)
                for old in numbered_saves(out)[:-2]:
                    shutil.rmtree(old)
            elif kind == "saves on a signal" and (stops or step == steps):
                save(out / "last", step, state)
                if step < steps:
                    sys.exit(0)
    (out / "final.bin").write_bytes(model_of(state))
    (out / "predict.sh").write_text(f"echo {state}\n")
    (out / "predict.sh").chmod(0o755)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
