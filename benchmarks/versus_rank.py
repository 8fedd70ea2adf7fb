"""A rank in every arm of a comparison: versus_rank.py FOLDER JOB GPUS STEPS [saves].

It has one simulated GPU. A step sleeps, then sums over the gang. Ranks that share a GPU share its
time equally, so with N of them a step takes N times as long. That is kind to an arm that
double-books, since real jobs would also run out of GPU memory.
"""

import array
import contextlib
import fcntl
import json
import os
import sys
import time
from pathlib import Path

from versus_workload import NODE_GPUS, STEP_S


def tenants(gpu):
    """The live processes on it."""
    return sum(Path("/proc", pid).exists() for pid in os.listdir(gpu))


@contextlib.contextmanager
def held_gpu(folder):
    """yarn-gpu names the device. YARN only counts, so a plain rank takes its node's least used."""
    if "YARN_GPU_JOB_ID" in os.environ:
        names = [os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]]
    else:
        names = [f"{os.environ['NM_PORT']}-{index}" for index in range(NODE_GPUS)]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in names:
            (folder / name).mkdir(exist_ok=True)
        gpu = min((folder / name for name in names), key=tenants)
        (mark := gpu / str(os.getpid())).touch()
    try:
        yield gpu
    finally:
        mark.unlink()


def summing(gpus):
    """This rank's number, and a function that sums a number over the gang."""
    if gpus == 1:
        return 0, lambda value: value
    from mpi4py import MPI

    def total(value):
        values = array.array("q", [value])
        request = MPI.COMM_WORLD.Iallreduce(MPI.IN_PLACE, values)
        # MPI's own wait spins, which would starve the daemons of a small machine.
        while not request.Test():
            time.sleep(0.002)
        return values[0]

    return MPI.COMM_WORLD.rank, total


def train(folder, job, gpus, steps, saves):
    def note(**fields):
        with (folder / "notes").open("a") as notes:
            own = {"job": job, "rank": rank, "pid": os.getpid(), "time": time.time()}
            notes.write(json.dumps(own | fields) + "\n")

    rank, total = summing(gpus)
    run, step, state = None, 0, 0
    if saves:
        from yarn_gpu import training

        run = training.attach()
        if run.resume_from:
            step, state = run.step, int((run.resume_from / "state").read_text())
    with held_gpu(folder / "gpus") as gpu:
        total(0)
        note(step=step, state=state, gpu=gpu.name)
        while step < steps:
            step += 1
            time.sleep(STEP_S * tenants(gpu))
            state += total(step)
            note(step=step, state=state, gpu=gpu.name)
            if run and step < steps and run.step_done(step):
                with run.checkpoint() as checkpoint:
                    if rank == 0:
                        (checkpoint / "state").write_text(str(state))


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:5]), saves="saves" in sys.argv[5:])
