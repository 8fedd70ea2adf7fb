"""The test gang, whose ordinary jobs take the idle GPUs for a short time."""

import contextlib
import itertools
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from yarn_gpu.bundles import snapshot
from yarn_gpu.client import Client, has_ended, staging
from yarn_gpu.errors import BadInputError, UnreachableError, YarnGpuError
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu.spec.job_file import override_spec
from yarn_gpu.v1 import api_pb2, job_pb2
from yarn_gpu_scheduler.core.model.messages import names_wrong_gpus
from yarn_gpu_scheduler.tools.doctor import all_reduce
from yarn_gpu_scheduler.tools.doctor.trial import Facts, NodeReport, Reduction, Trial

# Ranks run these by their file names.
_PROGRAMS = ("probe.py", "node_facts.py", "all_reduce.py")
_SETTABLE = ("runtime", "env", "file_systems")
_NODES_PER_GANG = 8
# For each rank. One that loads CUDA's libraries needs more.
_MEMORY_MIB, _NCCL_MEMORY_MIB = 1024, 4096
_TIME_LIMIT_S = 180
# This exceeds the time limit plus the default start_timeout, so that the scheduler's own account of
# a failure comes first.
_TIMEOUT_S = 360
# How long YARN may take to free the GPUs of a job that has ended.
_RELEASE_S = 20
_IN_SERVICE = (api_pb2.NODE_STATE_READY, api_pb2.NODE_STATE_DEGRADED)
_NO_PYTHON = "no python3 on PATH"
# If jobs have no python3, the probe uses the worker's, which is the program of its parent.
_COMMAND = (
    f"command -v python3 > /dev/null && exec python3 probe.py; echo '{_NO_PYTHON}'; "
    'exec "$(readlink /proc/$PPID/exe)" probe.py'
)
_NO_LIBRARY = (
    "The job's python3 has neither torch nor mpi4py with mpiexec. Name an environment that has, "
    "as in --set runtime.venv=FOLDER or --set runtime.image=NAME."
)


def base_spec(queue: str, overrides: Sequence[str]) -> JobSpec:
    """Return what all of the test gang's jobs share, with the caller's `--set` applied."""
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key.partition(".")[0] not in _SETTABLE:
            raise BadInputError(
                f"--set {key}: the test gang takes only keys under runtime, env and file_systems, "
                "such as runtime.venv=FOLDER."
            )
    spec = JobSpec(name="doctor", command=_COMMAND, time_limit_s=_TIME_LIMIT_S, queue=queue)
    return override_spec(spec, ["workdir=.", *overrides])


