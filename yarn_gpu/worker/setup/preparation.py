"""What a worker gets ready before the barrier. Calls block."""

import os
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from yarn_gpu.base.system import System
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import CheckpointPolicy, JobSpec
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.job_folder import JobFolder, snapshot_folder
from yarn_gpu.storage.records import Records
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.store import Opener
from yarn_gpu.storage.uploads import OnBytes
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir, newest_match
from yarn_gpu.worker.files.folders import Folders
from yarn_gpu.worker.files.restoring import Restored, restore
from yarn_gpu.worker.files.scratch import Scratch
from yarn_gpu.worker.launchers.accelerate import wrap_accelerate
from yarn_gpu.worker.launchers.mpi import Mpi
from yarn_gpu.worker.setup.job_runtime import activate_runtime
from yarn_gpu.worker.setup.library_path import install_library
from yarn_gpu.worker.setup.variables import job_env
from yarn_gpu.worker.setup.workdir import move_search_paths, prepare_workdir

_RANK_PATH = Path(__file__).absolute().with_name("rank_path")


@dataclass
class WorkerContext:
    """What a worker has prepared for an attempt: its folders, variables and checkpoint."""

    task: Task
    spec: JobSpec
    env: dict[str, str]
    # Goes before the job's own PYTHONPATH.
    python_path: list[Path]
    workdir: Path
    mpi: Mpi | None
    checkpoint_dir: CheckpointDir
    worker: int
    output_dir: Path
    folders: Folders
    # Why each path that was left out is not in the snapshot.
    left_out: dict[str, str]
    retries: Retries
    # As in the protocol's Start.
    omits_restored_files: bool = False
    restored: Checkpoint | None = None
    restored_files: Restored = field(default_factory=Restored)

    @property
    def policy(self) -> CheckpointPolicy:
        return self.spec.checkpoint or CheckpointPolicy()

    @property
    def resumes_from_library(self) -> bool:
        """Whether the job goes on with library saves. A pattern or a signal makes it plain."""
        is_plain = self.policy.pattern or self.policy.stop_signal != "SIGTERM"
        return self.save_folder is not None and not is_plain

    @property
    def save_folder(self) -> Path | None:
        """Where the restored save is, if the checkpoint is one of the library's."""
        is_library = self.restored is not None and self.restored.HasField("step")
        return Path("resume").absolute() if is_library else None

    def check_checkpoint_dir(self) -> None:
        CheckpointLayout(self.task, self.retries.open_store).check_shared(self.worker)

    def restore(self, record: int, on_bytes: OnBytes) -> None:
        """Restores the checkpoint of that record, or with 0 none, in place of any earlier one."""
        opener = self.retries.open_store
        _remove(Path("resume"))
        if self.checkpoint_dir.is_owner:
            _remove(self.checkpoint_dir.target)
            self.checkpoint_dir.target.mkdir()
        if self.restored:
            _lay_out(self.task, self.spec, dict(self.env), self.workdir, opener)
            self.output_dir = _make_output_dir(self.workdir, self.spec.output_dir)
            tops = (self.workdir, self.output_dir, self.checkpoint_dir.path)
            self.folders = _folders(self.spec, self.env, *tops, self.folders.system)
        self.restored = Records(opener(self.task.folder)).manifest(record) if record else None
        self.restored_files = Restored()
        if self.restored:
            self.restored_files = restore(
                self.restored,
                self.task,
                self.worker,
                self.folders,
                self.save_folder,
                opener,
                on_bytes,
                owns_checkpoint_dir=self.checkpoint_dir.is_owner,
            )

    def folder_env(self) -> dict[str, str]:
        """The folders' variables. Call it after the barrier, when the shared one is restored."""
        env = {
            "YARN_GPU_CHECKPOINT_DIR": str(self.checkpoint_dir.path),
            "YARN_GPU_OUTPUT_DIR": str(self.output_dir),
        }
        resume_from = self._resume_from() if self.restored else None
        return env | ({"YARN_GPU_RESUME_FROM": str(resume_from)} if resume_from else {})

    def _resume_from(self) -> Path | None:
        folder = self.save_folder or self.checkpoint_dir.path
        if pattern := self.policy.pattern:
            restored = self.restored_files.kept
            return newest_match(folder.glob(pattern)) or newest_match(
                match
                for match in self.workdir.glob(pattern)
                if self.folders.kept_path(os.path.realpath(match)) in restored
            )
        return folder if self.save_folder or any(folder.iterdir()) else None


