"""Measures time in a process that may be paused, on a host whose wall clock may be set."""

import asyncio
import math
import threading
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from yarn_gpu.base.system import REAL_SYSTEM, System

Result = TypeVar("Result")

# An AwakeClock must be read this often, because it takes a longer gap for a pause.
TICK_S = 0.6
# A smaller change of the wall clock is taken for an error of the reading.
MIN_STEP_S = 0.5
_READING_S = 0.01


class AwakeClock:
    """A thread-safe monotonic clock that stops while the process is paused, as by SIGSTOP."""

    def __init__(self, system: System) -> None:
        self._monotonic_s = system.monotonic_s
        self._read_s = self._monotonic_s()
        self._away_s = 0.0
        self._lock = threading.RLock()

    def now_s(self) -> float:
        with self._lock:
            before_s, self._read_s = self._read_s, self._monotonic_s()
            if self._read_s - before_s > 2 * TICK_S:
                self._away_s += self._read_s - before_s - TICK_S
            return self._read_s - self._away_s


class _AwakeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._awake = AwakeClock(REAL_SYSTEM)
        super().__init__()
        self._tick()

    def time(self) -> float:
        return self._awake.now_s()

    def _tick(self) -> None:
        self.call_later(TICK_S, self._tick)


def run_awake(main: Coroutine[Any, Any, Result]) -> Result:
    """Work like `asyncio.run`, except that a pause of the process uses up no timeout or sleep.

    A lease also expires during a pause, so it must be timed with the monotonic clock.
    """
    with asyncio.Runner(loop_factory=_AwakeLoop) as runner:
        return runner.run(main)


def wall_clock_lead_s() -> float:
    """Return the wall clock minus the monotonic clock. Only setting the wall clock changes it."""
    before_s, after_s, wall_s = 0.0, math.inf, 0.0
    # The clocks are read again after a pause between the readings, which would look like a step.
    while after_s - before_s > _READING_S:
        before_s, wall_s, after_s = time.monotonic(), time.time(), time.monotonic()
    return wall_s - after_s
