"""Limits how many job folders are parsed at once for one user."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from yarn_gpu.base.threads import in_thread

Result = TypeVar("Result")

_READS_PER_OWNER = 2


class PerUserLimiter:
    """Runs blocking reads in threads. Parsing takes CPU time that the event loop needs too."""

    def __init__(self) -> None:
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_READS_PER_OWNER)
        )

    async def read(self, owner: str, blocking: Callable[[], Result]) -> Result:
        slots = self._slots[owner]
        await slots.acquire()
        # The thread runs on if its caller hangs up, so the slot is held until the thread ends.
        reading = asyncio.ensure_future(in_thread(blocking))
        reading.add_done_callback(lambda _: slots.release())
        return await asyncio.shield(reading)
