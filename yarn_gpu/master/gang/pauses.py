"""Pauses a plain command, one that does not use the library, between two of its saves. Pure."""

from collections.abc import Sequence

from yarn_gpu.v1 import worker_pb2 as wire


class PauseCoordinator:
    """Has every worker wait until its files are quiet, and then pause its ranks with the others."""

    def __init__(self, order: wire.Pause) -> None:
        """`order` is the part of the workers' order that this fills in."""
        self._order = order
        self._count = 0

    @property
    def is_wanted(self) -> bool:
        return self._order.number > 0

    def begin(self, *, stops: bool) -> None:
        self._count += 1
        self._order.CopyFrom(wire.Pause(number=self._count, stops=stops))

    def end(self) -> None:
        self._order.Clear()

    def are_all_paused(self, reports: Sequence[wire.PauseReport], *, hurry: bool) -> bool:
        """Advance the order. With `hurry`, the workers no longer wait for a save in progress."""
        order = self._order
        phases = {report.phase if report.number == order.number else 0 for report in reports}
        if wire.PAUSE_PHASE_MISSED in phases:
            self.begin(stops=order.stops)
            phases = {0}
        order.hurry = hurry
        order.hold |= hurry or phases == {wire.PAUSE_PHASE_QUIET}
        return phases == {wire.PAUSE_PHASE_PAUSED}
