"""The jobs of versus_fifo.py. They were fixed before any run or tuning: leave them as they are.

The shape is that of the Venus trace, shrunk to 8 GPUs and a minute or two: most jobs take one GPU
and are short, a few gangs hold most of the GPU time, every size has a long tail, and no job has a
time limit.
"""

import math
import random
from statistics import NormalDist
from typing import NamedTuple

NODES, NODE_GPUS = 2, 4
STEP_S = 0.25
# The share of the cluster's GPU time that the jobs ask for while they arrive.
LOAD = 0.9
# Workers, the GPUs of each, how many such jobs, and their median seconds.
KINDS = [(1, 1, 10, 5), (2, 1, 2, 8), (2, 2, 2, 20), (2, 3, 1, 16), (2, 4, 1, 16)]


class Job(NamedTuple):
    name: str
    submit_s: float
    workers: int
    worker_gpus: int
    steps: int
    user: str = "user1"

    @property
    def gpus(self):
        return self.workers * self.worker_gpus


def workload(seed=0):
    """The seed picks the order and the gaps, which are those of a Poisson process."""
    chance, shapes = random.Random(seed), []
    for workers, gpus, count, median_s in KINDS:
        # Even quantiles of a log-normal, since so few draws would mostly miss its tail.
        for index in range(count):
            duration_s = median_s * math.exp(NormalDist().inv_cdf((index + 0.5) / count))
            shapes.append((workers, gpus, round(duration_s / STEP_S)))
    chance.shuffle(shapes)
    span_s = STEP_S * sum(map(math.prod, shapes)) / (NODES * NODE_GPUS * LOAD)
    times = [0, *sorted(chance.uniform(0, span_s) for _ in shapes[1:])]
    return [
        Job(f"job-{number}", round(time_s, 1), *shape)
        for number, (time_s, shape) in enumerate(zip(times, shapes, strict=True), 1)
    ]
