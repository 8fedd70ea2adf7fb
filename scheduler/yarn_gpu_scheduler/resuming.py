"""Where a job goes on from when its owner resumes it."""

from dataclasses import replace

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.v1.api_pb2 import ResumeJobRequest
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu_scheduler import wire
from yarn_gpu_scheduler.core.jobs import Choice, Job, State


def check_request(job: Job, request: ResumeJobRequest) -> None:
    if request.from_start and request.checkpoint:
        raise BadInputError("Name a checkpoint or give --from-start, but not both.")
    if not (job.state.ended or job.state == State.SUSPENDED):
        raise YarnGpuError(
            f"Job {job.id} is {job.state}, and only a suspended or ended job can be resumed. "
            "To change it, suspend it first.",
            reason="WRONG_STATE",
        )
    has_start = job.checkpoint or request.checkpoint or request.from_start
    if job.state == State.SUCCEEDED and not has_start:
        raise YarnGpuError(
            f"Job {job.id} succeeded and has no checkpoint to go on from, so a resume would run "
            f"all of it again. If you want that, use `yarn-gpu resume {job.id} --from-start`.",
            reason="NOTHING_TO_RESUME",
        )


def with_choice(job: Job, chosen: Checkpoint | None, *, from_start: bool) -> Job:
    if chosen is None and not from_start:
        return job
    return replace(
        job,
        choice=Choice(chosen.name if chosen else "", len(job.attempts), by_owner=True),
        checkpoint=wire.checkpoint_from_proto(chosen) if chosen else None,
        fallback=None,
        # Status and a sweep's ranking would otherwise show the work that is being set aside.
        progress=None,
    )
