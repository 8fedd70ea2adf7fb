"""The test gang, whose ordinary jobs take the idle GPUs for a few seconds, and what it shows."""

import contextlib
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.base.units import counted, some
from yarn_gpu.bundles import snapshot
from yarn_gpu.client import Client, has_ended
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu.v1 import api_pb2, job_pb2
from yarn_gpu_scheduler.tools.doctor import probe
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, unknown, warning
from yarn_gpu_scheduler.tools.doctor.site import GPU_NODES, CannotCheckError

_NODES_PER_GANG = 8
_MEMORY_MIB = 512
# This exceeds the default start_timeout, so that the scheduler's own account of a failure comes
# first.
_TIMEOUT_S = 180
_IN_SERVICE = (api_pb2.NODE_STATE_READY, api_pb2.NODE_STATE_DEGRADED)
_NO_PYTHON = "no python3 on PATH"
# A rank's parent runs in the worker's Python, which serves if jobs have none.
_COMMAND = (
    f"command -v python3 > /dev/null && exec python3 probe.py; echo '{_NO_PYTHON}'; "
    'exec "$(readlink /proc/$PPID/exe)" probe.py'
)
_NOT_RUN = "Only a container can tell. Add --test-gang once the scheduler runs."
# yarn.nodemanager.env-whitelist cannot pass PATH on: the container's shell has set its own.
_PATH_FIX = Fix("yarn-site.xml", GPU_NODES, "yarn.nodemanager.admin-env.PATH", "FOLDERS")


@dataclass(frozen=True)
class NodeReport:
    name: str
    gpus: list[job_pb2.Gpu]
    # The version of `python3` on a job's PATH.
    python: str | None
    reached: list[str]
    # The reason for each node that could not be reached.
    unreached: dict[str, str]


@dataclass
class Trial:
    """What came of all the gangs."""

    nodes: list[NodeReport]
    failures: list[str]
    # The reason for each node that was not tried.
    untried: dict[str, str]


