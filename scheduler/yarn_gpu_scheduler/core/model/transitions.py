"""How a job's state changes."""

from yarn_gpu_scheduler.core.model.jobs import EndReason, Job, State


def finish(job: Job, state: State, reason: EndReason, message: str, now_s: float) -> None:
    job.state, job.reason, job.message, job.end_s = state, reason.value, message, now_s
