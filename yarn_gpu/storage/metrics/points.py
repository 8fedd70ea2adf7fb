"""One metric's points as columns, and the choice of the few that stand for many."""

import bisect
import math
import operator
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

MAX_STEP = 2**64 - 1
POINT_BYTES = 24
# The first and the last point, and the lowest, highest and a non-finite one between them.
MIN_POINTS = 5


@dataclass(slots=True)
class Points:
    """One metric's points as three columns, in order of step and with no step twice."""

    steps: "array[int]" = field(default_factory=lambda: array("Q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    times: "array[float]" = field(default_factory=lambda: array("d"))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError unless they are three columns of one length."""
        size, rest = divmod(len(data), 3)
        if rest:
            raise ValueError("its columns are cut short")
        steps, values, times = data[:size], data[size : 2 * size], data[2 * size :]
        return cls(array("Q", steps), array("d", values), array("d", times))

    def to_bytes(self) -> bytes:
        return self.steps.tobytes() + self.values.tobytes() + self.times.tobytes()

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice) -> "Points":
        return Points(self.steps[part], self.values[part], self.times[part])

    def between(self, low: int, high: int) -> "Points":
        return self[bisect.bisect_left(self.steps, low) : bisect.bisect_right(self.steps, high)]

    def pick(self, indexes: Sequence[int]) -> "Points":
        return Points(
            array("Q", map(self.steps.__getitem__, indexes)),
            array("d", map(self.values.__getitem__, indexes)),
            array("d", map(self.times.__getitem__, indexes)),
        )

    def extend(self, later: "Points") -> None:
        """Append `later`, which replaces the points from its first step on."""
        if not later:
            return
        start = bisect.bisect_left(self.steps, later.steps[0])
        self.steps[start:] = later.steps
        self.values[start:] = later.values
        self.times[start:] = later.times


def without_replaced(logged: Points) -> Points:
    """Of points in the order that they were logged, those that no later one replaces."""
    steps = logged.steps
    if all(map(operator.lt, steps, steps[1:])):
        return logged
    kept, lowest = [], math.inf
    for index in reversed(range(len(steps))):
        if steps[index] < lowest:
            kept.append(index)
            lowest = steps[index]
    return logged.pick(kept[::-1])


def thinned(points: Points, max_points: int) -> Points:
    """Choose at most `max_points`, from stretches of equally many steps."""
    if len(points) <= max_points:
        return points
    first, span = points.steps[0], points.steps[-1] - points.steps[0] + 1
    # A stretch gives a third point only if it has one that is not finite.
    for stretches in ((max_points - 2) // 2, (max_points - 2) // 3):
        ends = (first + span * (index + 1) // stretches for index in range(stretches))
        chosen = extremes(points, (bisect.bisect_left(points.steps, end) for end in ends))
        if len(chosen) <= max_points:
            break
    return chosen


def extremes(points: Points, ends: Iterable[int]) -> Points:
    """The first and the last point, and what stands out in each stretch. `ends` are indexes."""
    chosen, start = {0, len(points) - 1}, 0
    for end in ends:
        finite = values = points.values[start:end].tolist()
        if not math.isfinite(sum(values)):
            marks = list(map(math.isfinite, values))
            if False in marks:
                chosen.add(start + marks.index(False))
                finite = list(filter(math.isfinite, values))
        if finite:
            chosen.update((start + values.index(min(finite)), start + values.index(max(finite))))
        start = max(start, end)
    return points.pick(sorted(chosen))
