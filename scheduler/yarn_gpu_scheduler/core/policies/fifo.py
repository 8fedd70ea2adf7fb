"""The `fifo` policy, a baseline with strict arrival order."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import ReserveAfter, SortKey, SortKeyResult


class Fifo:
    """Orders jobs by arrival alone. The first job that does not fit blocks the rest."""

    strict = True
    reserve_after: ReserveAfter = "strict"
    shares = None
    max_nominations = math.inf

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        return SortKeyResult(SortKey(0, 0, *job.arrival))

    def learn(self, job: Job) -> None:
        pass
