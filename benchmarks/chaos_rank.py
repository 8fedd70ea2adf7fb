"""A rank of the jobs of chaos.py that use the library: chaos_rank.py SEED STEPS."""

import hashlib
import sys
import time


def share(state, step, rank):
    return hashlib.sha256(f"{state} {step} {rank}".encode()).hexdigest()


def mix(shares):
    """Every step of every rank goes into the state, so none can be skipped or taken twice."""
    return hashlib.sha256("".join(shares).encode()).hexdigest()


def train(state, steps):
    from mpi4py import MPI

    from yarn_gpu import training

    world, run = MPI.COMM_WORLD, training.attach(total_steps=steps)
    if run.resume_from:
        state = (run.resume_from / f"shard-{world.rank}").read_text()
    for step in range(run.step + 1, steps + 1):
        # MPI spins while it waits, which would starve the daemons of a small machine.
        arrived = world.Ibarrier()
        time.sleep(0.1)
        while not arrived.Test():
            time.sleep(0.01)
        state = mix(world.allgather(share(state, step, world.rank)))
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / f"shard-{world.rank}").write_text(state)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
