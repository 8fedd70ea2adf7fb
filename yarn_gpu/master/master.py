"""Connects the gang's logic to the scheduler, the workers, the containers and the job folder."""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import Coroutine

from yarn_gpu.base.threads import in_thread
from yarn_gpu.containers.host import Host
from yarn_gpu.errors import BadInputError
from yarn_gpu.master.checkpoints.publisher import Publisher, UncertainError
from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang.generations import Generations
from yarn_gpu.master.gang_service import GangService
from yarn_gpu.master.held_containers import HeldContainers
from yarn_gpu.master.pacer import Pacer
from yarn_gpu.master.scheduler_link import SchedulerLink
from yarn_gpu.protocol import leases
from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.protocol.rpc.calls import Outbox
from yarn_gpu.protocol.rpc.endpoint import join_address, split_address, stays_on_this_machine
from yarn_gpu.spec import CheckpointPolicy, JobSpec
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.records import SupersededError
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.store import OutageError, cause_of, is_unreachable
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import master_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.worker_pb2 import GetTaskResponse, SyncWorkerRequest, SyncWorkerResponse
from yarn_gpu.v1.worker_pb2_grpc import add_GangServiceServicer_to_server

_log = logging.getLogger(__name__)
_TICK_S = 0.25
# While every worker is connected, YARN seldom has news of their containers.
_QUIET_POLL_S = 2.5
# With both the scheduler and the job folder away, a master waits this long to tell either.
_OUTCOME_TIMEOUT_S = 3600
# A master that could serve another job waits this long for the scheduler to take its outcome.
_ACKNOWLEDGEMENT_S = 5.0


