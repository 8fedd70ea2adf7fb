"""The default: arrival order within a priority, and idle GPUs filled without delaying anyone."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import Rank, Ranking


class GpuFifo:
    """A job's rank never changes, so only a higher priority or a guarantee can push it back."""

    strict = False
    most_promises = math.inf

    def rank(self, job: Job, now_s: float) -> Ranking:
        return Ranking(Rank(-job.request.priority, 0, *job.arrival))

    def learn(self, job: Job) -> None:
        pass
