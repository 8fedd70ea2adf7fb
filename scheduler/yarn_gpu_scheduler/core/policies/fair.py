"""The `fair` policy: small and probably short jobs go first, and no job starves."""

import math

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey, SortKeyResult
from yarn_gpu_scheduler.core.policies.run_times import RunTimes

# The assumed cost of starting or stopping a job.
_SWITCH_COST_S = 40
# A job's cost falls to a half after this long in the queue, to a third after twice that, and so on.
_AGEING_S = 3600
# A job that has waited this long goes before all jobs that have waited less, until it ends.
_STARVATION_S = 24 * 3600
# A running job gives way only to a job that costs less than this share of its own cost.
_WORTH_A_STOP = 0.6
# A waiting job gets a new key when its wait has grown by half, but no more often than this.
_REVIEW_S = 300


class Fair:
    """Orders jobs by the GPU time that they probably still need, discounted for their wait."""

    strict = False
    shares = None
    # Jobs that started together get new keys together, and would otherwise all save at once.
    max_nominations: float = 32

    def __init__(self) -> None:
        self._run_times = RunTimes()

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        queued_s = job.arrival[0]
        waited_s = max(0.0, now_s - queued_s - job.ran_s(now_s, since_s=queued_s))
        # The extra second allows for rounding in the timer that was set for this moment.
        if waited_s >= _STARVATION_S - 1:
            return SortKeyResult(SortKey(-job.request.priority, 0, *job.arrival))
        ran_s = job.ran_s(now_s)
        cost_s, until_ran_s = self._run_times.outlook(job, ran_s)
        level = max(1, job.total().gpus) * (cost_s + _SWITCH_COST_S) / (1 + waited_s / _AGEING_S)
        if job.allocation:
            level *= _WORTH_A_STOP
            next_s = until_ran_s - ran_s if job.attempt else math.inf
        else:
            next_s = min(_STARVATION_S - waited_s, max(_REVIEW_S, waited_s / 2))
        return SortKeyResult(SortKey(-job.request.priority, level, *job.arrival), now_s + next_s)

    def learn(self, job: Job) -> None:
        if job.attempts and job.status.end_s is not None:
            self._run_times.learn(job, job.ran_s(job.status.end_s))
