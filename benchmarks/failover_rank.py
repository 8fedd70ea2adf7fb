"""A rank of failover.py's long jobs, which train until a file exists: failover_rank.py GATE."""

import sys
import time
from pathlib import Path

from yarn_gpu import training

if __name__ == "__main__":
    run, gate, step = training.attach(), Path(sys.argv[1]), 0
    while not gate.exists():
        time.sleep(0.2)
        print(f"step {(step := step + 1)}", flush=True)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "step").write_text(str(step))
