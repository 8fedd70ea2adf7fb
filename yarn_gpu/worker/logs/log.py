"""A worker's log of one attempt. Its end is in memory, for live readers, until it is stored."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.storage.log_files import Line, LogFiles, encode_line
from yarn_gpu.worker.logs.backlog import Backlog
from yarn_gpu.worker.logs.masking import Secrets

_log = logging.getLogger(__name__)
_STORE_EVERY_S = 2.0
_CHUNK_BYTES = 1 << 20
# Past this, lines wait on the container's disk. A rank that prints much also waits for a store that
# works, as it would for a slow disk.
_MEMORY_BYTES = 8 << 20
_STEADY_EVERY_S = 5.0
_STEADY_AFTER_S = 20.0


class Log:
    """Collects the lines of a worker's ranks, and writes them to the job folder in chunks."""

    def __init__(self, files: LogFiles, secrets: Iterable[str]) -> None:
        # The job's patterns, if it has any. They take a rank, a text, and whether a bar drew it.
        self.on_line: Callable[[int, str, bool], None] | None = None
        self._files = files
        self.secrets = Secrets(secrets)
        self.mask = self.secrets.mask
        # The chunk being filled: where it starts, its content, and how much of that is stored.
        self._start = 0
        self._data = bytearray()
        self._stored = 0
        self._backlog = Backlog()
        self._store_works = True
        self._last_error = ""
        self._dropped = 0
        self._closing = False
        self._urgent = asyncio.Event()
        self._has_room = asyncio.Event()
        self._task = asyncio.create_task(self._keep_storing())

    @property
    def error(self) -> str:
        """Why some lines are not stored, if there are any."""
        unstored = self._stored < len(self._data) or self._dropped
        return (self._last_error or "the job folder did not answer") if unstored else ""

    def add(self, rank: int | None, stream: str, text: str) -> int:
        """Returns the line's size as it is stored."""
        line = encode_line(Line(round(time.time(), 6), rank, stream, text))
        if self._dropped:
            # A shorter line might still fit, but the gap has to end at the note that tells of it.
            self._dropped += 1
        elif self._fits_in_memory():
            self._data += line
        elif not self._backlog.put(line):
            # Training matters more than its output.
            self._dropped = 1
        if len(self._data) >= _CHUNK_BYTES:
            self._urgent.set()
        return len(line)

    def note(self, text: str) -> None:
        self.add(None, "stderr", f"yarn-gpu: {self.mask(text)}")

    async def wait_for_room(self) -> None:
        if len(self._data) >= _MEMORY_BYTES and self._store_works:
            self._has_room.clear()
            if not await wait_for_event(self._has_room, 10):
                self._store_works = False

    def read(self, offset: int) -> tuple[int, bytes]:
        """Whole lines from `offset` on, or from the first that is still in memory."""
        skip = max(0, offset - self._start)
        return self._start + skip, bytes(self._data[skip : self._line_end(skip + _CHUNK_BYTES)])

    async def close(self) -> None:
        """Returns once everything is stored."""
        self._closing = True
        self._urgent.set()
        await self._task

    def _fits_in_memory(self) -> bool:
        """Whether the next line can stay in memory, with no earlier one waiting on the disk."""
        return not self._backlog and len(self._data) < _MEMORY_BYTES

    def _line_end(self, position: int) -> int:
        return self._data.find(b"\n", position) + 1 or len(self._data)

    async def _keep_storing(self) -> None:
        began_s = time.monotonic()
        while not (self._closing and self._stored == len(self._data)):
            if not self._store_works or not (self._closing or len(self._data) >= _CHUNK_BYTES):
                self._urgent.clear()
                # A long chunk is rewritten less often, which bounds the bytes written a second.
                min_s = _STORE_EVERY_S * (1 + 4 * self._stored / _CHUNK_BYTES)
                await wait_for_event(self._urgent, store_every_s(min_s, time.monotonic() - began_s))
            if self._stored < len(self._data):
                await self._store()

    async def _store(self) -> None:
        chunk = bytes(self._data[: self._line_end(4 * _CHUNK_BYTES)])
        try:
            await in_thread(self._files.write, self._start, chunk, replaces_bytes=self._stored)
        except OSError as error:
            _log.warning("The log could not be stored: %s", error)
            self._store_works = False
            self._last_error = f"the job folder could not be written ({error.strerror or error})"
            await asyncio.sleep(_STORE_EVERY_S)
        else:
            self._store_works, self._stored, self._last_error = True, len(chunk), ""
            if len(chunk) >= _CHUNK_BYTES:
                del self._data[: len(chunk)]
                self._start, self._stored = self._start + len(chunk), 0
            while self._backlog and len(self._data) < _MEMORY_BYTES:
                self._data += self._backlog.take()
            if self._dropped and self._fits_in_memory():
                dropped, self._dropped = self._dropped, 0
                self.note(f"{dropped:,} lines were dropped while the job folder took none.")
        self._has_room.set()


def store_every_s(min_s: float, age_s: float) -> float:
    """The interval is short early in an attempt, when most failures come and someone may watch.

    Later it is longer, since on HDFS each store costs the worker and the NameNode six calls.
    """
    return max(min_s, _STEADY_EVERY_S * min(1, age_s / _STEADY_AFTER_S))
