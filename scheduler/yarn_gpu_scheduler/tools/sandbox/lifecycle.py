"""Bringing a sandbox up and down."""

import concurrent.futures
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from yarn_gpu.base.files import locked, private_folder, write_private
from yarn_gpu.base.threads import start_thread
from yarn_gpu.client import Client
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu.v1 import job_pb2
from yarn_gpu_scheduler.tools.sandbox import accounts, kept, postgres, secure
from yarn_gpu_scheduler.tools.sandbox import standby as pair
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout, remove_folder
from yarn_gpu_scheduler.tools.sandbox.hadoop import Hadoop, start_hadoop
from yarn_gpu_scheduler.tools.sandbox.plan import DEFAULT_HADOOP, Plan, Shape, Variant
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK
from yarn_gpu_scheduler.tools.sandbox.secure import Kerberos
from yarn_gpu_scheduler.tools.sandbox.settings import NODE_CPUS, NODE_MEMORY_MIB

_WAITING = "Waiting for another command that is starting or stopping this sandbox"
# A job's default grace, with time to store its files.
_STOP_JOBS_TIMEOUT_S = 150
_POLL_S = 0.2
_LIVE = (
    job_pb2.JOB_STATE_PENDING,
    job_pb2.JOB_STATE_STARTING,
    job_pb2.JOB_STATE_RUNNING,
    job_pb2.JOB_STATE_STOPPING,
)


@dataclass(frozen=True)
class _Summary:
    shape: Shape
    hadoop: Hadoop | None

    @property
    def marker(self) -> kept.Marker:
        return kept.Marker(self.shape.kind, self.hadoop.hdfs_url if self.hadoop else "")


def up(
    folder: Path,
    *,
    nodes: int = 2,
    gpus: int = 4,
    datanodes: int = 1,
    standby: bool = False,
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
    shape = Shape(nodes, gpus, hadoop, kerberos, datanodes, standby)
    shape.check()
    if standby:
        postgres.check_installed()
    try:
        layout = Layout(private_folder(folder).resolve())
        with locked(layout.root / "lock", lambda: progress(_WAITING)):
            if summary := _running(layout):
                _check_same(layout, summary.shape, shape)
                progress(f"The sandbox is already up: {shape.describe()}")
            else:
                if hadoop and not (kerberos or trust_all_users):
                    accounts.check_alone()
                _start(layout, shape, variants, trust_all_users, env, progress)
                progress(f"The sandbox is up: {shape.describe()}")
            for line in pair.describe(layout) if standby else ():
                progress(line)
    except OSError as error:
        raise YarnGpuError(
            f"The sandbox could not be set up in {folder}: {error}. Check that this folder and "
            "the cache (XDG_CACHE_HOME, by default ~/.cache) can be written and have room.",
            reason="SANDBOX_START_FAILED",
        ) from error


def down(folder: Path, *, delete: bool = False, progress: Callable[[str], None]) -> bool:
    """Stop the sandbox and its jobs, and keep them for the next `up`. Return whether it was up.

    `delete` removes all jobs and their files, those of earlier sandboxes too.
    """
    if not folder.is_dir():
        return False
    layout = Layout(folder.resolve())
    with locked(layout.root / "lock", lambda: progress(_WAITING)):
        if _running(layout):
            progress("Stopping the sandbox and its jobs")
            daemons = Daemons(layout)
            dead = {name for name in daemons.names() if not daemons.process(name)}
            # Jobs can be stopped if every daemon runs, except perhaps one of two schedulers.
            if not delete and dead < set(pair.SCHEDULERS):
                _stop_jobs(layout, progress)
        stopped = _stop(layout)
        if delete:
            remove_folder(layout.kept)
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
    shape: Shape,
    variants: Sequence[Variant],
    trust_all_users: bool,
    env: Mapping[str, str],
    progress: Callable[[str], None],
) -> None:
    # An interrupted start may have left processes, and a reboot their files.
    _stop(layout)
    remove_folder(layout.logs)
    try:
        earlier = kept.unstash(layout, shape.kind)
        if others := kept.kinds(layout):
            progress(
                f"The jobs of other kinds of sandbox ({', '.join(others)}) stay in {layout.kept}. "
                "To see them, start a sandbox of that kind."
            )
        hadoop = plan = None
        if shape.version:
            hdfs_url = earlier.hdfs_url if earlier else ""
            hadoop, plan = start_hadoop(layout, shape, variants, hdfs_url, env, progress)
        progress("Starting two schedulers" if shape.standby else "Starting the scheduler")
        _start_scheduler(layout, shape, hadoop, plan, trust_all_users, env)
        summary = _Summary(shape, hadoop)
        kept.mark_in_use(layout, summary.marker)
        write_private(layout.summary, msgspec.json.encode(summary))
    except BaseException:
        _stop(layout)
        raise


