"""Which reason to stop a job prevails, and when the scheduler stops waiting for a master."""

import math

from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job

# The reasons to stop a job are listed from the weakest to the strongest.
_STOPS = (
    EndReason.TOKENS_EXPIRING,
    EndReason.RESIZED,
    EndReason.PREEMPTED,
    EndReason.DRAINED,
    EndReason.TIME_SLICE,
    EndReason.SUSPENDED,
    EndReason.TIME_LIMIT,
    EndReason.CANCELLED,
)
# A master enforces each deadline itself, and can say more about the cause. The scheduler steps in
# this much later, in case the master does not.
DEADLINE_MARGIN_S = leases.CLEANUP_S + 10
# A download that makes progress may outlast the start timeout by at most this much.
_DOWNLOAD_MARGIN_S = 3600


def outweighs(reason: EndReason, other: EndReason | None) -> bool:
    if reason == EndReason.TIME_LIMIT:
        # A job that is stopping may be waiting for the store, which uses none of its limit. Only
        # the attempt's end shows whether any time is left.
        return other is None
    return other is None or _STOPS.index(reason) > _STOPS.index(other)


def deadline_s(job: Job) -> float:
    """Returns when the scheduler has to act on a job's allocation, if nothing happens before."""
    allocation, attempt = job.allocation, job.attempt
    if allocation is None:
        return math.inf
    if allocation.outcome:
        return math.inf if allocation.release_s is None else allocation.release_s
    if attempt is None:
        start_by_s = allocation.deadline_s + allocation.storage_allowance_s
        if len(allocation.granted_s) == len(allocation.slots):
            return start_by_s + _DOWNLOAD_MARGIN_S
        return start_by_s + (0 if allocation.claim_s is None else DEADLINE_MARGIN_S)
    at_s = give_up_s(job, allocation)
    if attempt.stop_reason and outweighs(attempt.stop_reason, job.status.stop):
        at_s = min(at_s, (attempt.stop_at_s or 0) + attempt.unproven_s + leases.HEARTBEAT_S)
    return at_s


def give_up_s(job: Job, allocation: Allocation) -> float:
    """Returns when the scheduler gives up on a master that was asked to stop.

    The master's grace period does not run while it is paused or waits for the store.
    """
    if not job.status.stop:
        return math.inf
    return (job.status.stop_deadline_s or 0) + allocation.silence_s + allocation.storage_allowance_s
