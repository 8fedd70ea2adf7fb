"""Starts two ranks on each worker with mp.spawn, and takes their numbers from the library."""

import os

import torch.distributed as dist
import torch.multiprocessing as mp

from yarn_gpu import training

run = training.attach()


def train(index):
    os.write(1, f"rank {run.rank} of {run.world_size} is child {index}\n".encode())
    dist.init_process_group("gloo", rank=run.rank, world_size=run.world_size)
    for step in range(run.step + 1, 10**9):
        dist.barrier()
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / f"shard-{run.rank}").write_text(str(step))


if __name__ == "__main__":
    mp.spawn(train, nprocs=2)
    print("finished")
