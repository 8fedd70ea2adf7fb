"""The default policy, `gpu-fifo`: arrival order within each priority, where later jobs may pass."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import (
    DEFAULT_RESERVE_AFTER_S,
    ReserveAfter,
    SortKey,
    SortKeyResult,
)


class GpuFifo:
    """Orders jobs by priority, and then by arrival.

    A job's key never changes, so only a higher priority or a guarantee can push the job back.
    """

    strict = False
    reserve_after: ReserveAfter = DEFAULT_RESERVE_AFTER_S
    shares = None
    max_nominations = math.inf

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        return SortKeyResult(SortKey(-job.request.priority, 0, *job.arrival))

    def learn(self, job: Job) -> None:
        pass
