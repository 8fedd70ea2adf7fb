"""Finds where a log's last lines begin, reading only the chunks that hold them."""

import asyncio
import contextlib
import heapq
from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec

from yarn_gpu.base.threads import in_thread
from yarn_gpu.storage.log_files import LogFiles
from yarn_gpu.v1.gang_pb2 import Output

# Asks a worker for the log that it holds in memory, from an offset on.
Ask = Callable[[int, int], Awaitable[Output | None]]

# A worker that answers with this much may have more.
PIECE_BYTES = 1 << 20
# A worker never holds more pieces than this, but its answers are not trusted.
_MAX_LIVE_PIECES = 33
_LINES_AT_A_TIME = 1000


class StoredLine(msgspec.Struct):
    """One line of a log. Its fields are checked, because the job's owner can edit the file."""

    time: Annotated[float, msgspec.Meta(ge=0, lt=1e11)]
    rank: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)] | None
    stream: str
    text: str


_DECODER = msgspec.json.Decoder(StoredLine)


def decode_line(text: bytes) -> StoredLine | None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return _DECODER.decode(text)
    return None


class BackwardReader:
    """Reads one worker's log line by line towards its start, from an offset or from its end."""

    def __init__(self, worker: int, files: LogFiles, before: int | None) -> None:
        self.worker = worker
        # Where reading began, and where the last line that was taken starts.
        self.end = self.taken = 0
        # The next line to take.
        self.line: StoredLine | None = None
        self._files = files
        self._before = before
        self._live: list[tuple[int, bytes]] = []
        # These are the current piece's offset and bytes, and how much of it is still unread.
        self._start, self._data, self._left = 0, b"", 0

    async def open(self, ask: Ask | None) -> None:
        offset = 0
        for _ in range(_MAX_LIVE_PIECES):
            live = await ask(self.worker, offset) if ask else None
            if live is None or live.offset < offset or live.offset >= 1 << 61:
                break
            self._live.append((live.offset, live.data))
            offset = live.offset + len(live.data)
            if len(live.data) < PIECE_BYTES:
                break
        await self._load(self._before)
        self.end = self.taken = self._start + self._left if self._before is None else self._before
        await self._step()

    async def take(self) -> None:
        self.taken = self._start + self._left
        await self._step()

    async def _step(self) -> None:
        self.line, skipped = None, 0
        while self.line is None and (self._left or self._start):
            if not self._left:
                await self._load(self._start)
                continue
            end, self._left = self._left, self._data.rfind(b"\n", 0, self._left - 1) + 1
            self.line, skipped = decode_line(self._data[self._left : end]), skipped + 1
            if skipped % _LINES_AT_A_TIME == 0:
                await asyncio.sleep(0)

    async def _load(self, before: int | None) -> None:
        while self._live and before is not None and self._live[-1][0] >= before:
            self._live.pop()
        if self._live and (before is None or before <= self._live[-1][0] + len(self._live[-1][1])):
            self._start, self._data = self._live.pop()
        else:
            self._start, self._data = await in_thread(self._files.read_before, before)
        self._left = len(self._data)
        if before is not None:
            self._left = min(self._left, before - self._start)


async def take_last(logs: list[BackwardReader], count: int, rank: int | None) -> int:
    """Take the latest lines until `count` were of `rank`, and return how many are still missing."""
    heads = [(-log.line.time, -index) for index, log in enumerate(logs) if log.line]
    heapq.heapify(heads)
    taken = 0
    while heads and count:
        index = -heapq.heappop(heads)[1]
        log = logs[index]
        count -= rank is None or (log.line is not None and log.line.rank == rank)
        await log.take()
        if log.line:
            heapq.heappush(heads, (-log.line.time, -index))
        if (taken := taken + 1) % _LINES_AT_A_TIME == 0:
            await asyncio.sleep(0)
    return count
