"""Adopts an attempt that a master is running, but that a restored backup does not have."""

from dataclasses import replace

from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.events import AttemptFound
from yarn_gpu_scheduler.core.model.jobs import Allocation, Attempt, Gpu, Job, State
from yarn_gpu_scheduler.core.model.transitions import transition

# Masters are not trusted, and each attempt makes the job's record longer.
_MAX_ATTEMPTS_MISSED = 100


def may_adopt(job: Job, allocation: Allocation, found: AttemptFound) -> bool:
    here = sum(attempt.allocation == allocation.number for attempt in job.attempts)
    missed = found.attempt - len(job.attempts)
    return (
        job.status.restored
        and 0 < missed <= _MAX_ATTEMPTS_MISSED - here
        and len(found.gpus) == job.total().gpus
    )


def adopt(
    job: Job, allocation: Allocation, found: AttemptFound, lifetime_s: float | None, now_s: float
) -> Attempt:
    """Adds the attempt to a job that has no running one. `lifetime_s` is that of its tokens."""
    while len(job.attempts) < found.attempt - 1:
        job.attempts.append(job.unrecorded_attempt(allocation.number, allocation.slots, now_s))
    if found.earlier and job.attempts and found.earlier.attempt == job.attempts[-1].number:
        job.attempts[-1].outcome = found.earlier
    uuids = iter(found.gpus)
    gpus = tuple(
        tuple(Gpu(next(uuids)) for _ in range(slot.size.gpus)) for slot in allocation.slots
    )
    blank = job.unrecorded_attempt(allocation.number, allocation.slots, now_s)
    attempt = replace(blank, gpus=gpus, end_s=None, outcome=None)
    timing.plan_stop(job, attempt, lifetime_s)
    job.begin(attempt)
    if not job.status.stop:
        transition(job, State.RUNNING)
    return attempt
