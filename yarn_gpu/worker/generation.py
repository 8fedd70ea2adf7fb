"""One use of a worker's container: prepare, wait at the start barrier, run and end the ranks."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.node_names import is_node
from yarn_gpu.storage.checkpoints.local_copies import LocalCopies
from yarn_gpu.storage.entries import DamagedError, printable
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.store import OutageError, cause_of
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.attempt import Attempt
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir
from yarn_gpu.worker.host import WorkerHost
from yarn_gpu.worker.setup.job_data import JobData
from yarn_gpu.worker.setup.network import interfaces
from yarn_gpu.worker.setup.preparation import WorkerContext
from yarn_gpu.worker.setup.restoring import stop_sharing
from yarn_gpu.worker.setup.variables import container_env

_log = logging.getLogger(__name__)


class Generation:
    """Takes a worker from preparation to the end of one attempt. A restart makes a new one.

    It writes what happens into `report`, and calls `changed` each time.
    """

    def __init__(
        self,
        host: WorkerHost,
        report: wire.WorkerReport,
        scratch: Path,
        config: Awaitable[tuple[Task, CheckpointDir]],
        changed: Callable[[], None],
    ) -> None:
        self.report = report
        self.worker_name = f"Worker {report.worker} on {host.node() or 'this machine'}"
        self._host = host
        self.attempt: Attempt | None = None
        self.shims = host.new_shims(scratch, container_env())
        self._scratch = scratch
        self._config = config
        self._changed = changed
        self._transferred_bytes = 0
        self._retries = Retries(host.open_store, host)
        # No work is at stake yet, so a full store sends the job back to the queue at once.
        self._retries.waits_for_room = False
        self._data = JobData(self._retries, self._count_bytes)
        self._order = wire.WorkerOrder()
        self._ordered = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._stop = asyncio.Event()

    async def run(self) -> None:
        """Return once no process is left. Uploads go on until `close`."""
        await self.shims.listen()
        self._start_task(self._work())
        await self._stop.wait()
        if self.attempt:
            await self.attempt.end()

    def close(self) -> None:
        self._retries.close()
        for task in self._tasks:
            task.cancel()
        self.shims.close()
        if self.attempt:
            self.attempt.close()
            self.attempt = None

    def apply_order(self, order: wire.WorkerOrder) -> None:
        self._order = order
        self._ordered.set()
        self._retries.gives_up = order.give_up_storage
        if order.stop:
            self._stop.set()
        if order.kill:
            self.shims.kill()
        if self.attempt:
            self.attempt.apply_order(order)

    def kill(self) -> None:
        self._retries.close()
        self.shims.kill()
        self._stop.set()

    async def until_killed(self) -> None:
        """After `kill`, return once every rank has been sent SIGKILL."""
        if self.attempt:
            await self.shims.killed.wait()

    def refresh(self) -> None:
        if self.attempt:
            self.attempt.refresh()
        self.report.transferred_bytes = self._transferred_bytes
        self.report.fetching = self._data.progress
        self.report.storage_wait = printable(self._retries.cause)[:500]

    def enter(self, phase: wire.WorkerPhase.ValueType) -> None:
        self.report.phase = max(self.report.phase, phase)
        self._changed()

    def report_error(self, task: asyncio.Task[None]) -> None:
        """If the task ended with an error, report that as a fault and stop the generation."""
        if task.cancelled() or not (error := task.exception()):
            return
        reason = job.END_REASON_NODE_LOST if self.attempt else job.END_REASON_START_FAILED
        if isinstance(error, BadInputError):
            reason = job.END_REASON_LAUNCH_FAILED
        elif isinstance(error, OutageError):
            reason = job.END_REASON_STORAGE_LOST
        elif not isinstance(error, YarnGpuError):
            _log.error("The worker failed", exc_info=error)
        message = f"{self.worker_name} failed: {error}"
        if isinstance(error, OutageError):
            message = f"{self.worker_name} could not use storage: {cause_of(error)}."
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += ". The disk of its container is full: ask the operator to free space there."
        self.report.faults.add(reason=reason, message=message)
        self._stop.set()

    def _start_task(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(self.report_error)

    def _count_bytes(self, count: int) -> None:
        self._transferred_bytes += count

    async def _work(self) -> None:
        task, checkpoint_dir = await asyncio.shield(self._config)
        removal = self._host.start_thread(lambda: self._host.remove_other_owners_copies(task))
        context = await self._prepare(task, checkpoint_dir)
        restored = None
        while not self._order.HasField("start"):
            wanted, record = self._order.restore, self._order.restore_record
            if self._order.HasField("restore") and wanted.name != restored:
                if restored is None and self.report.round == 0:
                    await in_thread(context.check_checkpoint_dir)
                restored, damage = wanted.name, ""
                try:
                    await in_thread(self._host.restore, context, record)
                except DamagedError as error:
                    damage = str(error)
                await asyncio.wrap_future(removal)
                self.report.restored, self.report.damage = restored, damage
                self.enter(wire.WORKER_PHASE_READY)
            else:
                self._ordered.clear()
                await self._ordered.wait()
        if context.restored_files.is_shared:
            await in_thread(stop_sharing, context)
        if not self._stop.is_set():
            self._retries.waits_for_room = True
            self.attempt = Attempt(self._host, context, self._order.start, self.shims)
            self.attempt.apply_order(self._order)
            self.enter(wire.WORKER_PHASE_RUNNING)
            for work in self.attempt.background_work():
                self._start_task(work)
            await self.attempt.run()

    async def _prepare(self, task: Task, checkpoint_dir: CheckpointDir) -> WorkerContext:
        host, report = self._host, self.report
        slot = task.slots[report.worker]
        node = slot.node
        # skein checks a grant's memory, but not its node.
        if host.node() and not is_node(host.node(), node):
            raise YarnGpuError(f"it was meant for {node}. Does YARN's scheduler honour locality?")
        if slot.resources.gpus:
            gpus = await in_thread(host.visible_gpus, node, may_simulate=task.simulated_gpus)
            report.gpus.extend(gpus)
        shared = (task, report, self._changed, self._count_bytes, self._scratch, checkpoint_dir)
        context = await in_thread(
            lambda: WorkerContext(
                *shared, self._data, self._local_copies(task), self._retries, host
            )
        )
        report.files_version = self._data.version
        report.keeps_checkpoint_dir = checkpoint_dir.is_owner
        report.host_addresses.extend(interfaces())
        count = 1 + slot.ranks if slot.role or context.spec.launcher == "tensorflow" else 1
        # Each port stays reserved for as long as its holder is referenced.
        ports, self._port_holders = zip(*(host.reserve_port() for _ in range(count)), strict=True)
        report.ports.extend(ports)
        return context

    def _local_copies(self, task: Task) -> LocalCopies:
        host = self._host
        caches = host.checkpoint_caches(task)
        copies = LocalCopies(caches, task.job_id, task.allocation, self.report.round, host)
        host.start_thread(lambda: copies.drop_deleted_jobs(task.folder, host.open_store))
        return copies
