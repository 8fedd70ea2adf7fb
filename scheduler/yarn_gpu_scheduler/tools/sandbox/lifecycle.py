"""Bringing a sandbox up and down."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from yarn_gpu.base.files import locked, private_folder, write_private
from yarn_gpu.base.units import counted
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.tools.sandbox import accounts, kept
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout, remove_folder
from yarn_gpu_scheduler.tools.sandbox.hadoop import Hadoop, start_hadoop
from yarn_gpu_scheduler.tools.sandbox.jobs import stop_jobs
from yarn_gpu_scheduler.tools.sandbox.plan import Variant
from yarn_gpu_scheduler.tools.sandbox.scheduler import start_scheduler
from yarn_gpu_scheduler.tools.sandbox.secure import Kerberos

DEFAULT_HADOOP = "3.4.1"


@dataclass(frozen=True)
class _Shape:
    nodes: int
    gpus: int
    version: str | None
    kerberos: Kerberos | None = None
    datanodes: int = 1

    def check(self) -> None:
        if self.nodes < 1:
            raise BadInputError(f"A sandbox needs at least 1 node, not {self.nodes}.")
        if self.gpus < 0:
            raise BadInputError(f"A node has 0 GPUs or more, not {self.gpus}.")
        if self.datanodes < 1:
            raise BadInputError(f"A sandbox needs at least 1 DataNode, not {self.datanodes}.")
        if self.version is not None and not re.fullmatch(r"3\.[0-9]+\.[0-9]+", self.version):
            raise BadInputError(
                f"{self.version!r} is not a Hadoop 3 release. Give all three numbers, as in "
                f"{DEFAULT_HADOOP}."
            )

    @property
    def kind(self) -> str:
        """What must be the same for a sandbox to read the data of an earlier one."""
        if self.version is None:
            return kept.NO_HADOOP
        parts = [f"hadoop-{self.version}"]
        if self.kerberos:
            parts.append("kerberos")
        if self.datanodes > 1:
            parts.append(f"datanodes-{self.datanodes}")
        return "-".join(parts)

    def describe(self) -> str:
        hadoop = f"on Hadoop {self.version}" if self.version else "without Hadoop"
        hadoop += f" with {self.kerberos.describe()}" if self.kerberos else ""
        hadoop += f" ({self.datanodes} DataNodes)" if self.datanodes > 1 else ""
        return f"{counted(self.nodes, 'node')} of {counted(self.gpus, 'simulated GPU')}, {hadoop}"


@dataclass(frozen=True)
class _Summary:
    shape: _Shape
    hadoop: Hadoop | None

    @property
    def label(self) -> kept.Label:
        return kept.Label(self.shape.kind, self.hadoop.hdfs_url if self.hadoop else "")


def up(
    folder: Path,
    *,
    nodes: int = 2,
    gpus: int = 4,
    datanodes: int = 1,
    hadoop: str | None = DEFAULT_HADOOP,
    kerberos: Kerberos | None = None,
    variants: Sequence[Variant] = (),
    trust_all_users: bool = False,
    env: Mapping[str, str],
    progress: Callable[[str], None],
) -> None:
    """Start a sandbox in `folder`, unless one of this shape is up. A failure stops it all.

    It has the jobs of the last sandbox of its kind.
    `env` is every daemon's environment, and containers inherit its PATH. With `hadoop=None`
    there is only the scheduler, on simulated nodes.
    """
    shape = _Shape(nodes, gpus, hadoop, kerberos, datanodes)
    shape.check()
    try:
        layout = Layout(private_folder(folder).resolve())
        with _lock(layout, progress):
            if summary := _running(layout):
                _check_same(layout, summary.shape, shape)
                progress(f"The sandbox is already up: {shape.describe()}")
            else:
                if hadoop and not (kerberos or trust_all_users):
                    accounts.check_alone()
                _start(layout, shape, variants, trust_all_users, env, progress)
                progress(f"The sandbox is up: {shape.describe()}")
    except OSError as error:
        raise YarnGpuError(
            f"The sandbox could not be set up in {folder}: {error}. Check that this folder and "
            "the cache (XDG_CACHE_HOME, by default ~/.cache) can be written and have room.",
            reason="SANDBOX_START_FAILED",
        ) from error


def down(folder: Path, *, delete: bool = False, progress: Callable[[str], None]) -> bool:
    """End the sandbox and its jobs, and keep them for the next `up`. False if nothing was up.

    `delete` removes all jobs and their files, those of earlier sandboxes too.
    """
    if not folder.is_dir():
        return False
    layout = Layout(folder.resolve())
    with _lock(layout, progress):
        if _running(layout):
            progress("Stopping the sandbox and its jobs")
            daemons = Daemons(layout)
            if not delete and all(map(daemons.process, daemons.names())):
                stop_jobs(layout, progress)
        stopped = _stop(layout)
        if delete:
            kept.delete(layout)
        elif kept.kinds(layout):
            progress(
                f"Its jobs and their files are kept in {layout.kept} for the next `sandbox up`. "
                "`yarn-gpu sandbox down --delete` deletes them."
            )
        return stopped


def environment(folder: Path) -> dict[str, str]:
    """The variables that point other Hadoop clients at the sandbox. PATH extends the caller's."""
    layout = Layout(folder.resolve())
    summary = _running(layout)
    if summary is None:
        raise YarnGpuError(
            f"No sandbox is up in {folder}. Start one with `yarn-gpu sandbox up`.",
            reason="SANDBOX_NOT_UP",
        )
    if summary.hadoop is None:
        raise YarnGpuError(
            "This sandbox was started with --no-hadoop, so Hadoop's clients have nothing to reach. "
            "Run `yarn-gpu sandbox down`, then `yarn-gpu sandbox up`.",
            reason="SANDBOX_HAS_NO_HADOOP",
        )
    return summary.hadoop.variables(layout, os.environ.get("PATH", os.defpath))