class TestGang:
    """Runs small jobs across the idle nodes, and collects what their ranks report.

    On each batch of nodes, a first job tests the network and reports the libraries. A second then
    runs an all-reduce with the best of those.
    """

    def __init__(self, client: Client, base: JobSpec, progress: Callable[[str], None]) -> None:
        runtime = staging.shipment(base, client.reporter)
        self._client = client
        self._base = runtime.send(client) if runtime else base
        self._progress = progress
        self._all = list(client.list_nodes())
        self._trial = Trial(image=base.runtime.image if base.runtime else None)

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
        sizes = [_full_size(nodes)]
        if len(nodes) == 1:
            sizes.append((1, 1))
        for size in sizes:
            if not (obstacle := self._obstacle(spec := self._spec(nodes, *size))):
                self._probe(spec, nodes)
                return
        if len(nodes) == 1:
            self._trial.untried[nodes[0].name] = obstacle
        else:
            self._try(nodes[: len(nodes) // 2])
            self._try(nodes[len(nodes) // 2 :])

    def _spec(self, nodes: Sequence[api_pb2.Node], workers: int, gpus: int) -> JobSpec:
        names, label = {node.name for node in nodes}, nodes[0].label
        return replace(
            self._base,
            workers=workers,
            resources=ResourceRequest(gpus=gpus, cpus=1, memory_mib=_MEMORY_MIB),
            node_label=label or None,
            avoid_nodes=tuple(n.name for n in self._all if n.total.gpus and n.name not in names),
        )

    def _obstacle(self, spec: JobSpec) -> str:
        """Say why the job would not start at once, or return ""."""
        try:
            preview = self._client.dry_run(spec.to_proto(), timeout_s=30)
        except YarnGpuError as error:
            if error.reason != "NEVER_FITS":
                raise
            return str(error)
        return preview.message if preview.reason else ""

    def _probe(self, spec: JobSpec, nodes: Sequence[api_pb2.Node]) -> None:
        names = [node.name for node in nodes]
        job = self._run(spec, f"tests {', '.join(names)}")
        if job.state == job_pb2.JOB_STATE_SUCCEEDED:
            reports = list(_reports(job.attempts[-1].workers, self._lines(job)))
            self._trial.nodes += reports
            self._trial.reductions.append(self._reduce(spec, reports))
        elif not job.allocations:
            self._trial.untried |= dict.fromkeys(names, job.message)
        else:
            self._go_on_after(job, nodes)

    def _go_on_after(self, job: job_pb2.Job, nodes: Sequence[api_pb2.Node]) -> None:
        """Note why a gang failed. If some of its nodes were the cause, try the others again."""
        now = {node.name: node.state for node in self._client.list_nodes()}
        # Our jobs name no model, so they refuse only MIG instances, which cannot work together.
        message = job.allocations[0].message
        with_mig = [node for node in nodes if names_wrong_gpus(message, node.name)]
        if not with_mig:
            self._trial.failures.append(_cause(job))
        others = [n for n in nodes if n not in with_mig and now.get(n.name) == n.state]
        if len(others) == len(nodes):
            return
        # The scheduler now knows of the MIG instances, so `_try` settles for one GPU there.
        for group, size in ((with_mig, (1, 1)), (others, None)):
            if group:
                self._obstacle_after_release(self._spec(group, *(size or _full_size(group))))
                self._try(group)

    def _obstacle_after_release(self, spec: JobSpec) -> str:
        """Like `_obstacle`, but first give our last job time to free what it held."""
        give_up_s = time.monotonic() + _RELEASE_S
        while (obstacle := self._obstacle(spec)) and time.monotonic() < give_up_s:
            time.sleep(0.2)
        return obstacle

    def _reduce(self, probed: JobSpec, nodes: Sequence[NodeReport]) -> Reduction:
        names = [node.name for node in nodes]
        kind, without_nccl = _choose_library(nodes)
        if any(node.unreached for node in nodes):
            return Reduction(names, untried="The workers cannot all reach each other.")
        if not kind:
            return Reduction(names, untried=_NO_LIBRARY)
        workers, gpus = probed.workers, probed.resources.gpus
        # NCCL takes other paths between two workers of one node, above all under YARN's GPU plugin.
        if gpus % 2 == 0 and (kind == "nccl" or workers == 1):
            workers, gpus = workers * 2, gpus // 2
        per_worker, memory_mib = (gpus, _NCCL_MEMORY_MIB) if kind == "nccl" else (1, _MEMORY_MIB)
        spec = replace(
            probed,
            command=("python3", "all_reduce.py", kind),
            launcher="mpi" if kind == "mpi" else "torch",
            workers=workers,
            ranks_per_worker=per_worker,
            resources=ResourceRequest(gpus=gpus, cpus=1, memory_mib=per_worker * memory_mib),
        )
        if obstacle := self._obstacle_after_release(spec):
            return Reduction(names, untried=obstacle)
        job = self._run(spec, "runs an all-reduce there")
        if not job.allocations:
            return Reduction(names, untried=job.message)
        if job.state != job_pb2.JOB_STATE_SUCCEEDED:
            return Reduction(names, failure=_cause(job))
        printed = _printed(self._lines(job))
        library = printed[0]["library"] if printed else ""
        if kind == "nccl" and "NCCL" not in library:
            without_nccl = "that torch was built without it"
        used = sorted({worker.node for worker in job.attempts[-1].workers})
        sums = [one["sums"] for one in printed]
        return Reduction(used, workers, workers * per_worker, library, sums, without_nccl)

    def _run(self, spec: JobSpec, purpose: str) -> job_pb2.Job:
        job = self._client.submit_message(spec.to_proto(), snapshot_id=self._upload())
        self._progress(f"Job {job.id} {purpose}.")
        try:
            return self._until_known(job)
        finally:
            with contextlib.suppress(UnreachableError):
                self._client.cancel(job.id)

    def _lines(self, job: job_pb2.Job) -> list[api_pb2.LogLine]:
        return list(itertools.chain.from_iterable(self._client.logs(job.id)))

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
            for name in _PROGRAMS:
                shutil.copyfile(Path(__file__).with_name(name), Path(folder, name))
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


def _full_size(nodes: Sequence[api_pb2.Node]) -> tuple[int, int]:
    """Return the workers, and the GPUs of each, of a gang that takes every free GPU.

    No job-file key spreads a gang, but such a gang has a worker on every node.
    """
    gpus = math.gcd(*(node.free.gpus for node in nodes))
    return sum(node.free.gpus for node in nodes) // gpus, gpus


def _printed(lines: Iterable[api_pb2.LogLine]) -> list[Any]:
    marked = (line.text for line in lines if line.text.startswith(all_reduce.MARK))
    return [json.loads(text.removeprefix(all_reduce.MARK)) for text in marked]


def _reports(
    workers: Sequence[job_pb2.Worker], lines: Sequence[api_pb2.LogLine]
) -> Iterator[NodeReport]:
    names = sorted({worker.node for worker in workers})
    for name in names:
        own = [line for line in lines if workers[line.worker].node == name]
        if not (printed := _printed(own)):
            raise YarnGpuError(f"The test gang's log has nothing from {name}.")
        unreached = {
            workers[int(rank)].node: why
            for one in printed
            for rank, why in one["unreached"].items()
        }
        has_python = all(line.text != _NO_PYTHON for line in own)
        yield NodeReport(
            name=name,
            gpus=[gpu for worker in workers if worker.node == name for gpu in worker.gpus],
            python=printed[0]["python"] if has_python else None,
            reached=[other for other in names if other not in (name, *unreached)],
            unreached=unreached,
            workers=[msgspec.convert(one, Facts) for one in printed],
        )


def _choose_library(nodes: Sequence[NodeReport]) -> tuple[str, str]:
    """Return the argument for `all_reduce`, or "" for none, and why it is not "nccl"."""
    facts = [worker for node in nodes for worker in node.workers]
    if not all(node.python for node in nodes):
        return "", ""
    if not all(worker.has_torch for worker in facts):
        kind = "mpi" if all(worker.has_mpi for worker in facts) else ""
        return kind, "the job's python3 has no torch"
    if any(node.is_simulated for node in nodes):
        return "gloo", "the GPUs are simulated"
    if any(node.has_mig for node in nodes):
        return "gloo", "it does not support MIG"
    if not all(node.has_cuda for node in nodes):
        return "gloo", "CUDA does not start"
    return "nccl", ""


def _cause(job: job_pb2.Job) -> str:
    cause = f"Job {job.id} did not run to its end. {job.allocations[0].message or job.message}"
    printed = job.attempts[-1].failure.last_lines if job.attempts else ()
    if errors := [line.strip() for line in printed if "error" in line.lower()]:
        cause += f" It printed: {errors[-1][:300]}"
    return cause
