"""The `fair` policy: small and probably short jobs go first, and no job starves."""

import math

from yarn_gpu_scheduler.core.model.guesses import Guesses, kinds_of
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.core.model.policy import ReserveAfter, SortKey, SortKeyResult
from yarn_gpu_scheduler.core.policies.run_times import RunTimes

_DAY_S = 24 * 3600
# The assumed cost of starting or stopping a job.
_SWITCH_COST_S = 40
# A job's cost falls to a half after this long in the queue, to a third after twice that, and so on.
_AGEING_S = 3600
# A running job gives way only to a job that costs less than this share of its own cost.
_WORTH_A_STOP = 0.6
# A job that cannot save stops others but is never stopped, so its cost counts this many times.
# With less, a job would wait longer on average for having a checkpoint.
_UNSTOPPABLE_FACTOR = 8
# An overdue job costs at most two GPU-hours. That puts it before all large jobs, while short ones
# still pass. If it went before those too, a long overload would be served in arrival order.
_OVERDUE_COST_S = 7200
# After a day that ceiling falls with this power of the wait. It has to fall faster than other
# costs do, so that the oldest job overtakes them all in the end.
_OVERDUE_POWER = 1.25
# A waiting job gets a new key when its wait has grown by half, or by an eighth if it is overdue,
# but no more often than this.
_REVIEW_S = 300


class Fair:
    """Orders jobs by the GPU time that they probably still need, discounted for their wait."""

    strict = False
    # The order already favours small jobs, and an early reservation would undo that.
    reserve_after: ReserveAfter = _DAY_S
    shares = None
    # Jobs that started together get new keys together, and would otherwise all save at once.
    max_nominations: float = 32

    def __init__(self) -> None:
        self._run_times, self._guesses = RunTimes(), Guesses()
        self._leader: Job | None = None

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        priority = -job.request.priority
        if self._leads(job, now_s):
            until_s = now_s + _owed_s(job, now_s) if job.attempt else math.inf
            return SortKeyResult(SortKey(priority, 0, *job.arrival), until_s)
        waited_s = max(0.0, now_s - job.waiting_since_s(now_s))
        cost_s, valid_s = self._cost_s(job, now_s)
        level = max(1, job.request.gpus) * cost_s / (1 + waited_s / _AGEING_S)
        overdue_s = _DAY_S if self.reserve_after == "strict" else min(_DAY_S, self.reserve_after)
        # The extra second allows for rounding in the timer that was set for this moment.
        if waited_s >= overdue_s - 1:
            level = min(level, _OVERDUE_COST_S / max(1, waited_s / _DAY_S) ** _OVERDUE_POWER)
            review_s = max(_REVIEW_S, waited_s / 8)
        else:
            # A job that cannot give way must not go before an overdue job and take its nodes.
            level += 0 if job.request.can_save else _OVERDUE_COST_S
            review_s = min(overdue_s - waited_s, max(_REVIEW_S, waited_s / 2))
        if job.allocation:
            level, review_s = level * _WORTH_A_STOP, valid_s if job.attempt else math.inf
        return SortKeyResult(SortKey(priority, level, *job.arrival), now_s + review_s)

    def _cost_s(self, job: Job, now_s: float) -> tuple[float, float]:
        """Returns the running time that the job is charged, and for how much more that holds."""
        if job.request.can_save:
            ran_s = job.ran_s(now_s)
            cost_s, until_ran_s = self._run_times.outlook(job, ran_s)
            return cost_s + _SWITCH_COST_S, until_ran_s - ran_s
        # This job runs to its end, so its whole run time counts. The last few jobs follow a change
        # quickly and the long history is steadier, so the cost is the geometric mean of both.
        if (recent_s := self._guesses.run_s(kinds_of(job))) < math.inf:
            recent_s = min(recent_s, job.request.time_limit_s or math.inf)
            cost_s = math.sqrt(recent_s * self._run_times.upper_quartile_s(job))
        else:
            cost_s = self._run_times.outlook(job, 0).cost_s
        return _UNSTOPPABLE_FACTOR * cost_s + _SWITCH_COST_S, math.inf

    def _leads(self, job: Job, now_s: float) -> bool:
        """Whether the job goes before all others of its priority. One job at a time may.

        Without this, an endless stream of short jobs could keep a large one waiting for weeks. A
        job takes the lead once it has waited a day longer than it has run, and keeps the lead until
        it has run as long as it has waited.
        """
        leader = job if self._leader and self._leader.id == job.id else self._leader
        if leader and (leader.state == State.SUSPENDED or _owed_s(leader, now_s) <= 1):
            leader = None
        if not leader and _owed_s(job, now_s) >= _DAY_S - 1:
            leader = job
        self._leader = leader
        return leader is job

    def learn(self, job: Job) -> None:
        if self._leader and self._leader.id == job.id:
            self._leader = None
        self._guesses.learn(job)
        if job.attempts and job.status.end_s is not None:
            self._run_times.learn(job, job.ran_s(job.status.end_s))


def _owed_s(job: Job, now_s: float) -> float:
    """Returns how much longer the job has waited than it has run, since it joined the queue."""
    queued_s = job.arrival[0]
    return now_s - queued_s - 2 * job.ran_s(now_s, since_s=queued_s)
