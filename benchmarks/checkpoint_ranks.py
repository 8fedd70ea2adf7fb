"""The jobs that checkpoints.py submits."""

import json
import os
import sys
import time

from yarn_gpu import training

run = training.attach()


def step_done(calls):
    for _ in range(9):
        started = time.perf_counter()
        for step in range(run.step + 1, run.step + 1 + int(calls)):
            run.step_done(step)
        print(json.dumps({"call_s": (time.perf_counter() - started) / calls}))


def steps(step_s):
    """Ranks keep in step by the clock, as they would by a collective."""
    first = run.step + 1
    for step in range(first, 10**9):
        time.sleep(step_s - time.time() % step_s)
        print(json.dumps({"step": step, "time": time.time()}))
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / f"shard-{run.rank}").write_text(str(step))


def big(gigabytes):
    # A small job could end before the benchmark has found its worker.
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.02)
    if run.resume_from:
        print(json.dumps({"restored_bytes": (run.resume_from / "weights").stat().st_size}))
        return
    with run.checkpoint() as folder, (folder / "weights").open("wb") as file:
        piece = os.urandom(10**6)
        for _ in range(int(gigabytes * 1000)):
            file.write(piece)


{"step_done": step_done, "steps": steps, "big": big}[sys.argv[1]](*map(float, sys.argv[2:]))
