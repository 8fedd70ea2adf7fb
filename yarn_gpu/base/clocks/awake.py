"""Time that stands still while this process is paused, as by SIGSTOP or swapping."""

import asyncio
import threading
import time
from collections.abc import Coroutine
from typing import Any

# The clock must be read this often, because it takes a longer gap between readings for a pause.
TICK_S = 0.6


class AwakeClock:
    """A monotonic clock that does not count this process's pauses. Any thread may read it."""

    def __init__(self) -> None:
        self._read_s = time.monotonic()
        self._away_s = 0.0
        self._lock = threading.RLock()

    def now_s(self) -> float:
        with self._lock:
            before_s, self._read_s = self._read_s, time.monotonic()
            if self._read_s - before_s > 2 * TICK_S:
                self._away_s += self._read_s - before_s - TICK_S
            return self._read_s - self._away_s


class _AwakeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._awake = AwakeClock()
        super().__init__()
        self._tick()

    def time(self) -> float:
        return self._awake.now_s()

    def _tick(self) -> None:
        self.call_later(TICK_S, self._tick)


def run_awake(main: Coroutine[Any, Any, None]) -> None:
    """Work like `asyncio.run`, except that a pause of the process uses up no timeout or sleep.

    A lease also expires during a pause, so it must be timed with `time.monotonic`.
    """
    with asyncio.Runner(loop_factory=_AwakeLoop) as runner:
        runner.run(main)
