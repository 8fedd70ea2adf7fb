"""Measuring time in a process that may be paused, on a host whose wall clock may be set."""

import math
import time
from collections.abc import Iterator

_SLICES = 10
_READING_S = 0.01


def slices(timeout_s: float) -> Iterator[float]:
    """A timeout as several waits in a row, so that a pause of this process uses up only one."""
    for _ in range(_SLICES):
        yield timeout_s / _SLICES


def wall_clock_lead_s() -> float:
    """The wall clock less the monotonic clock. It changes only when the wall clock is set."""
    before_s, after_s, wall_s = 0.0, math.inf, 0.0
    # A pause between the readings would look like a step.
    while after_s - before_s > _READING_S:
        before_s, wall_s, after_s = time.monotonic(), time.time(), time.monotonic()
    return wall_s - after_s
