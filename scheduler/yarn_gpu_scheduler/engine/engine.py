"""Gives the core a clock and a journal, and tells the rest of the process what it decided."""

import contextlib
import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.job_pb2 import GpuUse
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.journal import Journal

_log = logging.getLogger(__name__)


class Service:
    """Used from the event loop alone. Nothing awaits between a decision and its commit, so no
    caller ever sees a state that a crash could take back."""

    def __init__(self, core: Scheduler, journal: Journal) -> None:
        self.core = core
        self.journal = journal
        self.clock = Clock(journal)
        # Each hears every instruction, once it is durable.
        self.listeners: list[Callable[[ev.Instruction], None]] = []
        # Each hears of a changed job before that. It may only keep an index in memory.
        self.indexers: list[Callable[[Job], None]] = []
        # By running job. Readings are not worth a journal entry.
        self.gpu_use: dict[str, Sequence[GpuUse]] = {}
        self._logged: dict[str, dict[str, str]] = {}
        self._watchers: dict[str, list[tuple[Callable[[], None], bool]]] = defaultdict(list)
        self._together = False
        self._transaction: contextlib.ExitStack | None = None
        self._untold: list[ev.Instruction] = []
        if self.clock.unproven_s:
            self.handle(ev.DowntimeEstimated(self.clock.unproven_s))
        self.follow_wall_clock()

    def follow_wall_clock(self) -> None:
        try:
            self.clock.follow_wall_clock()
        except sqlite3.Error as error:
            _stop(error)

    def handle(self, event: ev.Event, also_write: Callable[[], None] | None = None) -> None:
        """`also_write` shares the transaction that records the event's results."""
        now_s = self.clock.now_s()
        try:
            instructions = self.core.handle(event, now_s)
            saved = [order.job for order in instructions if isinstance(order, ev.SaveJob)]
            drains = [order for order in instructions if isinstance(order, ev.SaveDrain)]
            if saved or drains:
                if not self._transaction:
                    self._transaction = contextlib.ExitStack()
                    self._transaction.enter_context(self.journal.transaction())
                if also_write:
                    also_write()
                for job in saved:
                    self.journal.save(job, type(event).__name__, now_s)
                    for indexer in self.indexers:
                        indexer(job)
                for drain in drains:
                    self.journal.save_drain(drain.node, drain.reason)
        except Exception as error:
            _stop(error)
        self._untold += instructions
        if not self._together:
            self._commit()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The events that are handled inside share one commit, even if the block then raises.

        Nothing inside may await, or tell anyone what it sees.
        """
        nested, self._together = self._together, True
        try:
            yield
        finally:
            self._together = nested
            if not nested:
                self._commit()

    def _commit(self) -> None:
        transaction, self._transaction = self._transaction, None
        instructions, self._untold = self._untold, []
        if transaction:
            try:
                transaction.close()
            except Exception as error:
                _stop(error)
        for order in instructions:
            if isinstance(order, ev.SaveJob):
                self._log_change(order.job)
                if order.job.attempt is None:
                    self.gpu_use.pop(order.job.id, None)
        for order in instructions:
            for listener in self.listeners:
                listener(order)
            if isinstance(order, ev.SaveJob | ev.ShowJob):
                for watcher, progress in self._watchers.get(order.job.id, ()):
                    if progress or isinstance(order, ev.SaveJob):
                        watcher()

    def _log_change(self, job: Job) -> None:
        fields = {"job": job.id, "state": job.state.value, "reason": job.reason}
        if self._logged.pop(job.id, None) != fields:
            _log.info("Job %s: %s %s", *fields.values(), extra=fields)
        if job.allocation:
            self._logged[job.id] = fields

    def change_queues(self, queues: Mapping[str, QueueLimits]) -> None:
        self.handle(ev.QueuesChanged(queues))

    def job(self, id_or_number: str) -> Job:
        job = self.core.jobs.get(id_or_number) or self.journal.job(id_or_number)
        if job is None:
            raise YarnGpuError(
                f"There is no job {id_or_number[:100]!r}. `yarn-gpu list` shows the jobs.",
                reason="JOB_NOT_FOUND",
            )
        return self.current(job)

    def knows(self, name: ev.AllocationId) -> bool:
        """False for an allocation that was made after the backup that has been restored."""
        job = self.core.jobs.get(name.job_id) or self.journal.job(name.job_id)
        return bool(job and job.allocations and name.number <= job.allocations[-1].number)

    def current(self, job: Job) -> Job:
        """The journal lacks why a job waits now, so an unfinished one comes from the core."""
        return self.core.jobs.get(job.id, job)

    @contextlib.contextmanager
    def watching(
        self, job_id: str, changed: Callable[[], None], *, progress: bool = True
    ) -> Iterator[None]:
        self._watchers[job_id].append((changed, progress))
        try:
            yield
        finally:
            self._watchers[job_id].remove((changed, progress))
            if not self._watchers[job_id]:
                del self._watchers[job_id]


def _stop(error: Exception) -> NoReturn:
    """Memory is now ahead of the journal. A restart is safe; going on is not."""
    expected = isinstance(error, sqlite3.OperationalError)
    _log.critical("Stopping: cannot record an event: %s", error, exc_info=not expected)
    os._exit(1)
