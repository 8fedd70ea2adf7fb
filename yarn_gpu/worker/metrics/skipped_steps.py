"""Places the values that a rank prints faster than its progress bar is redrawn."""

from collections import deque
from typing import NamedTuple

_MAX_WAITING = 10_000


class Point(NamedTuple):
    name: str
    step: int
    value: float
    time_s: float


class SkippedSteps:
    """Holds a metric's values until the next redraw, and spreads them over the skipped steps.

    A bar skips steps, and values that all got the step that it shows would replace each other.
    """

    def __init__(self) -> None:
        # By the name of each metric that has a point at the bar's step.
        self._waiting: dict[str, deque[Point]] = {}

    def add(self, point: Point) -> list[Point]:
        if point.name in self._waiting:
            self._waiting[point.name].append(point)
            return []
        self._waiting[point.name] = deque(maxlen=_MAX_WAITING)
        return [point]

    def move_to(self, step: int) -> list[Point]:
        """The bar now shows another step. Returns the points that waited."""
        placed = []
        waiting, self._waiting = self._waiting, {}
        for points in filter(None, waiting.values()):
            shown = points[0].step
            distance = max(1, step - shown)
            # With more values than steps, a later value replaces an earlier one as usual.
            for index, point in enumerate(points, 1):
                placed.append(point._replace(step=shown + index * distance // (len(points) + 1)))
        return placed
