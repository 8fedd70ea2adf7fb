"""Where a job goes on from when its owner resumes it."""

import posixpath
from pathlib import Path

from yarn_gpu.base.units import some
from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.storage.checkpoints.listings import read_folders
from yarn_gpu.storage.entries import OUTPUT, WORK, DamagedError, Kind, folders_of, printable
from yarn_gpu.storage.listings import Listings
from yarn_gpu.v1.api_pb2 import ResumeJobRequest
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.core.model.messages import stop_and_resume
from yarn_gpu_scheduler.core.model.training import Choice
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.files.stores import Stores


def check_request(job: Job, request: ResumeJobRequest) -> None:
    if request.from_start and request.checkpoint:
        raise BadInputError("Name a checkpoint or give --from-start, but not both.")
    if not (job.state.ended or job.state == State.SUSPENDED):
        raise YarnGpuError(
            f"Job {job.id} is {job.state}, and only a suspended or ended job can be resumed. "
            "`yarn-gpu update` changes its time limit, priority, retries or name at once. For "
            f"other keys, {stop_and_resume(job, 'KEY=VALUE')}.",
            reason="WRONG_STATE",
        )
    has_start = job.status.checkpoint or request.checkpoint or request.from_start
    if job.state == State.SUCCEEDED and not has_start:
        raise YarnGpuError(
            f"Job {job.id} succeeded and has no checkpoint to go on from, so a resume would run "
            f"all of it again. If you want that, use `yarn-gpu resume {job.id} --from-start`.",
            reason="NOTHING_TO_RESUME",
        )


def check_new_code(
    stores: Stores, task: Task, name: str, snapshot_id: str, uploaded: Path | None
) -> None:
    """Refuse new code that changes a file which the job has changed too. This blocks.

    The files of the checkpoint `name` are laid over the snapshot, so the new version would be lost.
    `uploaded` is the new snapshot, unless that is in the job folder already.
    """
    folder = stores.folder_of(task)
    checkpoint = next((c for c in folder.records.kept().values() if c.name == name), Checkpoint())
    if checkpoint.snapshot_id == snapshot_id or not checkpoint.attempt:
        return
    try:
        entries = read_folders(checkpoint, Listings(folder.store)).entries
    except DamagedError:
        # The job will skip this checkpoint, and say so.
        return
    tops = {WORK: ".", OUTPUT: task.spec.output_dir}
    changed = {
        posixpath.normpath(f"{tops[top]}/{path}"): entry
        for entry in entries
        for top, _, path in [entry.path.partition("/")]
        if tops.get(top) and entry.kind != Kind.FOLDER
    }
    if not changed:
        return

    def checksums(snapshot_id: str, local: Path | None = None) -> dict[str, str]:
        if not snapshot_id.isalnum():
            return {}
        holder = stores.snapshot_folder_of(task, snapshot_id)
        with local.open("rb") if local else holder.open_snapshot(snapshot_id) as archive:
            return snapshot.checksums(archive)

    old, new = checksums(checkpoint.snapshot_id), checksums(snapshot_id, uploaded)
    both = []
    for path in sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path)):
        entry = next((changed[each] for each in (path, *folders_of(path)) if each in changed), None)
        versions = (old.get(path, ""), new.get(path))
        if entry and (entry.sha256 or entry.target or None) not in versions:
            both.append(printable(path)[:200])
    if both:
        raise YarnGpuError(
            f"Both you and job {task.job_id} have changed {some(both, 5)}, so one "
            "version would be lost. Undo your change there, or start over with --from-start.",
            reason="CODE_CONFLICT",
        )


def set_choice(job: Job, chosen: Checkpoint | None, *, from_start: bool) -> None:
    if chosen is None and not from_start:
        return
    job.status.choice = Choice(chosen.name if chosen else "", len(job.attempts), by_owner=True)
    job.status.checkpoint = wire.checkpoint_from_proto(chosen) if chosen else None
    # Status and a sweep's ranking would otherwise show the work that is being set aside.
    job.status.fallback = job.status.progress = None