class TestGang:
    """Runs small jobs across the idle nodes, and collects what their ranks report."""

    def __init__(self, client: Client, queue: str, progress: Callable[[str], None]) -> None:
        self._client = client
        self._queue = queue
        self._progress = progress
        self._all = list(client.list_nodes())
        self._trial = Trial([], [], {})

    def run(self) -> Trial:
        idle = []
        for node in (node for node in self._all if node.total.gpus):
            if node.state not in _IN_SERVICE:
                self._trial.untried[node.name] = node.message or "It is out of service."
            elif not node.free.gpus:
                self._trial.untried[node.name] = "No GPU is free there."
            else:
                idle.append(node)
        for nodes in batches(idle):
            self._try(nodes)
        return self._trial

    def _try(self, nodes: Sequence[api_pb2.Node]) -> None:
        """Run a gang on these nodes, halving it until it can start at once and stop nobody."""
        gpus = math.gcd(*(node.free.gpus for node in nodes))
        # No job-file key spreads a gang. But a gang that takes every free GPU has a worker on every
        # node.
        sizes = [(sum(node.free.gpus for node in nodes) // gpus, gpus)]
        if len(nodes) == 1:
            sizes.append((1, 1))
        for size in sizes:
            if not (obstacle := self._obstacle(spec := self._spec(nodes, *size))):
                self._run(spec, nodes)
                return
        if len(nodes) == 1:
            self._trial.untried[nodes[0].name] = obstacle
        else:
            self._try(nodes[: len(nodes) // 2])
            self._try(nodes[len(nodes) // 2 :])

    def _spec(self, nodes: Sequence[api_pb2.Node], workers: int, gpus: int) -> JobSpec:
        names, label = {node.name for node in nodes}, nodes[0].label
        return JobSpec(
            name="doctor",
            command=_COMMAND,
            workers=workers,
            resources=ResourceRequest(gpus=gpus, cpus=1, memory_mib=_MEMORY_MIB),
            time_limit_s=60,
            queue=self._queue,
            node_label=label or None,
            avoid_nodes=tuple(n.name for n in self._all if n.total.gpus and n.name not in names),
        )

    def _obstacle(self, spec: JobSpec) -> str:
        try:
            preview = self._client.dry_run(spec.to_proto(), timeout_s=30)
        except YarnGpuError as error:
            if error.reason != "NEVER_FITS":
                raise
            return str(error)
        return preview.message if preview.reason else ""

    def _run(self, spec: JobSpec, nodes: Sequence[api_pb2.Node]) -> None:
        job = self._client.submit_message(spec.to_proto(), snapshot_id=self._upload())
        self._progress(f"Job {job.id} tests {', '.join(node.name for node in nodes)}.")
        try:
            job = self._until_known(job)
        finally:
            with contextlib.suppress(UnreachableError):
                self._client.cancel(job.id)
        if job.state == job_pb2.JOB_STATE_SUCCEEDED:
            lines = itertools.chain.from_iterable(self._client.logs(job.id))
            self._trial.nodes += _reports(job.attempts[-1].workers, list(lines))
        elif not job.allocations:
            self._trial.untried |= dict.fromkeys((node.name for node in nodes), job.message)
        else:
            cause = job.allocations[0].message or job.message
            self._trial.failures.append(f"Job {job.id} did not run to its end. {cause}")

    def _until_known(self, job: job_pb2.Job) -> job_pb2.Job:
        """Wait for the job's end or its first failed start. The scheduler would try again."""
        for job in self._client.watch(job.id, timeout_s=_TIMEOUT_S):  # noqa: B020
            ended = {allocation.end_reason for allocation in job.allocations}
            fine = {job_pb2.END_REASON_UNSPECIFIED, job_pb2.END_REASON_COMPLETED}
            if has_ended(job) or ended - fine:
                break
        return job

    def _upload(self) -> str:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as archive:
            shutil.copyfile(probe.__file__, Path(folder, "probe.py"))
            snapshot.pack(Path(folder), archive)
            return self._client.upload_snapshot(archive)


def batches(nodes: Sequence[api_pb2.Node]) -> Iterator[Sequence[api_pb2.Node]]:
    """Split the nodes into batches of one label and of even sizes, so that few are left alone."""
    ordered = sorted(nodes, key=lambda node: (node.label, node.free.gpus, node.name))
    for _, group in itertools.groupby(ordered, lambda node: node.label):
        alike = list(group)
        count = math.ceil(len(alike) / _NODES_PER_GANG)
        for number in range(count):
            yield alike[number * len(alike) // count : (number + 1) * len(alike) // count]


def _reports(
    workers: Sequence[job_pb2.Worker], lines: Sequence[api_pb2.LogLine]
) -> Iterator[NodeReport]:
    names = sorted({worker.node for worker in workers})
    for name in names:
        own = [line.text for line in lines if workers[line.worker].node == name]
        said = [json.loads(text[len(probe.MARK) :]) for text in own if text.startswith(probe.MARK)]
        unreached = {
            workers[int(rank)].node: why for one in said for rank, why in one["unreached"].items()
        }
        yield NodeReport(
            name=name,
            gpus=[gpu for worker in workers if worker.node == name for gpu in worker.gpus],
            python=None if _NO_PYTHON in own or not said else said[0]["python"],
            reached=[other for other in names if said and other not in (name, *unreached)],
            unreached=unreached,
        )


def connectivity(trial: Trial) -> Iterator[Finding]:
    yield from map(failed, trial.failures)
    for node in trial.nodes:
        for other, why in node.unreached.items():
            yield failed(
                f"A worker on {node.name} cannot reach one on {other}: {why}. Ranks listen on "
                "ephemeral ports, so open those between the nodes."
            )
    if linked := [node for node in trial.nodes if node.reached and not node.unreached]:
        yield ok(f"Workers on {counted(len(linked), 'node')} reached all others of their gang.")
    alone = [node.name for node in trial.nodes if not node.reached and not node.unreached]
    if alone and len(trial.nodes) + len(trial.untried) > 1:
        yield unknown(f"No other node could join the gang on {some(alone)}, to be called.")
    elif alone:
        yield ok(f"It ran on {alone[0]}, the only GPU node.")
    for why in dict.fromkeys(trial.untried.values()):
        names = some(name for name, cause in trial.untried.items() if cause == why)
        yield unknown(f"It did not run on {names}. {why}")
    if not (trial.nodes or trial.failures or trial.untried):
        yield unknown("No node has a GPU.")


def node_python(trial: Trial | None) -> Iterator[Finding]:
    names = _started(trial)
    yield ok(f"Workers start on {names}.")
    if trial and (lacking := [node.name for node in trial.nodes if not node.python]):
        yield warning(
            f"A job has no python3 on its PATH on {some(lacking)}, so it must bring its own.",
            _PATH_FIX,
        )


def reachability(trial: Trial | None) -> Iterator[Finding]:
    _started(trial)
    yield ok("The test gang's master called the scheduler from its node.")


def _started(trial: Trial | None) -> str:
    if trial is None:
        raise CannotCheckError(_NOT_RUN)
    if not trial.nodes:
        raise CannotCheckError("The test gang did not run.")
    return some(node.name for node in trial.nodes)
