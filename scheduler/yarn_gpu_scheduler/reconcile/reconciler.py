"""Keeps the backend's applications and the core's allocations in step."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu_scheduler.backends.backend import EARLY, Backend, Ending
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, State
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.storage_watch import StorageWatch, launch_failure
from yarn_gpu_scheduler.reconcile import heartbeat, reports
from yarn_gpu_scheduler.reconcile.early_masters import EarlyMasters
from yarn_gpu_scheduler.reconcile.failure_detector import FailureDetector, allowed_silence_s
from yarn_gpu_scheduler.reconcile.master_pool import MasterPool

_log = logging.getLogger(__name__)
_POLL_S = 1.0
# If a start takes longer than this, we ask YARN what holds it back.
_SLOW_START_S = 3.0
# At most this many slow starts are explained in one poll, since each takes a thread and several
# calls to the ResourceManager. The rest follow in later polls.
_MAX_EXPLAINED = 16
# An application ends by itself soon after its allocation. One that does not is killed.
_STALE_S = 15.0


class Reconciler:
    """Makes the cluster match the journal, and tells the core what happens on the cluster.

    It launches and kills applications as the core instructs. It also polls the backend, so whatever
    failed or was missed during a restart is put right at a later poll.
    """

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        new_credentials: Callable[[ev.AllocationId], MasterCredentials],
        write_folder: Callable[[str], Coroutine[None, None, None]],
        storage: StorageWatch,
        address: str,
    ) -> None:
        """`address` is this scheduler's, if others share its database, and otherwise empty."""
        self._address = address
        self._engine = engine
        self._backend = backend
        self._stores = backend.stores
        self._write_folder = write_folder
        self._storage = storage
        self.pool = MasterPool(engine, backend, new_credentials, self._kill)
        self._early = EarlyMasters(engine, backend, self.pool)
        self._detector = FailureDetector()
        self._cut_off = False
        # The position in the list of slow starts at which the next poll goes on.
        self._next_to_explain = 0
        # The applications that have our tag but are not in the journal.
        self.unknown: set[str] = set()
        # Each of these is called for every message from a master.
        self.on_heard: list[Callable[[ev.AllocationId], None]] = []
        self._stale_since_s: dict[str, float] = {}
        self._busy: dict[tuple[str, object], asyncio.Task[None]] = {}
        self._poll_now = asyncio.Event()
        engine.listeners.append(self._execute)

    def heard_from(self, allocation: ev.AllocationId) -> None:
        for listener in self.on_heard:
            listener(allocation)
        self._detector.heard_from(allocation, self._engine.clock.now_s())

    def busy_applications(self) -> dict[str, str]:
        """Return the label of each application that may be using a job's folder. This blocks."""
        labels, idle = self._backend.applications(), self.pool.idle_application_ids()
        return {name: label for name, label in labels.items() if name not in idle}

    async def keep_ticking(self) -> None:
        """Report silent masters and the passing of time to the core."""
        while True:
            masters = []
            for job, allocation in list(self._engine.placed()):
                if allocation.outcome is None:
                    name = ev.AllocationId(job.id, allocation.number)
                    masters.append((name, self._allowed_silence_s(name, job, allocation)))
            for event in self._detector.check(
                masters, self._engine.clock.now_s(), cut_off=self._cut_off
            ):
                self._engine.handle(event)
            self._engine.follow_wall_clock()
            self._engine.handle(ev.TimePassed())
            await asyncio.sleep(_POLL_S / 4 * heartbeat.heartbeat_s(len(masters)))

    def _allowed_silence_s(self, name: ev.AllocationId, job: Job, allocation: Allocation) -> float:
        """Excuse a master that may know only another scheduler's address.

        For that master this is an outage: it runs on, and leaves its outcome in the job folder. A
        stop that should save first waits for that, and any other kills its application.
        """
        knows_us = not self._address or self._address in allocation.schedulers
        if knows_us or self._detector.has_spoken(name):
            return allowed_silence_s(allocation)
        if job.attempt and job.status.stop_grace_s and job.status.stop != job.attempt.stop_reason:
            self._engine.handle(ev.MasterOutOfReach(name))
        return math.inf

    async def keep_polling(self) -> None:
        while True:
            await wait_for_event(self._poll_now, _POLL_S)
            self._poll_now.clear()
            await self.poll()
            if delay_s := heartbeat.extra_poll_delay_s(self._engine.holding_count()):
                await asyncio.sleep(delay_s)

    async def poll(self) -> None:
        try:
            await self._compare()
            self._cut_off = False
        except (YarnGpuError, OSError) as error:
            if not self._cut_off:
                _log.warning("Nothing can start: %s", error)
            self._cut_off = True
            self._engine.handle(ev.ClusterUnreachable(str(error)))
        for job, allocation in self._engine.placed():
            if allocation.unfenced:
                name = ev.AllocationId(job.id, allocation.number)
                self._spawn("fence", name, self._fence(name))
        self._early.reconcile()

    async def _compare(self) -> None:
        """Compare the backend's applications with the allocations, and then read the nodes.

        In that order, a restarted scheduler knows what still runs before it starts anything.
        """
        launched = [
            name
            for job, allocation in self._engine.placed()
            if ("start", name := ev.AllocationId(job.id, allocation.number)) not in self._busy
        ]
        pooled = self.pool.application_ids()
        running = await in_thread(self._backend.applications, pooled | self._recorded_ids())
        self.pool.forget(pooled - running.keys())
        slow: list[ev.AllocationId] = []
        for name in launched:
            self._check(name, running, slow)
        self._next_to_explain = self._next_to_explain if self._next_to_explain < len(slow) else 0
        for name in slow[self._next_to_explain : self._next_to_explain + _MAX_EXPLAINED]:
            self._spawn("explain", name, self._explain(name))
        self._next_to_explain += _MAX_EXPLAINED
        self._end_stale(running)
        await self._read_nodes()

    def _recorded_ids(self) -> set[str]:
        return {allocation.application_id for _, allocation in self._engine.placed()} - {""}

    async def _read_nodes(self) -> None:
        """Report the nodes. What waiting masters use is shown as free, as they yield to jobs."""
        asked_s, use = self._engine.clock.now_s(), self.pool.idle_use()
        nodes = [
            replace(node, used=node.used.minus(use[node.name])) if node.name in use else node
            for node in await in_thread(self._backend.nodes)
        ]
        total = functools.reduce(Resources.plus, use.values(), NOTHING)
        rooms = self.pool.headroom = await in_thread(self._backend.headroom)
        rooms = {queue: room.plus(total) for queue, room in rooms.items()}
        self._engine.handle(ev.YarnLimitsSeen(rooms, asked_s))
        self._engine.handle(ev.NodesSeen(tuple(nodes), asked_s, self._storage.problem))

    def _check(
        self, name: ev.AllocationId, running: Mapping[str, str], slow: list[ev.AllocationId]
    ) -> None:
        """Compare one allocation with what runs, and add it to `slow` if it is delayed."""
        if not (live := self._engine.live(name)):
            return
        job, allocation = live
        if not allocation.application_id:
            # The scheduler stopped between submitting it and recording that.
            # An early master gets nothing before it is recorded, but a backup may lack that record.
            labels = (str(name), f"{name}{EARLY}") if job.status.restored else (str(name),)
            for application_id in (key for key in running if running[key] in labels):
                self._engine.handle(ev.ApplicationSubmitted(name, application_id))
        if allocation.application_id not in running:
            self._spawn("end", name, self._on_application_gone(name, allocation.application_id))
        elif running[allocation.application_id].removesuffix(EARLY) != str(name):
            self._spawn("check the label of", name, self._check_label(name))
        elif allocation.outcome:
            self._kill(allocation.application_id)
        elif (
            job.state == State.STARTING
            and len(allocation.granted_s) < job.workers
            and self._engine.clock.now_s() - allocation.start_s > _SLOW_START_S
        ):
            slow.append(name)

    def _end_stale(self, running: Mapping[str, str]) -> None:
        """Kill the applications that have outlived their allocations, and note the unknown ones."""
        now_s = self._engine.clock.now_s()
        stale, unknown = {}, set()
        in_use = self.pool.application_ids() | self._recorded_ids()
        for application_id, label in running.items():
            name = None
            with contextlib.suppress(ValueError):
                name = ev.AllocationId.parse(label.removesuffix(EARLY))
            live = self._engine.live(name) if name else None
            if application_id in in_use or (live and not live[1].application_id):
                continue
            stale[application_id] = self._stale_since_s.get(application_id, now_s)
            overdue = now_s - stale[application_id] > _STALE_S
            if name and self._engine.knows(name):
                if overdue:
                    self._kill(application_id)
                continue
            if label.endswith(EARLY) and not overdue:
                # An early master that an earlier scheduler left waiting is refused, and exits.
                continue
            unknown.add(application_id)
            if application_id not in self.unknown:
                _log.warning(
                    "%s has our tag but is not in the journal; leaving it (allocation %s)",
                    application_id,
                    label,
                )
        self._stale_since_s, self.unknown = stale, unknown

    def _execute(self, instruction: ev.Instruction) -> None:
        match instruction:
            case ev.StartApplication(name):
                self._spawn("start", name, self._start(name))
            # A restored job's application may have gone on to a later job since the backup. So it
            # is left to the polls, which go by the application's label.
            case ev.KillApplication(name) if not self._engine.job(name.job_id).status.restored:
                for allocation in self._engine.job(name.job_id).allocations:
                    if allocation.number == name.number and allocation.application_id:
                        self._kill(allocation.application_id)
            case ev.SaveJob(job) if job.allocations and job.allocation is None:
                self._poll_now.set()
                if job.reason in (EndReason.START_FAILED, EndReason.STORAGE_LOST):
                    self._storage.probe_now()

    async def _start(self, name: ev.AllocationId) -> None:
        if not self._engine.live(name):
            return
        folder = asyncio.ensure_future(self._write_folder(name.job_id))
        try:
            application_id = await self.pool.start(name)
            if application_id and not self._engine.live(name):
                self._kill(application_id)
            await folder
        except (YarnGpuError, OSError) as error:
            folder.cancel()
            self._engine.handle(ev.AllocationEnded(name, launch_failure(error)))

    async def _on_application_gone(self, name: ev.AllocationId, application_id: str) -> None:
        """End an allocation that YARN no longer lists, unless its master still talks."""
        await self._read_outcome(name)
        if not (live := self._engine.live(name)):
            return
        # A ResourceManager that is recovering may not have loaded the application yet.
        unwanted = live[1].claim_s is None or live[1].outcome
        if unwanted or self._detector.is_quiet(name, self._engine.clock.now_s()):
            ending = Ending("The scheduler stopped while launching it.", master_exited=False)
            if application_id:
                ending = await in_thread(self._backend.ending, application_id)
            missing = self._detector.is_missing(name, self._engine.clock.now_s())
            if unwanted or missing or ending.master_exited:
                gone = ev.ApplicationGone(name, ending.diagnostics, ending.master_exited)
                self._engine.handle(gone)
                if ending.workers_killed:
                    self._engine.handle(ev.WorkersGone(name, tuple(range(len(live[1].nodes)))))

    async def _check_label(self, name: ev.AllocationId) -> None:
        """Look into an allocation whose application is listed under another's label.

        Usually an earlier scheduler has changed the label. After a restore, the application may
        instead have gone on to a later job, which it does only once the outcome is stored.
        """
        if live := self._engine.live(name):
            application_id = live[1].application_id
            if await in_thread(self._backend.read_label, application_id) != str(name):
                await self._read_outcome(name)

    async def _read_outcome(self, name: ev.AllocationId) -> None:
        """Read the outcome that a master left in the job folder while we were not listening."""
        task = self._engine.task(name.job_id)
        outcome = None
        # If we may no longer act for the owner, waiting would hold the job's GPUs for ever.
        with contextlib.suppress(YarnGpuError):
            outcome = await in_thread(
                lambda: self._stores.folder_of(task).read_outcome(name.number)
            )
        if outcome:
            for event in reports.events_of_outcome(name, outcome, late=True):
                self._engine.handle(event)

    async def _fence(self, name: ev.AllocationId) -> None:
        """Claim the job folder for the next allocation, whenever that may come."""
        task = self._engine.task(name.job_id)
        await in_thread(lambda: self._stores.folder_of(task).records.fence(name.number))
        self._engine.handle(ev.AllocationFenced(name))

    async def _explain(self, name: ev.AllocationId) -> None:
        if live := self._engine.live(name):
            job, allocation = live
            wanted = job.total()
            cause = await in_thread(self._backend.explain_delay, allocation.application_id, wanted)
            self._engine.handle(ev.DelayExplained(name, cause))

    def _kill(self, application_id: str) -> None:
        self.pool.discard(application_id)
        self._spawn("kill", application_id, self._kill_if_active(application_id))

    async def _kill_if_active(self, application_id: str) -> None:
        """Kill an application that the journal shows to be unwanted. No later commit undoes that.

        YARN checks no epoch, so we first make sure that no other scheduler has changed the journal.
        """
        self._engine.confirm_active()
        await in_thread(self._backend.kill, application_id)

    def _spawn(self, verb: str, subject: object, work: Coroutine[None, None, None]) -> None:
        """Start `work` unless it is already running. A later poll repeats work that failed."""
        if (verb, subject) in self._busy:
            work.close()
            return

        def done(task: asyncio.Task[None]) -> None:
            del self._busy[verb, subject]
            if not task.cancelled() and (error := task.exception()):
                trace = None if isinstance(error, YarnGpuError | OSError) else error
                _log.warning("Could not %s %s: %s", verb, subject, error, exc_info=trace)

        self._busy[verb, subject] = asyncio.create_task(work)
        self._busy[verb, subject].add_done_callback(done)
