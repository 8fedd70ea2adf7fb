"""Noticing that the wall clock has been set."""

import math
import time

# A smaller change is taken for an error of the reading.
MIN_STEP_S = 0.5
_READING_S = 0.01


def wall_clock_lead_s() -> float:
    """Return the wall clock minus the monotonic clock. Only setting the wall clock changes it."""
    before_s, after_s, wall_s = 0.0, math.inf, 0.0
    # The clocks are read again after a pause between the readings, which would look like a step.
    while after_s - before_s > _READING_S:
        before_s, wall_s, after_s = time.monotonic(), time.time(), time.monotonic()
    return wall_s - after_s
