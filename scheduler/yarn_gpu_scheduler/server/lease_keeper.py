"""Keeps a scheduler known to the others, and keeps the lease of the active one."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec

from yarn_gpu.base.threads import start_thread
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu_scheduler.config import agreement
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.server.stepping_down import SteppingDownHost
from yarn_gpu_scheduler.state.database.errors import (
    DatabaseAwayError,
    NotActiveError,
    StoreLostError,
)
from yarn_gpu_scheduler.state.failover_status import ANNOUNCE_EVERY_S, FailoverStatus
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import StateStore

_log = logging.getLogger(__name__)
_WATCH_EVERY_S = 0.1
# An event loop that is stuck for this long, as on a dead disk, must not keep the lease.
_STUCK_S = 30.0


class LeaseKeeper:
    """Runs the threads that announce this scheduler, renew its lease and notice the lease's end.

    They are threads so that a long load or a busy event loop does not cost the lease.
    """

    def __init__(
        self, config: Config, store: StateStore, host: SteppingDownHost, me: SchedulerInfo
    ) -> None:
        self.me = me
        self._config, self._store, self._host = config, store, host
        self._status = FailoverStatus()
        self._is_ready = self._is_active = False
        self._loop_ran_s = math.inf
        self._closed, self._refreshing = threading.Event(), threading.Lock()

    def status(self) -> FailoverStatus:
        if self._is_active:
            return replace(self._status, is_active=True, active=self.me)
        if self._is_ready:
            return self._status
        # The database may still have what an earlier run of this scheduler announced.
        others = (each for each in self._status.seen if each.scheduler.name != self.me.name)
        return replace(self._status, seen=tuple(others))

    def endpoint(self) -> Endpoint:
        return self._status.endpoint(self.me)

    def start(self) -> None:
        """Read the other schedulers' announcements, and keep doing so. This blocks."""
        self._refresh()
        self._repeat(self._refresh, ANNOUNCE_EVERY_S)

    def join(self) -> None:
        """Begin to announce this scheduler as ready to take over. This blocks."""
        self._is_ready = True
        # Renewals begin now, because `acquire` may go on to upgrade the tables, which takes time.
        self._repeat(self._renew, self._config.state_lease_s / 6)
        self._refresh()

    def try_to_lead(self) -> bool:
        """Take the lease if it is free, and then keep it. This blocks."""
        try:
            # This raises once a newer release has upgraded the tables. We could not take over then.
            self._store.database.format()
            epoch = self._store.acquire(self.me)
        except StoreLostError:
            return False
        if epoch is not None:
            self._is_active = True
            # A renewal can hang for as long as the lease lasts, so another thread watches the time.
            self._repeat(self._check, _WATCH_EVERY_S)
            _log.info("Taking over as the active scheduler, in epoch %d", epoch)
        elif self._status.active is None:
            # Another has only just taken over, and callers should hear of that.
            self._refresh()
        return self._is_active

    def note_loop_runs(self) -> None:
        self._loop_ran_s = time.monotonic()

    def _check(self) -> None:
        """Step down unless this scheduler surely still has the lease."""
        try:
            self._store.lease.check()
        except StoreLostError as error:
            if not self._closed.is_set():
                self._host.step_down(str(error))

    def prepare_to_stop(self) -> None:
        self._host.is_stopping = True

    def close(self) -> None:
        """Hand the lease over, if this scheduler has it, and announce that it has stopped."""
        self._closed.set()
        with contextlib.suppress(StoreLostError):
            self._store.lease.release()
            if self._is_active:
                _log.info("Gave up the lease, so that a standby can take over")
            with self._refreshing:
                self._is_ready = self._is_active = False
                self._store.lease.announce(msgspec.structs.replace(self.me, has_stopped=True))

    def _renew(self) -> None:
        if time.monotonic() - self._loop_ran_s > _STUCK_S:
            stuck = f"It has answered no call for {_STUCK_S:g} s, so it gives up the lease."
            self._store.lease.end(NotActiveError(stuck))
        # A standby has nothing to renew. One failure is harmless, and `_check` sees the end.
        with contextlib.suppress(StoreLostError):
            self._store.lease.renew()

    def _refresh(self) -> None:
        with self._refreshing:
            before = self._status
            self.me = msgspec.structs.replace(self.me, settings=agreement.digests(self._config))
            try:
                if self._is_ready:
                    self._store.lease.announce(self.me)
                self._status = FailoverStatus.read(self._store.lease)
            except DatabaseAwayError as error:
                self._status = replace(before, active=None, database_problem=str(error))
            _log_changes(before, self._status)

    def _repeat(self, step: Callable[[], None], every_s: float) -> None:
        def keep_going() -> None:
            while not self._closed.wait(every_s):
                try:
                    step()
                except Exception as error:  # The lease must not be left without its watcher.
                    if not self._closed.is_set():
                        _log.warning("Cannot use the lease in the database: %s", error)

        start_thread(keep_going)


def _log_changes(before: FailoverStatus, now: FailoverStatus) -> None:
    if now.database_problem and not before.database_problem:
        _log.warning("%s", now.database_problem)
    elif before.database_problem and not now.database_problem:
        _log.info("The database answers again")
    if now.differing_keys and now.differing_keys != before.differing_keys:
        _log.warning(
            "The schedulers' configurations differ in %s. Those of the active one apply",
            ", ".join(now.differing_keys),
        )
