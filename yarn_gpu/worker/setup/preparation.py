"""What a worker gets ready before the start barrier. Calls block."""

import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from yarn_gpu import training
from yarn_gpu.base.system import System
from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import CheckpointPolicy, JobSpec, params
from yarn_gpu.spec.command.evaluation import check_params
from yarn_gpu.spec.snapshot_limits import MAX_TEMPLATE_BYTES
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.checkpoints.local_copies import LocalCopies
from yarn_gpu.storage.entries import Entry
from yarn_gpu.storage.job_folder import JobFolder, snapshot_folder
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.uploads import OnBytes
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import WorkerReport
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir, newest_match
from yarn_gpu.worker.files.folders import Folders, Found, Scratch, State
from yarn_gpu.worker.launchers.mpi import Mpi
from yarn_gpu.worker.launchers.own_ranks import wrap_accelerate
from yarn_gpu.worker.setup.job_data import JobData
from yarn_gpu.worker.setup.job_runtime import activate_runtime
from yarn_gpu.worker.setup.variables import job_env

_RANK_PATH = Path(__file__).absolute().with_name("rank_path")
# The job may have its own copy of yarn-gpu. Everything but `training` should come from that one.
_PACKAGE = """\
import os, pkgutil
__path__ = pkgutil.extend_path(__path__, __name__)
for _other in __path__[1:2]:
    with open(os.path.join(_other, "__init__.py")) as _file:
        exec(_file.read())
"""


@dataclass
class Restored:
    """What an attempt starts with."""

    # By kept path: what is on disk, and the entry that it came from.
    kept: dict[str, tuple[Found, Entry]] = field(default_factory=dict)
    # The files of a save of the library's, which lie in a folder of their own.
    saved: dict[str, Entry] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The checksum and the sample of each large file in `kept`.
    samples: list[tuple[str, bytes]] = field(default_factory=list)
    # Whether the node's other workers may be copying the files in `kept`.
    is_shared: bool = False

    @property
    def state(self) -> State:
        return {path: found for path, (found, _) in self.kept.items()}


class WorkerContext:
    """What the parts of an attempt share: the worker's folders, variables, checkpoint and report.

    Creating it prepares the container. The parts write what happens into `report`, and call
    `changed` when that should not wait for the heartbeat.
    """

    def __init__(
        self,
        task: Task,
        report: WorkerReport,
        changed: Callable[[], None],
        on_bytes: OnBytes,
        scratch: Path,
        checkpoint_dir: CheckpointDir,
        data: JobData,
        local_copies: LocalCopies,
        retries: Retries,
        system: System,
    ) -> None:
        self.task = task
        self.slot = slot = task.slots[report.worker]
        # It has the command and the variables of this worker's role.
        self.spec = spec = JobSpec.from_proto(task.spec).for_role(slot.role)
        self.policy = spec.checkpoint or CheckpointPolicy()
        self.report = report
        self.changed = changed
        self.on_bytes = on_bytes
        self.scratch = scratch
        self.checkpoint_dir = checkpoint_dir
        self.data = data
        self.local_copies = local_copies
        self.retries = retries
        self.system = system
        self.restored: Checkpoint | None = None
        self.restored_files = Restored()
        # Each attempt starts as it would in a new container.
        for name in ("python", "wrappers", "saves", "temporary"):
            _remove(Path(name))
        container = _container(scratch)
        self.workdir = container / "work"
        checkpoint_dir.link()
        # These go before the job's own PYTHONPATH.
        self.python_path = [container / "python", _RANK_PATH]
        _install_library(self.python_path[0])
        if spec.launcher == "none" and slot.ranks == 1 and not slot.helper:
            self.python_path.insert(-1, _RANK_PATH.with_name("launch_path"))
        self.env = job_env(task, slot, spec, report.address)
        if slot.role and "TMPDIR" not in spec.env:
            self.env["TMPDIR"] = str(_make_temporary_folder(scratch))
        self._lay_out(self.env)
        self.mpi = Mpi(self.env, self.workdir, scratch) if spec.launcher == "mpi" else None
        if self.mpi and report.worker == 0:
            self.mpi.identify(self.env)
        if spec.launcher == "none" and not slot.helper:
            wrap_accelerate(self.env, self.workdir, container / "wrappers")
        self._make_kept_folders()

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
        CheckpointLayout(self.task, self.retries.open_store).check_shared(self.report.worker)

    def clear_restored(self) -> None:
        """Remove the files of an earlier restore, which may have been cut short."""
        _remove(Path("resume"))
        if self.checkpoint_dir.is_owner:
            _remove(self.checkpoint_dir.target)
            self.checkpoint_dir.target.mkdir()
        if self.restored:
            self._lay_out(dict(self.env))
            self._make_kept_folders()

    def folder_env(self) -> dict[str, str]:
        """Call it after the start barrier, when a shared checkpoint folder has been restored."""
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

    def _lay_out(self, env: dict[str, str]) -> None:
        """Make a fresh working folder, with the snapshot and the runtime's files. Changes `env`."""
        task, opener = self.task, self.retries.open_store
        _remove(self.workdir)
        url = snapshot_folder(task, task.snapshot_id)
        folder = JobFolder(url, opener(url))
        # Why each path that was left out is not in the snapshot.
        self.left_out = prepare_workdir(self.workdir, folder, task.snapshot_id, self.spec)
        move_search_paths(env, self.spec.workdir, self.workdir)
        activate_runtime(task, env, self.workdir, opener, self.data.fetch(task, self.spec.runtime))

    def _make_kept_folders(self) -> None:
        spec, workdir = self.spec, self.workdir
        self.output_dir = output = _make_output_dir(workdir, spec.output_dir)
        # A job may point these two into its working folder.
        private = [self.env[name] for name in ("HOME", "TMPDIR") if self.env.get(name)]
        ours = (os.path.realpath(workdir / path) for path in (*spec.templates, *private))
        scratch = Scratch(spec.scratch, {os.path.relpath(path, workdir.resolve()) for path in ours})
        self.folders = Folders(workdir, output, self.checkpoint_dir.path, scratch, self.system)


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


