"""When a job's attempt has to stop, and how long it gets to save."""

import math
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Job

_UNMEASURED_GRACE_S = 120.0
_MIN_GRACE_S = 30.0
# Save times come from masters, which are not trusted to set their own deadlines.
_MAX_GRACE_S = 1800.0
_WORTHWHILE_S = 300.0


class PlannedStop(NamedTuple):
    """The stop that a time limit or a time slice will cause."""

    # The time is counted from the attempt's start.
    after_s: float
    reason: EndReason


def grace_s(job: Job) -> float:
    """Returns the time from a request to stop until the job's ranks are killed."""
    if not job.request.can_save:
        return 0
    if job.request.grace_s is not None:
        return job.request.grace_s
    if job.status.save_s is None:
        return _UNMEASURED_GRACE_S
    return min(_MAX_GRACE_S, _MIN_GRACE_S + 3 * job.status.save_s)


def saves_within(job: Job, limit_s: float) -> bool:
    """Whether the job can save and stop within `limit_s`. Such a job may borrow idle GPUs."""
    if not job.request.can_save:
        return False
    # The factor allows for a save that is slower than the last, and for the step to end first.
    grace_s = job.request.grace_s
    return (2 * (job.status.save_s or 0) if grace_s is None else grace_s) <= limit_s


def planned_stop(job: Job, start_s: float = 0) -> PlannedStop | None:
    """Returns the stop that would end the job's next attempt, if that began at `start_s`."""
    if job.request.time_limit_s is None and not job.request.time_slice_s:
        return None
    stops = []
    if job.time_left_s is not None:
        stops.append(PlannedStop(job.time_left_s, EndReason.TIME_LIMIT))
    if job.request.time_slice_s:
        stops.append(PlannedStop(_slice_stop_s(job, start_s) - start_s, EndReason.TIME_SLICE))
    return min(stops, default=None)


def _slice_stop_s(job: Job, start_s: float) -> float:
    if job.status.slice_stop_s is not None:
        return max(start_s, job.status.slice_stop_s)
    slice_s = job.request.time_slice_s or math.inf
    # A slice includes its save, so the stop begins before the slice ends. In a short slice it
    # begins less than a whole grace period before.
    lead_s = min(grace_s(job), max(slice_s / 5, 2 * (job.status.save_s or 0)), slice_s / 2)
    return start_s + slice_s - lead_s


def plan_stop(job: Job, attempt: Attempt, token_lifetime_s: float | None) -> None:
    """Sets when and why the master is to stop an attempt that starts now."""
    start_s = attempt.start_s
    if planned := planned_stop(job, start_s):
        attempt.stop_at_s, attempt.stop_reason = start_s + planned.after_s, planned.reason
    if job.request.time_slice_s:
        job.status.slice_stop_s = _slice_stop_s(job, start_s)
    if token_lifetime_s and job.request.can_save:
        lead_s = min(token_lifetime_s / 2, grace_s(job) + token_lifetime_s / 10)
        at_s = max(start_s + 1, job.allocations[-1].start_s + token_lifetime_s - lead_s)
        if attempt.stop_at_s is None or at_s < attempt.stop_at_s:
            attempt.stop_at_s, attempt.stop_reason = at_s, EndReason.TOKENS_EXPIRING


def move_stop(job: Job, attempt: Attempt, token_lifetime_s: float | None) -> None:
    """Plans a running attempt's stop again, after a change of the job's time limit."""
    before_s = attempt.stop_at_s or math.inf
    attempt.stop_at_s = attempt.stop_reason = None
    plan_stop(job, attempt, token_lifetime_s)
    attempt.stop_postponed |= (attempt.stop_at_s or math.inf) > before_s


def slice_has_room(job: Job, now_s: float) -> bool:
    """Whether enough of the job's time slice is left to be worth another start."""
    least_s = min(_WORTHWHILE_S, (job.request.time_slice_s or 0) / 3)
    return job.status.slice_stop_s is None or job.status.slice_stop_s - now_s >= least_s


def ends_by_s(job: Job, now_s: float) -> float:
    """Returns when the job's ranks will be gone at the latest, or infinity if it has no limit."""
    attempt, allocation = job.attempt, job.allocation
    if attempt and attempt.stop_reason != EndReason.TOKENS_EXPIRING:
        return math.inf if attempt.stop_at_s is None else attempt.stop_at_s + grace_s(job)
    start_s = attempt.start_s if attempt else allocation.start_s if allocation else now_s
    if allocation and allocation.ended_attempt and not attempt:
        start_s = job.attempts[-1].end_s or start_s
    planned = planned_stop(job, start_s)
    return math.inf if planned is None else start_s + planned.after_s + grace_s(job)


def leaves_within_s(job: Job) -> float:
    """Returns how long the job needs to end, or else to save and move, once it has started."""
    if not job.request.can_save:
        return math.inf if job.time_left_s is None else job.time_left_s
    # A quick save does not shorten this, or a job that has left a node would be let back in.
    return max(grace_s(job), _UNMEASURED_GRACE_S if job.request.grace_s is None else 0)


def unsaved_s(job: Job, now_s: float) -> float:
    """Returns the running time that a crash would lose."""
    attempt = job.attempt
    return max(0.0, now_s - (attempt.saved_s or attempt.start_s)) if attempt else 0
