"""A rank of mpi_cost.py's gangs: mpi_cost_rank.py SOCKET. It sleeps until asked for a turn."""

import json
import os
import socket
import sys
import time

import numpy as np
from mpi4py import MPI

BATCH, WIDTH = 512, 512
GPU_STEP_S = 0.02
LARGE_BYTES = 16 << 20

world = MPI.COMM_WORLD


class Training:
    """Data-parallel least squares. Only under yarn-gpu does it call the training library."""

    def __init__(self):
        chance = np.random.default_rng(world.rank)
        self.inputs, self.wanted = chance.standard_normal((2, BATCH, WIDTH), np.float32)
        self.weights = np.zeros((WIDTH, WIDTH), np.float32)
        # The last number carries the vote to stop.
        self.own, self.total = np.zeros((2, WIDTH * WIDTH + 1), np.float32)
        # A step allocates nothing, since its page faults would depend on the heap's layout.
        self.error = np.zeros((BATCH, WIDTH), np.float32)
        self.step, self.print_s, self.run = 0, 0, None
        if "YARN_GPU_JOB_ID" in os.environ:
            from yarn_gpu import training

            self.run = training.attach()

    def on_cpu(self, vote):
        error = np.matmul(self.inputs, self.weights, out=self.error)
        error -= self.wanted
        np.matmul(self.inputs.T, error, out=self.own[:-1].reshape(WIDTH, WIDTH))
        return self.update(float(np.vdot(error, error)) / error.size, vote)

    def on_simulated_gpu(self, vote):
        time.sleep(GPU_STEP_S)
        self.own[:-1] = 0
        return self.update(0.0, vote)

    def update(self, loss, vote):
        stop = all_reduce(self.own, self.total, vote)
        self.total *= 0.01 / BATCH
        self.weights -= self.total[:-1].reshape(WIDTH, WIDTH)
        self.step += 1
        if world.rank == 0 and time.monotonic() >= self.print_s:
            self.print_s = time.monotonic() + 1
            print(f"step {self.step} loss {loss:.4f}")
        if self.run:
            self.run.log(loss=loss)
            self.run.step_done(self.step)
        return stop


def all_reduce(own, total, vote):
    own[-1] = vote
    world.Allreduce(own, total)
    return total[-1] > 0


def turn(step, seconds):
    """The mean time of a step, so that every interruption counts."""
    world.Barrier()
    started, steps, stop = time.perf_counter(), 0, False
    while not stop:
        stop, steps = step(time.perf_counter() - started >= seconds), steps + 1
    return (time.perf_counter() - started) / steps


def main():
    training = Training()
    small, large = np.ones((2, 2), np.float32), np.ones((2, LARGE_BYTES // 4), np.float32)
    kinds = {
        "cpu": training.on_cpu,
        "gpu": training.on_simulated_gpu,
        "latency": lambda vote: all_reduce(*small, vote),
        "bandwidth": lambda vote: all_reduce(*large, vote),
    }
    # What must be the same in every gang.
    setting = {
        "mpi": " ".join(MPI.Get_library_version().splitlines()[0].split()),
        "ranks": world.size,
        "ranks_sharing_memory": world.Split_type(MPI.COMM_TYPE_SHARED).size,
        "cores": sorted(os.sched_getaffinity(0)),
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "blas": {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")},
        "large_bytes": LARGE_BYTES,
    }
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(sys.argv[1])
        link.sendall(json.dumps(setting).encode() + b"\n")
        for line in link.makefile():
            kind, seconds = line.split()
            link.sendall(f"{turn(kinds[kind], float(seconds))}\n".encode())


if __name__ == "__main__":
    main()