def _make_temporary_folder(scratch: Path) -> Path:
    """Servers such as Ray's are killed before they tidy up, so their files go with the container.

    They put sockets there too, whose paths must be short. So they get a link in `scratch`.
    """
    (folder := Path("temporary").absolute()).mkdir(0o700)
    (link := scratch / "tmp").symlink_to(folder)
    return link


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


def _install_library(folder: Path) -> None:
    """Put `yarn_gpu.training`, and nothing else of ours, on a job's Python path."""
    package = folder / "yarn_gpu"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(_PACKAGE)
    (package / "training").symlink_to(Path(training.__file__).absolute().parent)


def prepare_workdir(
    workdir: Path, folder: JobFolder, snapshot_id: str, spec: JobSpec
) -> dict[str, str]:
    """Unpack the snapshot, and return the paths that were left out of it, each with the reason."""
    workdir.mkdir()
    left_out = {}
    if snapshot_id:
        with tempfile.TemporaryFile(dir=workdir.parent) as archive:
            with folder.open_snapshot(snapshot_id) as stored:
                shutil.copyfileobj(stored, archive, 4 << 20)
            archive.seek(0)
            if hashlib.file_digest(archive, "sha256").hexdigest() != snapshot_id:
                raise BadInputError(f"The snapshot in {folder.url} is damaged. Submit again.")
            archive.seek(0)
            left_out = snapshot.unpack(archive, workdir)
    for name in spec.templates:
        _fill_template(workdir, name, spec)
    return left_out


def move_search_paths(env: dict[str, str], submitted: str, workdir: Path) -> None:
    """Change `env`, so that a job does not find code in the folder that it was submitted from."""

    def moved(folder: str) -> str:
        real = Path(os.path.realpath(folder))
        if not (os.path.isabs(folder) and real.is_relative_to(submitted)):
            return folder
        copy = workdir / real.relative_to(submitted)
        # What the snapshot lacks, such as a virtualenv, is used where it is.
        return str(copy) if copy.exists() else folder

    for name in env.keys() & {"PATH", "PYTHONPATH"}:
        env[name] = ":".join(map(moved, env[name].split(":")))


def _fill_template(workdir: Path, name: str, spec: JobSpec) -> None:
    path = (workdir / name).resolve()
    if not path.is_relative_to(workdir.resolve()) or not path.is_file():
        raise BadInputError(f"The template {name} is not a file of the snapshot.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        text = data.decode(errors="surrogateescape")
        # The size is computed first, since many references to a long value could fill memory.
        sizes = {key: len(value.encode()) for key, value in spec.params.items()}
        growth = sum(sizes.get(match[1], 0) for match in params.REFERENCE.finditer(text))
        if len(data) + growth > MAX_TEMPLATE_BYTES:
            raise BadInputError(
                f"filled in, it is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB."
            )
        # A resume can change a param where no client has the template to check.
        check_params(spec, {name: text})
        text = spec.fill(text)
    except BadInputError as error:
        raise BadInputError(f"In the template {name}: {error}") from None
    path.write_bytes(text.encode(errors="surrogateescape"))
