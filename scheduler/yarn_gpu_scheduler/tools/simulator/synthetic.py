"""Generates workloads that resemble real ones, in which most jobs are small and short."""

import math
import random
from collections.abc import Mapping
from dataclasses import replace

from yarn_gpu_scheduler.tools.simulator.engine import TraceJob

# The percentage of jobs that ask for each number of GPUs.
_SIZES = {1: 50, 2: 15, 4: 12, 8: 15, 16: 5, 32: 2, 64: 1}
_USERS = 20
_MEDIAN_S = 1200
_MAX_DURATION_S = 3 * 86400
# The standard deviations of the log of run times: between users, and among one user's jobs.
_SPREAD_OF_USERS = 1.0
_SPREAD_OF_JOBS = 1.5


def make_workload(count: int, gpus: Mapping[str, int], load: float, seed: int) -> list[TraceJob]:
    """Returns `count` jobs that together ask for the share `load` of the GPUs.

    `gpus` gives the number of GPUs in each partition.
    """
    rng = random.Random(seed)
    log_medians = [rng.gauss(math.log(_MEDIAN_S), _SPREAD_OF_USERS) for _ in range(_USERS)]
    jobs = []
    clock = 0.0
    for number in range(1, count + 1):
        queue = rng.choices(list(gpus), list(gpus.values()))[0]
        sizes = [size for size in _SIZES if size <= gpus[queue]]
        user = rng.randrange(_USERS)
        duration_s = min(
            _MAX_DURATION_S, math.ceil(rng.lognormvariate(log_medians[user], _SPREAD_OF_JOBS))
        )
        # Half of the jobs have a limit, and it is generous.
        limit_s = math.ceil(duration_s * rng.uniform(1, 4) / 3600) * 3600
        jobs.append(
            TraceJob(
                name=str(number),
                submit_s=clock,
                duration_s=duration_s,
                gpus=rng.choices(sizes, [_SIZES[size] for size in sizes])[0],
                user=f"user{user + 1}",
                queue=queue,
                time_limit_s=limit_s if rng.random() < 0.5 else None,
            )
        )
        clock += rng.expovariate(1)
    span_s = sum(job.gpus * job.duration_s for job in jobs) / (sum(gpus.values()) * load)
    return [replace(job, submit_s=round(job.submit_s / clock * span_s)) for job in jobs]
