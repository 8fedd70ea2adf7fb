"""A job whose time slice ends while nobody waits keeps its containers for the next."""

from yarn_gpu_scheduler.core.lifecycle import retry_policy
from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Job, Outcome, State
from yarn_gpu_scheduler.core.model.transitions import transition
from yarn_gpu_scheduler.core.planning.holds import hold_on
from yarn_gpu_scheduler.core.planning.planner import Planner


def may_stay(planner: Planner, job: Job, now_s: float) -> bool:
    """Whether it is stopping at its slice's end, and would be admitted to the same nodes again."""
    attempt, allocation, cluster = job.attempt, job.allocation, planner.cluster
    if not (attempt and allocation and job.status.stop == EndReason.TIME_SLICE):
        return False
    if planner.anyone_waits or allocation.outcome:
        return False
    if job.time_left_s is not None and job.time_left_s <= now_s - attempt.start_s:
        return False
    # New tokens cost least between slices.
    lifetime_s = cluster.settings.token_lifetime_s
    if lifetime_s and now_s + (job.request.time_slice_s or 0) > allocation.start_s + lifetime_s / 2:
        return False
    # The queues may have been reloaded since it was admitted.
    caps = cluster.quotas.caps(job, cluster.holders[job.id].gives_back)
    return (
        not hold_on(job, cluster.settings)
        and all(cap.most.holds(cap.used) for cap in caps)
        and cluster.nodes.hosts(job.request.size, job.request.constraints, job.request.queue).names
        >= {*allocation.nodes}
    )


def ended_well(job: Job, attempt: Attempt, outcome: Outcome, now_s: float) -> bool:
    """It ran for its whole slice, and saved something new."""
    over = outcome.reason == EndReason.TIME_SLICE and now_s >= (attempt.stop_at_s or 0)
    return (
        over
        and retry_policy.saved_anew(job, attempt)
        and not retry_policy.starts_over(job, attempt)
    )


def begin_next(job: Job, outcome: Outcome, attempt: Attempt, now_s: float) -> None:
    """It goes to the back of the queue as usual, which is also the front."""
    retry_policy.settle(job, outcome, attempt, now_s)
    message = "Its time slice is over and no job waits, so it goes on in the same containers."
    transition(job, State.STARTING, job.reason, message)