def _start(
    layout: Layout,
    shape: _Shape,
    variants: Sequence[Variant],
    trust_all_users: bool,
    env: Mapping[str, str],
    progress: Callable[[str], None],
) -> None:
    # An interrupted start may have left processes, and a reboot their files.
    _stop(layout)
    remove_folder(layout.logs)
    try:
        earlier = kept.bring_back(layout, shape.kind)
        if others := kept.kinds(layout):
            progress(
                f"The jobs of other kinds of sandbox ({', '.join(others)}) stay in {layout.kept}. "
                "To see them, start a sandbox of that kind."
            )
        hadoop = plan = None
        if shape.version:
            hadoop, plan = start_hadoop(
                layout,
                version=shape.version,
                nodes=shape.nodes,
                gpus=shape.gpus,
                datanodes=shape.datanodes,
                kerberos=shape.kerberos,
                variants=variants,
                kept_hdfs_url=earlier.hdfs_url if earlier else "",
                env=env,
                progress=progress,
            )
        progress("Starting the scheduler")
        start_scheduler(
            layout,
            hadoop,
            plan,
            nodes=shape.nodes,
            gpus=shape.gpus,
            trust_all_users=trust_all_users,
            env=env,
        )
        summary = _Summary(shape, hadoop)
        kept.label_in_use(layout, summary.label)
        write_private(layout.summary, msgspec.json.encode(summary))
    except BaseException:
        _stop(layout)
        raise


def _stop(layout: Layout) -> bool:
    if summary := _read_summary(layout):
        kept.label_in_use(layout, summary.label)
    layout.summary.unlink(missing_ok=True)
    stopped = Daemons(layout).stop_all()
    # The file is removed only now, when no scheduler is left to write it again.
    layout.client_config.unlink(missing_ok=True)
    # Release 0.1.0 left the jobs of a sandbox without Hadoop here, with nothing to say so.
    has_local_jobs = (layout.scheduler_state / "jobs").exists()
    kept.put_away(layout, kept.Label(kept.NO_HADOOP) if has_local_jobs else None)
    remove_folder(layout.scheduler_state)
    remove_folder(layout.hadoop)
    remove_folder(layout.kerberos)
    return stopped


def _running(layout: Layout) -> _Summary | None:
    """The sandbox that came up here, if any of its daemons still runs."""
    summary, daemons = _read_summary(layout), Daemons(layout)
    return summary if summary and any(map(daemons.process, daemons.names())) else None


def _read_summary(layout: Layout) -> _Summary | None:
    try:
        return msgspec.json.decode(layout.summary.read_bytes(), type=_Summary)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None


def _check_same(layout: Layout, running: _Shape, wanted: _Shape) -> None:
    """Refuse to replace a running sandbox of another shape, since that would end its jobs."""
    next_step = "Run `yarn-gpu sandbox down` first, which stops its jobs."
    daemons = Daemons(layout)
    for name in daemons.names():
        if daemons.process(name) is None:
            raise YarnGpuError(
                f"The sandbox is only partly up: its {name} has ended (see {daemons.log(name)}). "
                f"{next_step}",
                reason="SANDBOX_PARTLY_UP",
            )
    if running != wanted:
        raise YarnGpuError(
            f"The sandbox is already up with {running.describe()}; you asked for "
            f"{wanted.describe()}. {next_step}",
            reason="SANDBOX_ALREADY_UP",
        )


def _lock(layout: Layout, progress: Callable[[str], None]) -> AbstractContextManager[None]:
    waiting = "Waiting for another command that is starting or stopping this sandbox"
    return locked(layout.root / "lock", lambda: progress(waiting))
