"""Turns a scheduler's own finished jobs into a trace."""

from collections.abc import Iterable
from dataclasses import replace

from yarn_gpu.client import has_ended
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.job_pb2 import Job
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob


def from_history(newest_first: Iterable[Job]) -> list[TraceJob]:
    """Returns the ended jobs that ran on GPUs, oldest first. The first is submitted at time 0."""
    found = [_job(job) for job in newest_first if has_ended(job) and job.attempts]
    jobs = [job for job in reversed(found) if job.gpus]
    if not jobs:
        raise YarnGpuError(
            "The scheduler has no finished job that ran on GPUs. Give a TRACE, or --synthetic.",
            reason="NO_HISTORY",
        )
    first_s = min(job.submit_s for job in jobs)
    return [replace(job, submit_s=round(job.submit_s - first_s, 3)) for job in jobs]


def _job(job: Job) -> TraceJob:
    ran_ms = sum(
        max(0, attempt.end_time.ToMilliseconds() - attempt.start_time.ToMilliseconds())
        for attempt in job.attempts
    )
    return TraceJob(
        name=job.id,
        submit_s=job.submit_time.ToMilliseconds() / 1000,
        duration_s=ran_ms / 1000,
        gpus=sum(len(worker.gpus) for worker in job.attempts[-1].workers),
        user=job.owner,
        queue=job.spec.queue or "default",
        time_limit_s=job.spec.time_limit.ToMilliseconds() / 1000 or None,
    )
