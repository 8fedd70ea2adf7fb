"""Applies a queue's time limits and time slice to a job that is submitted, resumed or updated."""

import math
from dataclasses import replace

from yarn_gpu.base.units import format_duration
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.config.file import Queue
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.messages import TOKENS_END

# The journal stores warnings as text, so an update finds this module's by these words.
_HAS_SLICES = "has time slices"
_NO_LIMIT = "It has no `time_limit`"


def impose_times(job: Job, queue: Queue, used_s: float) -> None:
    """Change the job's request and warnings, or refuse the job.

    A job's time limit counts all its attempts, but a queue limits only the time beyond `used_s`,
    which the job had run when it was resumed. It then queues again like a new job, so it may run
    as long as a new one.
    """
    name, slice_s, own_s = job.request.queue, queue.time_slice_s, job.request.time_limit_s
    left_s = None if own_s is None else max(0.0, own_s - used_s)
    if left_s is not None and queue.max_time_limit_s and left_s > queue.max_time_limit_s:
        raise _too_long(job, queue.max_time_limit_s, math.floor(used_s))
    limit_s = queue.time_limit_s if left_s is None else left_s
    if slice_s and not job.request.can_save and (limit_s is None or limit_s > slice_s):
        _limit(job, slice_s, used_s)
        job.status.warnings += (
            f"Queue {name} {_HAS_SLICES} of {format_duration(slice_s)}. This job "
            "has no `checkpoint`, so it fails if it runs longer than one.",
        )
    elif left_s is None and limit_s:
        _limit(job, limit_s, used_s)
        more = " more" if used_s else ""
        job.status.warnings += (
            f"{_NO_LIMIT}, so queue {name} lets it run for {format_duration(limit_s)}{more}.",
        )
    if slice_s and job.request.can_save:
        slice_s = min(slice_s, job.request.time_slice_s or slice_s)
        job.request = replace(job.request, time_slice_s=slice_s)


def is_about_time(warning: str) -> bool:
    """Whether a job's warning may stop being true when its time limit or its queue changes."""
    return any(words in warning for words in (_HAS_SLICES, _NO_LIMIT, TOKENS_END))


def _limit(job: Job, left_s: float, used_s: float) -> None:
    job.request = replace(job.request, time_limit_s=left_s + math.floor(used_s))


def _too_long(job: Job, max_s: float, used_s: int) -> YarnGpuError:
    beyond = f" beyond the {format_duration(used_s)} that the job has run" if used_s else ""
    return YarnGpuError(
        f"time_limit: queue {job.request.queue} allows at most {format_duration(max_s)}{beyond}, "
        f"and this job has {format_duration(job.request.time_limit_s or 0)}. Use "
        f"`--set time_limit={format_duration(max_s + used_s)}`, or another queue.",
        reason="TIME_LIMIT_NOT_ALLOWED",
    )
