"""The `fair-share` policy: the user with the least recent GPU time for their weight goes first."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import (
    DEFAULT_RESERVE_AFTER_S,
    ReserveAfter,
    SortKey,
    SortKeyResult,
)
from yarn_gpu_scheduler.core.model.shares import Shares


class FairShare:
    """Orders waiting jobs by their owners' shares, which never stop a running job.

    A job has had its turn once it starts, or once another job passes it. Such jobs go before all
    the rest, in the order of their turns. So only a job that passed another has to give way, and
    shares that cross change nothing for the jobs that run.
    """

    strict = False
    reserve_after: ReserveAfter = DEFAULT_RESERVE_AFTER_S
    max_nominations = math.inf

    def __init__(self, shares: Shares | None = None) -> None:
        self.shares = shares or Shares()

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        priority = -job.request.priority
        if (turn_s := job.turn_s) is not None:
            return SortKeyResult(SortKey(priority, 0, turn_s, job.number))
        if job.allocation:
            return SortKeyResult(SortKey(priority, 0, job.allocation.start_s, job.number))
        return SortKeyResult(SortKey(priority, self.shares.level(job.owner, now_s), *job.arrival))

    def learn(self, job: Job) -> None:
        pass
