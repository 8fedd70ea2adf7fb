"""What keeps a waiting job out of the queue altogether."""

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import Wait
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.planning.gates import gate_of

RESTORED = "RESTORED"


def hold_on(job: Job, settings: Settings) -> Wait | None:
    if job.status.restored:
        message = "The scheduler was restored, and is checking what the job did since the backup."
        return Wait(RESTORED, job.message if job.reason == RESTORED else message)
    if settings.limits(job.request.queue).removed:
        return Wait(
            "QUEUE_REMOVED",
            f"Queue {job.request.queue} has been removed. To move the job, suspend it, then run "
            f"`yarn-gpu resume {job.id} --set queue=NAME`.",
        )
    return gate_of(job) if job.status.gated else None
