"""The baseline: strict arrival order."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import Rank, Ranking


class Fifo:
    """The first job that does not fit blocks the rest. Priorities are ignored."""

    strict = True
    most_promises = math.inf

    def rank(self, job: Job, now_s: float) -> Ranking:
        return Ranking(Rank(0, 0, *job.arrival))

    def learn(self, job: Job) -> None:
        pass
