"""Maintenance windows: the nodes that will be drained, and the jobs that may still use them."""

import math
from bisect import bisect_right
from collections.abc import Iterable

from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job
from yarn_gpu_scheduler.core.model.node_health import Window
from yarn_gpu_scheduler.core.model.stops import outweighs


class Maintenance:
    """Knows when each node will be drained, so that the node can be empty by then."""

    def __init__(self) -> None:
        self.windows: dict[str, Window] = {}
        # The nodes and their times, earliest first.
        self._names: tuple[str, ...] = ()
        self._times_s: list[float] = []

    def set(self, name: str, window: Window | None) -> None:
        self.windows.pop(name, None)
        if window:
            self.windows[name] = window
        self._names = tuple(sorted(self.windows, key=lambda name: self.windows[name].at_s))
        self._times_s = [self.windows[name].at_s for name in self._names]

    @property
    def next_s(self) -> float:
        return self._times_s[0] if self._times_s else math.inf

    def due(self, now_s: float) -> tuple[str, ...]:
        return self._names[: bisect_right(self._times_s, now_s)]

    def closed_to(self, job: Job, now_s: float) -> tuple[str, ...]:
        """Returns the nodes that the job could not leave in time, if its ranks started now."""
        return self._names[: self._count_closed(job, now_s)] if self._names else ()

    def next_closing_s(self, job: Job, now_s: float) -> float:
        """Returns when `closed_to` next changes for a waiting job."""
        if not self._names or (count := self._count_closed(job, now_s)) == len(self._names):
            return math.inf
        return self._times_s[count] - timing.leaves_within_s(job)

    def first_among(self, names: Iterable[str]) -> str:
        """Returns the node that is drained first, or "" if none of them has a window."""
        planned = self.windows.keys() & names
        return min(planned, key=lambda name: (self.windows[name].at_s, name), default="")

    def move_s(self, job: Job) -> float:
        """Returns when a running job has to begin saving, so that it has left a node in time."""
        if not (self.windows and job.attempt and job.request.can_save):
            return math.inf
        if job.allocations[-1].outcome or not outweighs(EndReason.DRAINED, job.status.stop):
            return math.inf
        name = self.first_among(job.attempt.nodes)
        return self.windows[name].at_s - timing.leaves_within_s(job) if name else math.inf

    def _count_closed(self, job: Job, now_s: float) -> int:
        # This subtracts as `next_closing_s` does, so that rounding cannot make the two disagree.
        needed_s = timing.leaves_within_s(job)
        return bisect_right(self._times_s, now_s, key=lambda at_s: at_s - needed_s)
