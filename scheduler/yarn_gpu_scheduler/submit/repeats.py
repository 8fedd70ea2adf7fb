"""Warns of a request id that is used again for another spec or other files."""

import hashlib

from yarn_gpu.spec import JobSpec
from yarn_gpu.v1 import spec_pb2
from yarn_gpu.v1.api_pb2 import ResumeJobRequest, SubmitJobRequest
from yarn_gpu.v1.gang_pb2 import Task


def note_request(task: Task, request: SubmitJobRequest) -> None:
    """Keep what was submitted. The task's own spec changes with each resume and update."""
    task.submitted_digest, task.submitted_snapshot_id = _digest(request), request.snapshot_id


def submit_warnings(task: Task, request: SubmitJobRequest) -> list[str]:
    """Warn if the job of `task`, with which `request` is answered, was submitted differently."""
    if not task.submitted_digest:
        return []
    if task.submitted_digest != _digest(request):
        return [_warning(task, "another spec")]
    if task.submitted_snapshot_id != request.snapshot_id:
        return [_warning(task, "other files in its workdir")]
    return []


def resume_warnings(task: Task, request: ResumeJobRequest) -> list[str]:
    """Warn if `request`, whose id is that of the job's last resume, asks for something else."""
    asked = spec_pb2.JobSpec()
    asked.CopyFrom(request.spec)
    # The task's spec has only the hidden form of its webhook's URL.
    if task.webhook_url and asked.notify.webhook == task.webhook_url:
        asked.notify.webhook = task.spec.notify.webhook
    if request.HasField("spec") and JobSpec.from_proto(asked) != JobSpec.from_proto(task.spec):
        return [_warning(task, "another spec")]
    if request.snapshot_id not in ("", task.snapshot_id):
        return [_warning(task, "other files in its workdir")]
    return []


def _digest(request: SubmitJobRequest) -> bytes:
    # Secrets are left out, because the journal must not help anyone to guess one.
    asked = SubmitJobRequest(
        spec=request.spec, from_job_id=request.from_job_id, from_checkpoint=request.from_checkpoint
    )
    return hashlib.sha256(asked.SerializeToString(deterministic=True)).digest()


def _warning(task: Task, difference: str) -> str:
    return (
        f"The request id was used before, for job {task.job_id} with {difference}. That job is "
        "left as it is, and nothing new was queued. For this request, use a new id."
    )
