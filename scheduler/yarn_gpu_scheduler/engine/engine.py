"""Gives the core a clock and a journal, and tells the rest of the process what it decided."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.job_pb2 import GpuUse
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.core.model.node_health import Window
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits, Settings
from yarn_gpu_scheduler.core.scheduler import Node, Scheduler
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.database.errors import StoreLostError
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.journal import Journal

_log = logging.getLogger(__name__)


class NodeStatus(NamedTuple):
    """A node's state, the jobs that run on it, and how its resources are used."""

    state: str
    message: str
    job_ids: list[str]
    reserved: Resources = NOTHING
    other_use: Resources = NOTHING
    free: Resources = NOTHING


class Halt(NamedTuple):
    """A job has just ended or been suspended."""

    job: Job
    # It was already ended or suspended, in another of those states.
    was_halted: bool


class Engine:
    """Feeds events to the core, commits what it decides, and only then tells the listeners.

    It also answers all queries about jobs, from the core or from the journal. It is used from the
    event loop alone. Nothing awaits between a decision and its commit, so no caller ever sees a
    state that a crash could take back.
    """

    def __init__(self, core: Scheduler, journal: Journal, host: Host) -> None:
        self._core, self._journal, self._host = core, journal, host
        self.clock = Clock(journal, host)
        # The unfinished jobs, by id.
        self.jobs: Mapping[str, Job] = core.jobs
        # These queries go to the core as they are. None of them changes anything.
        self.live = core.live
        self.placed = core.placed
        self.queued = core.queued
        self.waiting_reason = core.waiting_reason
        self.explain = core.explain
        self.size = core.size
        self.upcoming = core.upcoming
        self.likely_nodes = core.likely_nodes
        self.may_stay = core.may_stay
        self.is_awaited = core.is_awaited
        self.delayed_job = core.delayed_job
        # These go to the journal, which has the finished jobs too.
        self.task = journal.task
        self.unfinished_tasks = journal.unfinished_tasks
        self.newest = journal.newest
        self.named = journal.named
        self.requested = journal.requested
        self.sweep_jobs = journal.sweep_jobs
        self.sweep_states = journal.sweep_states
        self.notices = journal.notices
        self.last_number = journal.last_number
        # Each listener is called with every instruction, once that is durable.
        self.listeners: list[Callable[[ev.Instruction], None]] = []
        # Each indexer is called with a changed job before the commit, so it may only change memory.
        self.indexers: list[Callable[[Job], None]] = []
        # Each recorder is called with an event's halts, and what it writes shares their commit.
        self.recorders: list[Callable[[Sequence[Halt]], None]] = []
        # The latest GPU readings of each running job. They are not worth a journal entry.
        self.gpu_use: dict[str, Sequence[GpuUse]] = {}
        # For each copy of a checkpoint that is under way, a text with the ids of its jobs.
        self.copies: list[str] = []
        # How often the queues have been reloaded.
        self.queue_changes = 0
        self._logged: dict[str, dict[str, str]] = {}
        self._watchers: dict[str, list[tuple[Callable[[], None], bool]]] = defaultdict(list)
        self._in_batch = False
        self._transaction: contextlib.ExitStack | None = None
        self._uncommitted: list[ev.Instruction] = []
        if self.clock.unproven_s:
            self.handle(ev.DowntimeEstimated(self.clock.unproven_s))
        self.follow_wall_clock()

    def follow_wall_clock(self) -> None:
        try:
            self.clock.follow_wall_clock()
        except YarnGpuError as error:
            self._stop(error)

    def handle(self, event: ev.Event, *tasks: Task, request_id: str = "") -> None:
        """Apply an event. `tasks` are those of the jobs that it submits or changes.

        They share the event's transaction, as does the `request_id` of a submit.
        """
        now_s = self.clock.now_s()
        try:
            instructions = self._core.handle(event, now_s)
            saved = [each.job for each in instructions if isinstance(each, ev.SaveJob)]
            nodes = [i for i in instructions if isinstance(i, ev.SaveDrain | ev.SaveHealth)]
            if saved or nodes:
                if not self._transaction:
                    self._transaction = contextlib.ExitStack()
                    self._transaction.enter_context(self._journal.transaction())
                self._write_tasks(event, tasks, request_id)
                halts = self._halts(saved)
                for job in saved:
                    self._journal.save(job, type(event).__name__, now_s)
                    for indexer in self.indexers:
                        indexer(job)
                for recorder in self.recorders if halts else ():
                    recorder(halts)
                for instruction in nodes:
                    if isinstance(instruction, ev.SaveDrain):
                        self._journal.save_drain(instruction.node, instruction.reason)
                    else:
                        self._journal.save_health(instruction.node, instruction.health)
        except Exception as error:
            self._stop(error)
        self._uncommitted += instructions
        if not self._in_batch:
            self._commit()

    def save_task(self, task: Task) -> None:
        """Commit a change to a task that the core need not know of. Do not call it in a batch."""
        try:
            with self._journal.transaction():
                self._journal.replace_task(task)
        except YarnGpuError as error:
            self._stop(error)

    def confirm_active(self) -> None:
        """Raise a StoreLostError unless the database still has our epoch.

        Call it before a harmful act, such as a kill, that follows no commit. The lease alone would
        not do, because a clock can stand still while its machine is frozen.
        """
        with self._journal.transaction():
            pass

    def _halts(self, unsaved: Sequence[Job]) -> list[Halt]:
        halted = {job.id: job for job in unsaved if job.state.halted}
        changes = ((job, self._journal.last_state(job) or State.PENDING) for job in halted.values())
        return [Halt(job, before.halted) for job, before in changes if before != job.state]

    def _write_tasks(self, event: ev.Event, tasks: Sequence[Task], request_id: str) -> None:
        if isinstance(event, ev.JobSubmitted | ev.SweepSubmitted):
            jobs = event.jobs if isinstance(event, ev.SweepSubmitted) else (event.job,)
            for job, task in zip(jobs, tasks, strict=True):
                self._journal.add(job, task, request_id if job is jobs[0] else "")
        else:
            for task in tasks:
                self._journal.replace_task(task)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Let the events that are handled in the block share one commit, even if it then raises.

        The block must not await, or tell anyone what it sees, since nothing is durable until it
        ends.
        """
        nested, self._in_batch = self._in_batch, True
        try:
            yield
        finally:
            self._in_batch = nested
            if not nested:
                self._commit()

    def _commit(self) -> None:
        transaction, self._transaction = self._transaction, None
        instructions, self._uncommitted = self._uncommitted, []
        if transaction:
            try:
                transaction.close()
            except Exception as error:
                self._stop(error)
        for instruction in instructions:
            if isinstance(instruction, ev.SaveJob):
                self._log_change(instruction.job)
                if instruction.job.attempt is None:
                    self.gpu_use.pop(instruction.job.id, None)
        for instruction in instructions:
            for listener in self.listeners:
                listener(instruction)
            if isinstance(instruction, ev.SaveJob | ev.ShowJob):
                for watcher, progress in self._watchers.get(instruction.job.id, ()):
                    if progress or isinstance(instruction, ev.SaveJob):
                        watcher()

    def _log_change(self, job: Job) -> None:
        fields = {"job": job.id, "state": job.state.value, "reason": job.reason}
        if self._logged.pop(job.id, None) != fields:
            _log.info("Job %s: %s %s", *fields.values(), extra=fields)
        if job.allocation:
            self._logged[job.id] = fields

    def change_queues(self, queues: Mapping[str, QueueLimits]) -> None:
        self.queue_changes += 1
        self.handle(ev.QueuesChanged(queues))

    @property
    def settings(self) -> Settings:
        return self._core.settings

    @property
    def nodes(self) -> Mapping[str, Node]:
        """The nodes that planning knows, by name."""
        return self._core.cluster.nodes.facts

    @property
    def node_reports(self) -> Mapping[str, NodeReport]:
        """What the backend last reported of each node. It is empty until the first report."""
        return self._core.cluster.health.reports

    def node_names(self) -> set[str]:
        """Return the names of all nodes, including drained ones that the cluster no longer has."""
        health = self._core.cluster.health
        return {*self.nodes, *health.drains, *health.maintenance.windows}

    def planned_drain(self, name: str) -> Window | None:
        return self._core.cluster.health.maintenance.windows.get(name)

    def node_status(self, name: str) -> NodeStatus:
        cluster = self._core.cluster
        condition, holdings = cluster.health.condition(name), cluster.on_node.get(name, ())
        state = "DRAINING" if condition.state == "DRAINED" and holdings else condition.state
        jobs = (holding.job for holding in holdings if not holding.nominated)
        job_ids = [job.id for job in jobs if name in job.allocations[-1].nodes]
        if name not in self.nodes:
            return NodeStatus(state, condition.message, job_ids)
        use = cluster.allocated(name), cluster.other_use[name], cluster.free(name)
        return NodeStatus(state, condition.message, job_ids, *use)

    def holding_count(self) -> int:
        return len(self._core.cluster.holdings)

    def is_unfinished(self, job_or_sweep_id: str) -> bool:
        return self._core.gates.is_unfinished(job_or_sweep_id)

    def leads_to(self, targets: Iterable[str], job: Job) -> str | None:
        """Return the first target that would make the job wait for itself, however indirectly."""
        return self._core.gates.leads_to(targets, job)

    @property
    def is_paused(self) -> bool:
        return self._core.is_paused

    def find(self, id_or_number: str) -> Job | None:
        job = self.jobs.get(id_or_number) or self._journal.job(id_or_number)
        return job and self.current(job)

    def job(self, id_or_number: str) -> Job:
        if (job := self.find(id_or_number)) is None:
            raise YarnGpuError(
                f"There is no job {id_or_number[:100]!r}. `yarn-gpu list` shows the jobs.",
                reason="JOB_NOT_FOUND",
            )
        return job

    def knows(self, name: ev.AllocationId) -> bool:
        """Whether the journal has this allocation. A restore loses those since the backup."""
        job = self.find(name.job_id)
        return bool(job and job.allocations and name.number <= job.allocations[-1].number)

    def current(self, job: Job) -> Job:
        """Return the core's own object for a job from the journal, if there is one."""
        return self._core.jobs.get(job.id, job)

    @contextlib.contextmanager
    def watching(
        self, job_id: str, changed: Callable[[], None], *, progress: bool = True
    ) -> Iterator[None]:
        """Call `changed` after each change of the job, for as long as the block runs.

        Without `progress`, changes that are not worth a journal entry are left out.
        """
        self._watchers[job_id].append((changed, progress))
        try:
            yield
        finally:
            self._watchers[job_id].remove((changed, progress))
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    @contextlib.contextmanager
    def copying(self, text: str) -> Iterator[None]:
        """Keep the jobs and sweeps whose ids are in `text` from being removed during the block."""
        self.copies.append(text)
        try:
            yield
        finally:
            self.copies.remove(text)

    def _stop(self, error: Exception) -> NoReturn:
        """Exit at once. Memory is now ahead of the journal, so only a restart is safe."""
        expected = isinstance(error, StoreLostError) or getattr(error, "reason", "") == "STORAGE"
        _log.critical("Stopping: cannot record an event: %s", error, exc_info=not expected)
        self._host.exit_at_once()
