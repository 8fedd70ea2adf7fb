"""The default policy, `gpu-fifo`: arrival order within each priority, with backfill."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey, SortKeyResult


class GpuFifo:
    """A job's key never changes, so only a higher priority or a guarantee can push the job back."""

    strict = False
    shares = None
    max_nominations = math.inf

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        return SortKeyResult(SortKey(-job.request.priority, 0, *job.arrival))

    def learn(self, job: Job) -> None:
        pass
