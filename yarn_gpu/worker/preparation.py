"""What a worker gets ready before the barrier. Calls block."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.gpus import visible_gpus
from yarn_gpu.launchers.accelerate import wrap_accelerate
from yarn_gpu.launchers.mpi import Mpi
from yarn_gpu.nodes import is_node, this_node
from yarn_gpu.spec import CheckpointPolicy, JobSpec
from yarn_gpu.storage.checkpoint_files import OnBytes, fetch
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task, VisibleGpu
from yarn_gpu.worker.checkpoint_dir import CheckpointDir, newest_match
from yarn_gpu.worker.environment import job_env
from yarn_gpu.worker.job_runtime import activate_runtime
from yarn_gpu.worker.library_path import install_library
from yarn_gpu.worker.workdir import prepare_workdir

_RANK_PATH = Path(__file__).absolute().with_name("rank_path")


@dataclass
class Setting:
    task: Task
    spec: JobSpec
    gpus: list[VisibleGpu]
    env: dict[str, str]
    # Goes before the job's own PYTHONPATH.
    python_path: list[Path]
    workdir: Path
    mpi: Mpi | None
    checkpoint_dir: CheckpointDir
    restored: Checkpoint | None = None

    @property
    def policy(self) -> CheckpointPolicy:
        return self.spec.checkpoint or CheckpointPolicy()

    @property
    def resume_folder(self) -> Path | None:
        if self.restored is None:
            return None
        is_library = self.restored.HasField("step")
        return Path("resume").absolute() if is_library else self.checkpoint_dir.path

    def restore(self, checkpoint: Checkpoint, on_bytes: OnBytes) -> None:
        """Replaces whatever was restored before. One with no name means starting afresh."""
        _remove(Path("resume"))
        shared = self.checkpoint_dir.emptied() if self.checkpoint_dir.is_keeper else None
        self.restored = checkpoint if checkpoint.name else None
        if checkpoint.HasField("step"):
            Path("resume").mkdir()
            fetch(checkpoint, Path("resume").absolute(), on_bytes)
        elif checkpoint.name and shared:
            fetch(checkpoint, shared, on_bytes)
            self.checkpoint_dir.restored(checkpoint.files)

    def checkpoint_env(self) -> dict[str, str]:
        """Only after the barrier, when the node's keeper has restored the shared folder."""
        resume_from = self.resume_folder
        if resume_from and self.policy.pattern:
            resume_from = newest_match(resume_from, self.policy.pattern)
        env = {"YARN_GPU_CHECKPOINT_DIR": str(self.checkpoint_dir.path)}
        return env | ({"YARN_GPU_RESUME_FROM": str(resume_from)} if resume_from else {})


def _remove(folder: Path) -> None:
    """Even where the job has made folders read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        folder.rename(f"{folder}-{uuid.uuid4().hex}")


def _container(scratch: Path) -> Path:
    """By a path with no colon, at which PATH and PYTHONPATH would split."""
    if ":" not in str(folder := Path.cwd()):
        return folder
    (link := scratch / "container").unlink(missing_ok=True)
    link.symlink_to(folder)
    return link


def prepare(
    task: Task, worker: int, address: str, scratch: Path, checkpoint_dir: CheckpointDir
) -> Setting:
    node = task.nodes[worker]
    # skein checks a grant's memory, but not its node.
    if this_node() and not is_node(this_node(), node):
        raise YarnGpuError(f"it was meant for {node}. Does YARN's scheduler honour locality?")
    gpus = (
        visible_gpus(node, may_simulate=task.simulated_gpus) if task.worker_resources.gpus else []
    )
    # Each attempt starts as it would in a new container.
    for name in ("work", "python", "wrappers", "saves"):
        _remove(Path(name))
    container = _container(scratch)
    spec, workdir = JobSpec.from_proto(task.spec), container / "work"
    prepare_workdir(workdir, JobFolder(task.folder), task.snapshot_id, spec)
    checkpoint_dir.link()
    python_path = [container / "python", _RANK_PATH]
    install_library(python_path[0])
    if spec.launcher == "none" and task.ranks_per_worker == 1:
        python_path.insert(-1, _RANK_PATH.with_name("launch_path"))
    env, mpi = job_env(task, spec, address), None
    activate_runtime(task, env, workdir)
    if spec.launcher == "mpi":
        mpi = Mpi(env, workdir, scratch)
        if worker == 0:
            mpi.identify(env)
    elif spec.launcher == "none":
        wrap_accelerate(env, workdir, container / "wrappers")
    return Setting(task, spec, gpus, env, python_path, workdir, mpi, checkpoint_dir)