def _start_scheduler(
    layout: Layout,
    shape: Shape,
    hadoop: Hadoop | None,
    plan: Plan | None,
    trust_all_users: bool,
    env: Mapping[str, str],
) -> None:
    """Start the scheduler, on `hadoop` or else on simulated nodes, and wait until it serves."""
    config: dict[str, object] = {
        "state_dir": str(layout.scheduler_state),
        "listen": f"{LOOPBACK}:0",
        "simulated_gpus": True,
    }
    if trust_all_users:
        config["access"] = {"trust_all_users": True}
    if hadoop:
        config |= {"backend": "yarn", "job_root": f"{hadoop.hdfs_url}/yarn-gpu"}
        config |= secure.scheduler_settings(layout, hadoop.hdfs_url)
        env = {**env, **hadoop.variables(layout, env.get("PATH", os.defpath))}
    else:
        node = {"gpus": shape.gpus, "cpus": NODE_CPUS, "memory": f"{NODE_MEMORY_MIB // 1024}GiB"}
        config |= {"backend": "local", "local": {"nodes": shape.nodes, **node}}
    config |= plan.scheduler_config if plan else {}
    daemons, wrapper = Daemons(layout), plan.scheduler_wrapper if plan else []

    def start(name: str, keys: Mapping[str, object]) -> None:
        path = layout.root / f"{name}.yaml"
        # YAML does not join the surrogate pairs into which JSON would escape some characters.
        write_private(path, json.dumps(keys, indent=2, ensure_ascii=False).encode() + b"\n")
        daemons.start(name, [*wrapper, sys.executable, "-m", "yarn_gpu_scheduler", str(path)], env)

    if shape.standby:
        pair.start_pair(layout, config, start)
    else:
        start("scheduler", config)
        daemons.wait_until(layout.client_config.exists, "its scheduler", "scheduler")


def _stop(layout: Layout) -> bool:
    if summary := _read_summary(layout):
        kept.mark_in_use(layout, summary.marker)
    layout.summary.unlink(missing_ok=True)
    stopped = Daemons(layout).stop_all()
    # The file is removed only now, when no scheduler is left to write it again.
    layout.client_config.unlink(missing_ok=True)
    # Release 0.1.0 left the jobs of a sandbox without Hadoop here, with nothing to say so.
    has_local_jobs = (layout.scheduler_state / "jobs").exists()
    kept.stash(layout, kept.Marker(kept.NO_HADOOP) if has_local_jobs else None)
    remove_folder(layout.scheduler_state)
    for name in pair.SCHEDULERS:
        remove_folder(layout.root / name)
    remove_folder(layout.postgres)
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


def _check_same(layout: Layout, running: Shape, wanted: Shape) -> None:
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


def _stop_jobs(layout: Layout, progress: Callable[[str], None]) -> None:
    """Suspend each job, or cancel it if it cannot save, while HDFS can still store its files."""
    with contextlib.suppress(YarnGpuError), Client(read_endpoint(layout.client_config)) as client:
        # In a thread, since the client waits for a scheduler that does not answer.
        stopping = start_thread(_stop_until_none_is_left, client, progress)
        concurrent.futures.wait([stopping], _STOP_JOBS_TIMEOUT_S)
        if not stopping.done() or stopping.exception():
            progress("Some jobs have not stopped. They run again at the next `sandbox up`.")


def _stop_until_none_is_left(client: Client, progress: Callable[[str], None]) -> None:
    asked: set[str] = set()
    while live := list(client.list_jobs(_LIVE)):
        # Waiting jobs go first, or they would take the GPUs that come free.
        for job in sorted(live, key=lambda job: _LIVE.index(job.state)):
            if job.id not in asked:
                asked.add(job.id)
                _stop_job(client, job.id, progress)
        time.sleep(_POLL_S)


def _stop_job(client: Client, job_id: str, progress: Callable[[str], None]) -> None:
    try:
        client.suspend(job_id)
        progress(f"Suspending job {job_id}")
    except YarnGpuError as error:
        if error.reason == "CANNOT_SAVE":
            client.cancel(job_id)
            progress(f"Cancelling job {job_id}")
        elif error.reason != "WRONG_STATE":
            raise
