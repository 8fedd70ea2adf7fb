"""Keeps a pause of the master or of a worker from using up the gang's time. Pure."""

from collections.abc import Iterable

from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.protocol import leases

# The master ticks, and each worker reports, several times within this. A longer gap is a pause.
_PAUSE_S = 3 * leases.HEARTBEAT_S


class GangClock:
    """Keeps three clocks, since a pause must count toward some timeouts and not toward others."""

    def __init__(self, now_s: float) -> None:
        # This clock never stops. Leases and time limits run by it.
        self.real_s = now_s
        # This clock stops while the master is paused. It measures a worker's silence.
        self.listening_s = now_s
        # This clock also stops while any worker seems paused. All other timeouts run by it.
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
        """Note whether a worker seems paused.

        A silent one is soon given up, which ends the pause.
        """
        self._is_worker_paused = any(
            worker.heard_s is not None and self.listening_s - worker.heard_s > _PAUSE_S
            for worker in workers
            if not worker.lost
        )
