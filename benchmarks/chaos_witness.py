"""Runs a rank's script for chaos.py, and notes what it does: chaos_witness.py FOLDER SCRIPT ARG...

It takes kernel locks on the rank's place in the job and on its GPUs, so a doubled job or GPU leaves
a mark.
"""

import fcntl
import json
import os
import runpy
import sys
import time
from pathlib import Path


def hold_alone(witness, name):
    """The kernel keeps the lock for as long as this process lives."""
    lock = os.open(witness / "locks" / name, os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        (witness / "clashes" / f"{name}-{os.getpid()}").touch()


def main():
    witness, job, rank = Path(sys.argv[1]), os.environ["YARN_GPU_JOB_ID"], os.environ["RANK"]
    where = {"attempt": int(os.environ["YARN_GPU_ATTEMPT"]), "folder": os.getcwd()}

    def note(event, **more):
        line = {"event": event, "at_s": time.monotonic(), **where, **more}
        with (witness / "events" / job).open("a") as events:
            events.write(json.dumps(line) + "\n")

    hold_alone(witness, f"{job}-rank-{rank}")
    # The ranks of one worker all see its GPUs.
    if os.environ["LOCAL_RANK"] == "0":
        for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
            hold_alone(witness, gpu)
    note("started")
    del sys.argv[:2]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        note("raised", error=repr(error))
        raise
    note("finished")


if __name__ == "__main__":
    main()
