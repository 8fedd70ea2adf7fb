"""A worker's life: it holds a lease from the master, and runs generations until it is dismissed."""

import asyncio
import contextlib
import logging
import shutil
import signal
from pathlib import Path
from typing import Any

import grpc

from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.calls import Outbox, call_with_retry, first_of, run_stream_with_retry
from yarn_gpu.protocol.rpc.endpoint import Endpoint, stays_on_this_machine
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Errand, Output, Task
from yarn_gpu.v1.job_pb2 import END_REASON_NODE_LOST
from yarn_gpu.v1.master_pb2 import ReturnLeaseRequest
from yarn_gpu.v1.master_pb2_grpc import AllocationServiceStub
from yarn_gpu.v1.worker_pb2_grpc import GangServiceStub
from yarn_gpu.worker.debug.sessions import serve_session
from yarn_gpu.worker.debug.stack_dump import dump_stacks
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir
from yarn_gpu.worker.generation import Generation
from yarn_gpu.worker.host import WorkerHost
from yarn_gpu.worker.setup.variables import shared_secret

_log = logging.getLogger(__name__)
_RETURN_S = 1.0
_LEASE_CHECK_S = 2.0


class Worker:
    """Exchanges reports and orders with the master, and kills its ranks if it loses its lease."""

    def __init__(
        self, index: int, master: Endpoint, scratch: Path, silence_s: float, host: WorkerHost
    ) -> None:
        self._host = host
        self._index = index
        self._master = master
        self._stub: Any = GangServiceStub(host.open_channel(master))
        self._scratch = scratch
        self._container = Path.cwd()
        self._outbox = Outbox(self._current_report)
        self._lease_s = leases.worker_lease_s(silence_s)
        self._lease_end_s = self._host.monotonic_s() + self._lease_s
        self._scheduler: Endpoint | None = None
        self._lease_return: asyncio.Task[None] | None = None
        self._order = wire.WorkerOrder()
        self._checkpoint_dir: CheckpointDir | None = None
        self._config = asyncio.ensure_future(self._get_config())
        self._generation = self._new_generation()
        self._leaving = False
        self._debug_tasks: set[asyncio.Task[None]] = set()
        # The generation is over: the worker is dismissed, or wanted for another.
        self._released = asyncio.Event()

    async def run(self) -> bool:
        """Return False if the worker left without being dismissed."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._leave, "SIGTERM came")
        tasks = [asyncio.create_task(work) for work in (self._talk_to_master(), self._hold_lease())]
        for task in tasks:
            task.add_done_callback(lambda ended: self._generation.report_error(ended))
        while True:
            await self._generation.run()
            if not self._released.is_set():
                self._generation.enter(wire.WORKER_PHASE_CLEAN)
                await self._released.wait()
            if self._leaving or self._order.dismissed:
                break
            self._begin_next_generation()
        if self._checkpoint_dir:
            self._checkpoint_dir.unlink()
        if self._lease_return:
            await self._lease_return
        return self._order.dismissed

    def _new_generation(self) -> Generation:
        is_loopback = stays_on_this_machine(self._master.address)
        report = wire.WorkerReport(
            worker=self._index,
            round=self._order.round,
            phase=wire.WORKER_PHASE_PREPARING,
            address="127.0.0.1" if is_loopback else self._host.node().rpartition(":")[0],
        )
        return Generation(self._host, report, self._scratch, self._config, self._outbox.changed)

    def _begin_next_generation(self) -> None:
        self._generation.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(0o700)
        self._released.clear()
        self._generation = self._new_generation()
        self._generation.shims.renew_leases(self._lease_end_s)
        self._generation.apply_order(self._order)

    def _leave(self, cause: str) -> None:
        """Kill the ranks and exit without a report. YARN, or our silence, tells the master why."""
        _log.info("Ending: %s", cause)
        self._leaving = True
        self._released.set()
        self._generation.kill()
        if self._scheduler and not (self._order.dismissed or self._lease_return):
            self._lease_return = asyncio.create_task(self._return_lease(self._scheduler))

    async def _return_lease(self, scheduler: Endpoint) -> None:
        """Tell the scheduler that the ranks are gone, so that it need not wait out the lease."""
        stubs: dict[Endpoint, Any] = {
            one: AllocationServiceStub(self._host.open_channel(one)) for one in scheduler.each()
        }
        await self._generation.until_killed()
        with contextlib.suppress(grpc.aio.AioRpcError):
            request = ReturnLeaseRequest(worker=self._index)
            await first_of(
                call_with_retry(stub.ReturnLease, request, one, _RETURN_S)
                for one, stub in stubs.items()
            )

    def _current_report(self) -> wire.SyncWorkerRequest:
        current = self._generation
        current.refresh()
        if lost := self._what_is_lost():
            # This loss came first, and is the cause of whatever the ranks died of.
            del current.report.faults[:]
            message = f"{current.worker_name} lost {lost}."
            current.report.faults.add(reason=END_REASON_NODE_LOST, message=message)
        return wire.SyncWorkerRequest(report=current.report, sent_s=self._host.monotonic_s())

    def _what_is_lost(self) -> str:
        if self._generation.report.phase == wire.WORKER_PHASE_SUCCEEDED:
            return ""
        if self._host.monotonic_s() >= self._lease_end_s:
            return "contact with its master, and its ranks were killed"
        if not self._container.exists():
            return "its container's folder, as happens when a NodeManager restarts without recovery"
        return ""

    async def _get_config(self) -> tuple[Task, CheckpointDir]:
        answer = await call_with_retry(self._stub.GetTask, wire.GetTaskRequest(), self._master)
        task: Task = answer.task
        if task.spec.roles:
            # Ranks get it like any other secret, and so it is also masked in the log.
            task.secrets["YARN_GPU_SECRET"] = shared_secret(answer.scheduler_token)
        if answer.scheduler_token:
            self._scheduler = Endpoint(
                answer.scheduler_address, answer.scheduler_token, answer.scheduler_certificate
            )
        self._checkpoint_dir = self._host.new_checkpoint_dir(task.job_id, task.allocation)
        return task, self._checkpoint_dir

    async def _talk_to_master(self) -> None:
        def dial() -> Any:
            # Once the master has answered, a closed port means that it has exited. Leaving at once
            # gives time to return the lease, since YARN's SIGKILL follows its SIGTERM closely.
            is_first = not self._config.done()
            return self._stub.SyncWorker(metadata=self._master.metadata, wait_for_ready=is_first)

        await run_stream_with_retry(dial, self._outbox, self._from_master)
        self._leave("the master has exited, or does not know this worker")

    def _from_master(self, message: wire.SyncWorkerResponse) -> None:
        if self._host.monotonic_s() >= self._lease_end_s:
            # The shims are killing the ranks, and the GPUs may be another job's by now.
            return
        self._lease_end_s = max(self._lease_end_s, message.lease_from_s + self._lease_s)
        if self._scheduler and message.HasField("schedulers"):
            schedulers = message.schedulers
            self._scheduler = Endpoint(
                schedulers.address, self._scheduler.token, schedulers.certificate
            )
        current = self._generation
        current.shims.renew_leases(self._lease_end_s)
        if message.HasField("output_request"):
            asked, attempt = message.output_request, current.attempt
            if attempt and attempt.number == asked.attempt:
                offset, data = attempt.log.read(asked.offset)
            else:
                # The whole log of that attempt is in the job folder.
                offset, data = asked.offset + 1, b""
            output = Output(id=asked.id, offset=offset, data=data)
            self._outbox.put(wire.SyncWorkerRequest(output=output))
            return
        if message.HasField("errand"):
            task = asyncio.create_task(self._serve_debug_request(message.errand))
            self._debug_tasks.add(task)
            task.add_done_callback(self._debug_tasks.discard)
            return
        self._order = order = message.order
        if order.round == current.report.round:
            current.apply_order(order)
        if order.dismissed or order.round > current.report.round:
            self._released.set()

    async def _serve_debug_request(self, request: Errand) -> None:
        current = self._generation
        try:
            if request.HasField("session"):
                call = self._stub.JoinSession(metadata=self._master.metadata)
                await serve_session(call, request, current)
            elif current.attempt and current.attempt.number == request.attempt:
                stacks = await dump_stacks(current.shims, current.attempt.log.mask)
                stacks.errand_id, stacks.worker = request.id, self._index
                self._outbox.put(wire.SyncWorkerRequest(stacks=stacks))
        except Exception:
            # Looking into a job must never end it.
            _log.exception("A debug request failed")

    async def _hold_lease(self) -> None:
        while (left_s := self._lease_end_s - self._host.monotonic_s()) > 0:
            # The loop's clock stands still during a pause, and the lease does not.
            await asyncio.sleep(min(left_s, _LEASE_CHECK_S))
        self._leave(f"the master at {self._master.address} is silent")
