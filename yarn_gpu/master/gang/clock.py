"""Keeps a pause of the master or of a worker from using up the gang's time. Pure."""

from collections.abc import Iterable

from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.protocol import leases

# The master ticks, and each worker reports, several times within this. A longer gap is a pause.
_PAUSE_S = 3 * leases.HEARTBEAT_S


class GangClock:
    """Three readings of the same moment, for three kinds of timeout."""

    def __init__(self, now_s: float) -> None:
        # Never stops. Leases and time limits run by it.
        self.real_s = now_s
        # Stops while the master is paused. A worker's silence is measured by it.
        self.listening_s = now_s
        # Also stops while any worker seems paused. Graces and all other timeouts run by it.
        self.working_s = now_s
        self._is_worker_paused = False

    def advance(self, now_s: float) -> None:
        passed_s, self.real_s = now_s - self.real_s, now_s
        if passed_s > _PAUSE_S:
            passed_s = leases.HEARTBEAT_S
        self.listening_s += passed_s
        if not self._is_worker_paused:
            self.working_s += passed_s

    def look_at(self, workers: Iterable[WorkerState]) -> None:
        """A worker that stays silent is given up, so it cannot stop the clock for long."""
        self._is_worker_paused = any(
            worker.heard_s is not None and self.listening_s - worker.heard_s > _PAUSE_S
            for worker in workers
            if not worker.lost
        )
