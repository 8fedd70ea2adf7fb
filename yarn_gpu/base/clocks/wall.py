"""Noticing that the wall clock has been set."""

import math
import time

# A smaller change is taken for an error of the reading.
MIN_STEP_S = 0.5
_READING_S = 0.01


def wall_clock_lead_s() -> float:
    """The wall clock less the monotonic clock. It changes only when the wall clock is set."""
    before_s, after_s, wall_s = 0.0, math.inf, 0.0
    # A pause between the readings would look like a step.
    while after_s - before_s > _READING_S:
        before_s, wall_s, after_s = time.monotonic(), time.time(), time.monotonic()
    return wall_s - after_s
