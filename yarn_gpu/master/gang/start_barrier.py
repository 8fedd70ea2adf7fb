"""The start of an attempt: no rank runs until every worker is ready. Pure."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from yarn_gpu.master.gang.events import FolderClaimed
from yarn_gpu.master.gang.workers import WorkerState, unreachable_advice
from yarn_gpu.protocol import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.master_pb2 import AllocationOrder
from yarn_gpu.v1.spec_pb2 import Runtime

# YARN shows no progress while it fetches a job's runtime, and starts afresh if it is interrupted.
_DOWNLOAD_S = 1800.0


class StartBarrier:
    """Holds the workers until all have restored one checkpoint and the scheduler lets them start.

    Times are by the working clock.
    """

    def __init__(
        self, workers: Sequence[WorkerState], runtime: Runtime, timeout_s: float, now_s: float
    ) -> None:
        self.deadline_s = now_s + timeout_s
        # The checkpoints still to try, newest first. None until the job folder is claimed.
        self.checkpoints: list[Checkpoint] | None = None
        self._record_numbers: Mapping[str, int] = {}
        self._workers = workers
        self._download_end_s = now_s + (_DOWNLOAD_S if _has_downloads(runtime) else 0)
        # The order that opened the barrier is kept, since later ones may no longer list the GPUs.
        self._opening_order = AllocationOrder()
        self._rendezvous = wire.Start()
        self._first_dir_owner = 0
        self._isolated_neighbours: set[int] = set()

    @property
    def attempt(self) -> int:
        """The number that the scheduler gave the attempt, or 0 until the barrier opens."""
        return self._opening_order.attempt

    @property
    def is_open(self) -> bool:
        return self.attempt > 0

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint that the workers restore. It is empty if the job starts afresh."""
        return self.checkpoints[0] if self.checkpoints else Checkpoint()

    @property
    def is_ready(self) -> bool:
        return self.checkpoints is not None and not self._unready()

    @property
    def fetching(self) -> str:
        """How far the first worker that is still copying `runtime.files` has come."""
        busy = (worker for worker in self._workers if worker.report.fetching)
        return next((f"{worker.name} {worker.report.fetching}." for worker in busy), "")

    @property
    def has_differing_files(self) -> bool:
        return len({worker.report.files_version for worker in self._workers} - {""}) > 1

    def _unready(self) -> list[WorkerState]:
        return [worker for worker in self._workers if not worker.is_ready(self.checkpoint.name)]

    def folder_claimed(self, event: FolderClaimed, damaged: Sequence[str]) -> None:
        self.checkpoints = [each for each in event.checkpoints if each.name not in damaged]
        self._record_numbers = event.records

    def note_progress(self, now_s: float) -> None:
        """A download that is moving may outlast the start timeout."""
        self.deadline_s = max(self.deadline_s, now_s + leases.STALL_S)

    def open(self, order: AllocationOrder) -> None:
        reports = [worker.report for worker in self._workers]
        self._opening_order = order
        self._rendezvous = wire.Start(
            addresses=[report.address for report in reports],
            port=reports[0].ports[0] if reports[0].ports else 0,
            rank_ports=[port for report in reports for port in report.ports[1:]],
            ambiguous_addresses=_ambiguous_addresses(reports),
        )
        owners = (index for index, report in enumerate(reports) if report.keeps_checkpoint_dir)
        self._first_dir_owner = next(owners, 0)
        self._isolated_neighbours = _isolated_neighbours(reports)

    def add_restore(self, order: wire.WorkerOrder) -> None:
        """Until the barrier opens, each worker's order names the checkpoint to restore."""
        if self.checkpoints is not None and not self.is_open:
            order.restore.name = self.checkpoint.name
            order.restore.SetInParent()
            order.restore_record = self._record_numbers.get(self.checkpoint.name, 0)

    def add_start(self, order: wire.WorkerOrder, worker: int) -> None:
        """Tell a worker its GPUs, and how its ranks find the others."""
        order.start.CopyFrom(self._rendezvous)
        order.start.omits_restored_files = worker > self._first_dir_owner
        order.start.attempt = self.attempt
        order.start.has_isolated_neighbour = worker in self._isolated_neighbours
        order.start.gpus.extend(self._opening_order.workers[worker].gpus)

    def check(self, now_s: float, master_address: str) -> Outcome | None:
        """The gang's failure, if the start timeout has passed with the barrier still closed."""
        workers = self._workers
        # A worker reports its ports once its runtime is ready.
        is_preparing = not all(worker.report.ports for worker in workers)
        missing = [worker for worker in workers if not worker.granted]
        if now_s < self._download_end_s and is_preparing and not missing:
            self.note_progress(now_s)
        if self.is_open or now_s < self.deadline_s:
            return None
        if missing:
            nodes = ", ".join(sorted({worker.node for worker in missing})[:5])
            granted = f"{len(workers) - len(missing)} of {len(workers)} containers"
            message = f"YARN granted {granted} within the start timeout; the rest were for {nodes}."
            return Outcome(reason=job.END_REASON_NOT_GRANTED, message=message)
        if not (late := self._unready()):
            message = "The gang was ready, but the scheduler or the job folder did not answer."
            return Outcome(reason=job.END_REASON_START_FAILED, message=message)
        first = min(late, key=lambda worker: worker.heard_s is not None)
        what = "made no contact" if first.heard_s is None else "was still preparing"
        message = f"{first.name} got its container but {what} by the start timeout."
        if first.heard_s is None:
            message += unreachable_advice(master_address)
        return Outcome(reason=job.END_REASON_START_FAILED, message=message, worker=first.index)


def _has_downloads(runtime: Runtime) -> bool:
    sources = (runtime.venv, runtime.conda, runtime.requirements, runtime.image)
    return any((*sources, runtime.files, runtime.archives))


def _isolated_neighbours(reports: Sequence[wire.WorkerReport]) -> set[int]:
    """The workers that share a host but see different GPUs there, as under YARN's plugin."""
    views: dict[str, set[frozenset[str]]] = defaultdict(set)
    for report in reports:
        if real := frozenset(each.gpu.uuid for each in report.gpus if not each.gpu.simulated):
            views[report.address].add(real)
    return {index for index, report in enumerate(reports) if len(views[report.address]) > 1}


def _ambiguous_addresses(reports: Sequence[wire.WorkerReport]) -> list[str]:
    """The addresses that several hosts have, such as that of Docker's bridge.

    Two nodes on one host have all their addresses in common, and count as one host.
    """
    hosts = {frozenset(report.host_addresses) for report in reports}
    counts = Counter(address for host in hosts for address in host)
    return sorted(address for address, count in counts.items() if count > 1)