class Master:
    """Does an allocation's I/O: it turns what happens into events, and executes instructions."""

    def __init__(
        self,
        credentials: MasterCredentials,
        containers: HeldContainers,
        host_name: str,
        host: Host,
        scheduler: SchedulerLink,
        claim: wire.ClaimAllocationResponse,
    ) -> None:
        """`host_name` is the name by which workers reach this master."""
        self.may_serve_another = False
        self._credentials, self._host_name = credentials, host_name
        self._containers = containers
        self._now_s = host.monotonic_s
        self._bind = host.bind
        self._scheduler = scheduler
        self._claim = claim
        self._folder = JobFolder(claim.task.folder, host.open_store(claim.task.folder))
        self._heard_s = self._now_s()
        policy = JobSpec.from_proto(claim.task.spec).checkpoint
        self._retries = Retries(host.open_store, host)
        self._publisher = Publisher(
            claim.task,
            policy or CheckpointPolicy(),
            self._retries.open_store,
            host.open_store,
            host,
        )
        self._save_every_s = policy.every_s if policy else None
        self._folder_work: asyncio.Queue[ev.Publish | ev.ReopenFolder] = asyncio.Queue()
        self._service = GangService(
            GetTaskResponse(
                task=claim.task,
                scheduler_address=scheduler.endpoint.address,
                scheduler_token=claim.worker_token,
                scheduler_certificate=scheduler.endpoint.certificate,
            ),
            self._to_worker,
            self._from_worker,
            scheduler.relay_session,
        )
        self._outbox = Outbox(
            lambda: wire.SyncAllocationRequest(
                report=self._generations.gang.report,
                sent_s=self._now_s(),
                takes_errands=True,
                epoch=scheduler.epoch,
                will_return=self._ended_cleanly(),
            )
        )
        self._pacer = Pacer(self._outbox)
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    async def run(self) -> Outcome:
        token = self._credentials.worker_token.encode()
        # Where the scheduler is on loopback, the whole cluster is.
        is_loopback = stays_on_this_machine(self._credentials.scheduler.address)
        name, bound = ("127.0.0.1", "127.0.0.1:0") if is_loopback else (self._host_name, "[::]:0")
        server, bound = self._bind(
            lambda _method, given: hmac.compare_digest(given.encode(), token),
            bound,
            self._credentials.keys,
        )
        add_GangServiceServicer_to_server(self._service, server)
        address = join_address(name, split_address(bound)[1])
        self._generations: Generations = Generations(
            self._claim, self._heard_s, self._save_every_s, "" if is_loopback else address
        )
        await server.start()
        tasks = [
            self._start_task(self._watch_containers(address)),
            scheduler_stream := self._start_task(self._talk_to_scheduler()),
            self._start_task(self._hold_lease()),
            self._start_task(self._keep_time()),
            self._start_task(self._keep_publishing()),
        ]
        outcome = await self._outcome
        _log.info("%s: %s", job.EndReason.Name(outcome.reason), outcome.message)
        is_stored = await self._store(outcome, scheduler_stream)
        is_clean = is_stored and self._ended_cleanly()
        # The scheduler hangs up once it has the outcome, and each worker once it is dismissed.
        await asyncio.wait(
            [scheduler_stream], timeout=_ACKNOWLEDGEMENT_S if is_clean else leases.HEARTBEAT_S
        )
        # A scheduler that was away looks for the outcome only once the application has ended.
        self.may_serve_another = is_clean and scheduler_stream.done()
        await server.stop(leases.HEARTBEAT_S)
        for task in tasks:
            task.cancel()
        return outcome

    def _ended_cleanly(self) -> bool:
        return self._credentials.lingers and self._generations.gang.has_ended_cleanly

    async def _store(self, outcome: Outcome, scheduler_stream: asyncio.Task[None]) -> bool:
        """Write the outcome to the job folder, and return whether that worked.

        It tries until it does or the scheduler has the outcome.
        """
        give_up_s = self._now_s() + _OUTCOME_TIMEOUT_S
        while True:
            try:
                async with asyncio.timeout(leases.CLEANUP_S):
                    allocation = self._claim.task.allocation
                    await in_thread(self._folder.write_outcome, allocation, outcome)
                    await in_thread(self._publisher.tidy)
                return True
            except OSError as error:
                _log.error("The outcome could not be stored: %r", error)
            await asyncio.wait([scheduler_stream], timeout=2 * leases.HEARTBEAT_S)
            if scheduler_stream.done() or self._now_s() >= give_up_s:
                return False

    def _handle(self, event: ev.Event) -> None:
        for instruction in self._generations.handle(event, self._now_s()):
            match instruction:
                case ev.SendOrder():
                    self._service.send_order(instruction.worker)
                case ev.SendReport():
                    self._pacer.changed(self._generations.gang.report)
                case ev.Publish() | ev.ReopenFolder():
                    self._folder_work.put_nowait(instruction)
                case ev.Finish():
                    self._outcome.set_result(instruction.outcome)
        self._retries.gives_up = self._generations.gang.gives_up_storage

    def _start_task(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        return asyncio.create_task(self._guarded(work))

    async def _guarded(self, work: Coroutine[None, None, None]) -> None:
        """Turn an error of a background task into an orderly end, whose status gives the cause."""
        try:
            await work
        except SupersededError:
            self._handle(ev.MasterFailed(job.END_REASON_MASTER_LOST, "A later master took over."))
        except (OutageError, UncertainError) as error:
            cause = cause_of(error) if isinstance(error, OSError) else str(error).rstrip(".")
            message = f"Its master could not use storage: {cause}."
            self._handle(ev.MasterFailed(job.END_REASON_STORAGE_LOST, message))
        except BadInputError as error:
            self._handle(ev.MasterFailed(job.END_REASON_LAUNCH_FAILED, str(error)))
        except Exception as error:
            _log.exception("The master failed")
            self._handle(ev.MasterFailed(job.END_REASON_MASTER_LOST, f"Its master failed: {error}"))

    def _to_worker(self, worker: int) -> SyncWorkerResponse:
        gang = self._generations.gang
        from_s = gang.lease_from_s(worker)
        return SyncWorkerResponse(
            order=gang.order_for(worker),
            lease_from_s=from_s,
            schedulers=self._scheduler.new_schedulers,
        )

    def _from_worker(self, message: SyncWorkerRequest) -> None:
        if message.HasField("output"):
            self._outbox.put(wire.SyncAllocationRequest(output=message.output))
        elif message.HasField("stacks"):
            self._outbox.put(wire.SyncAllocationRequest(stacks=message.stacks))
        else:
            self._handle(ev.WorkerReported(message.report, message.sent_s))

    def _from_scheduler(self, message: wire.SyncAllocationResponse) -> None:
        if message.HasField("output_request"):
            self._service.request_output(message.output_request)
        elif message.HasField("errand"):
            self._service.send_errand(message.errand)
        else:
            self._pacer.follow(message.heartbeat_s)
            self._heard_s = max(self._heard_s, message.lease_from_s)
            self._handle(ev.LeaseRenewed(self._heard_s))
            self._handle(ev.SchedulerOrdered(message.order))

    async def _talk_to_scheduler(self) -> None:
        await self._scheduler.sync_allocation(self._outbox, self._from_scheduler)
        self._handle(ev.MasterFailed(job.END_REASON_MASTER_LOST, "The scheduler disowned it."))

    async def _watch_containers(self, address: str) -> None:
        await self._containers.assign(self._claim.task, address)
        known: set[ev.Event] = set()
        while True:
            for event in await self._containers.poll(self._generations.has_called):
                if event not in known:
                    known.add(event)
                    self._handle(event)
            await asyncio.sleep(2 * _TICK_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUIET_POLL_S):
                    await self._service.has_disconnected_worker.wait()

    async def _hold_lease(self) -> None:
        """Claim the job folder, and renew the lease by that claim while the scheduler is away."""
        # No work is at stake yet, so a full store sends the job back to the queue at once.
        self._retries.waits_for_room = False
        checkpoints = await in_thread(self._publisher.claim)
        self._retries.waits_for_room = True
        self._handle(ev.FolderClaimed(checkpoints, self._publisher.record_numbers))
        while True:
            await asyncio.sleep(leases.MASTER_LEASE_S / 10)
            checked_s = self._now_s()
            if checked_s - self._heard_s > 3 * self._outbox.heartbeat_s:
                try:
                    await in_thread(self._folder.records.check_claim, self._claim.task.allocation)
                    self._handle(ev.LeaseRenewed(checked_s))
                except OSError as error:
                    _log.warning("The job folder cannot be read: %s", error)

    async def _keep_publishing(self) -> None:
        while True:
            order, gang = await self._folder_work.get(), self._generations.gang
            if isinstance(order, ev.ReopenFolder):
                checkpoints = await in_thread(self._publisher.reopen)
                self._handle(ev.FolderClaimed(checkpoints, self._publisher.record_numbers))
                continue
            published = ev.Published(None, "the master could not go on", outage=True)
            try:
                arguments = (order.save, order.parts, gang.report.attempt, tuple(gang.damaged))
                logged = gang.resumption.logged
                published = ev.Published(
                    await in_thread(self._publisher.publish, *arguments, logged)
                )
            except OSError as error:
                published = ev.Published(None, cause_of(error), is_unreachable(error))
            except UncertainError as error:
                published = ev.Published(None, str(error), outage=True)
                raise
            finally:
                self._handle(published)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._handle(ev.TimePassed(self._retries.cause))
