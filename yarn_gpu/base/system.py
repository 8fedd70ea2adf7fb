"""The operating system's clocks, randomness and threads."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

from yarn_gpu.base.threads import start_thread

Result = TypeVar("Result")


class System:
    """Code that the seeded simulation runs is given one of these, so that it can be replayed."""

    rng: random.Random = random.SystemRandom()

    def monotonic_s(self) -> float:
        """Leases run by this clock, which unlike the event loop's goes on during a pause."""
        return time.monotonic()

    def wall_s(self) -> float:
        return time.time()

    def changed_ns(self, status: os.stat_result) -> int:
        """When a file last changed, by the wall clock."""
        return status.st_ctime_ns

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start_thread(self, function: Callable[[], Result]) -> futures.Future[Result]:
        return start_thread(function)

    def thread_pool(self, size: int) -> futures.Executor:
        return futures.ThreadPoolExecutor(size)

    def condition(self) -> threading.Condition:
        """It also serves as a reentrant lock."""
        return threading.Condition()

    def event(self) -> threading.Event:
        return threading.Event()

    def wait(
        self, calls: Iterable[futures.Future[Result]], until: str, timeout_s: float | None = None
    ) -> Iterable[futures.Future[Result]]:
        """Work like `concurrent.futures.wait`, and return the calls that are done."""
        return futures.wait(calls, timeout_s, until).done


REAL_SYSTEM = System()
