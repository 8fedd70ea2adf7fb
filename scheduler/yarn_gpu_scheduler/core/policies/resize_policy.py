"""Decides whether a change of an elastic job's size is worth its restart."""

import math

from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Job

# A script's own start is not measured. It is taken to last as long as the save and our start.
_RESTART_FACTOR = 2
_MAX_DOUBLINGS = 4
_ATTEMPTS_CONSIDERED = 20


def growth_wait_s(job: Job) -> float:
    """Returns how long GPUs must have been idle before the job grows into them.

    That is its `grow_after`, doubled for each of its latest growths that was soon undone.
    """
    wait_s, undone = job.request.grow_after_s or 0, 0
    recent = job.attempts[-_ATTEMPTS_CONSIDERED:]
    for index in range(len(recent) - 2, 0, -1):
        before, grown, after = recent[index - 1 : index + 2]
        if len(before.slots) < len(grown.slots):
            if len(after.slots) >= len(grown.slots) or after.start_s - grown.start_s >= 2 * wait_s:
                break
            undone += 1
    return wait_s * 2.0 ** min(undone, _MAX_DOUBLINGS)


def is_worth_growing(job: Job, workers: int, now_s: float, max_grace_s: float) -> bool:
    """Whether the running job would save more time with `workers` than the restart takes."""
    if workers <= job.workers:
        return False
    if not timing.slice_has_room(job, now_s + min(timing.grace_s(job), max_grace_s)):
        # The stop could end the time slice, and send the job to the back of the queue.
        return False
    progress, allocation, attempt = job.status.progress, job.allocations[-1], job.attempts[-1]
    # A job that does not say how much is left is taken to be halfway through.
    left_s = job.ran_s(now_s)
    if progress and progress.time_left_s is not None:
        left_s = progress.time_left_s
    left_s = min(left_s, (attempt.stop_at_s or math.inf) - now_s)
    first = next(each for each in job.attempts if each.allocation == allocation.number)
    restart_s = (job.status.save_s or 0) + first.start_s - allocation.start_s
    return left_s * (1 - len(attempt.slots) / workers) > _RESTART_FACTOR * restart_s


def most_after_shrinking(job: Job, kept: int, now_s: float) -> int:
    """Returns the most workers with which a job goes on, if it could keep `kept` of them.

    A stream of small jobs would restart it once for each worker. So at its third shrink within
    `grow_after`, it gives up half of what it could still lose.
    """
    if len(job.attempts) >= 3:
        first, second, third = job.attempts[-3:]
        is_recent = now_s - second.start_s < (job.request.grow_after_s or 0)
        if is_recent and len(first.slots) > len(second.slots) > len(third.slots) > kept:
            return kept - (kept - job.worker_counts[0]) // 2
    return job.request.workers