def _lay_out(
    task: Task, spec: JobSpec, env: dict[str, str], workdir: Path, opener: Opener
) -> dict[str, str]:
    """A fresh working folder, with the snapshot and the runtime's files. Changes `env`.

    Returns what was left out of the snapshot.
    """
    _remove(workdir)
    url = snapshot_folder(task, task.snapshot_id)
    left_out = prepare_workdir(workdir, JobFolder(url, opener(url)), task.snapshot_id, spec)
    move_search_paths(env, spec.workdir, workdir)
    activate_runtime(task, env, workdir, opener)
    return left_out


def _make_output_dir(workdir: Path, name: str | None) -> Path:
    if name is None:
        _remove(folder := Path("outputs").absolute())
    elif not (folder := (workdir / name).resolve()).is_relative_to(workdir.resolve()):
        raise BadInputError(f"output_dir: {name} leads out of the working folder. Name another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise BadInputError(f"output_dir: {name} is a file. Name a folder.") from None
    return folder


def _folders(
    spec: JobSpec,
    env: dict[str, str],
    workdir: Path,
    output: Path,
    checkpoint: Path,
    system: System,
) -> Folders:
    # A job may point these two into its working folder.
    private = [env[name] for name in ("HOME", "TMPDIR") if env.get(name)]
    real = os.path.realpath(workdir)
    ours = {
        os.path.relpath(os.path.realpath(workdir / p), real) for p in (*spec.templates, *private)
    }
    return Folders(workdir, output, checkpoint, Scratch(spec.scratch, ours), system)


def _remove(folder: Path) -> None:
    """Remove the folder, or move it aside if the job has made parts of it read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        folder.rename(f"{folder}-{uuid.uuid4().hex}")


def _container(scratch: Path) -> Path:
    """A path to the container's folder with no colon, at which PATH would split."""
    if ":" not in str(folder := Path.cwd()):
        return folder
    (link := scratch / "container").unlink(missing_ok=True)
    link.symlink_to(folder)
    return link


def prepare(
    task: Task,
    worker: int,
    address: str,
    scratch: Path,
    checkpoint_dir: CheckpointDir,
    retries: Retries,
    system: System,
) -> WorkerContext:
    # Each attempt starts as it would in a new container.
    for name in ("python", "wrappers", "saves"):
        _remove(Path(name))
    container = _container(scratch)
    spec, workdir = JobSpec.from_proto(task.spec), container / "work"
    checkpoint_dir.link()
    python_path = [container / "python", _RANK_PATH]
    install_library(python_path[0])
    if spec.launcher == "none" and task.ranks_per_worker == 1:
        python_path.insert(-1, _RANK_PATH.with_name("launch_path"))
    env, mpi = job_env(task, spec, address), None
    left_out = _lay_out(task, spec, env, workdir, retries.open_store)
    if spec.launcher == "mpi":
        mpi = Mpi(env, workdir, scratch)
        if worker == 0:
            mpi.identify(env)
    elif spec.launcher == "none":
        wrap_accelerate(env, workdir, container / "wrappers")
    output = _make_output_dir(workdir, spec.output_dir)
    folders = _folders(spec, env, workdir, output, checkpoint_dir.path, system)
    return WorkerContext(
        task,
        spec,
        env,
        python_path,
        workdir,
        mpi,
        checkpoint_dir,
        worker,
        output,
        folders,
        left_out,
        retries,
    )
