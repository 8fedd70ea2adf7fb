"""Limits one process's share of the log, so that a flood fills no disk and delays no other rank."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from yarn_gpu.worker.logs.log import Log

# These limits count bytes as they are stored, so that empty lines and binary data are not free.
BURST_BYTES = 32 << 20
BYTES_PER_S = 256 << 10
# The rate drops after this quota, or it would fill a disk in the days that a job runs.
QUOTA_BYTES = 1 << 30
BYTES_PER_S_OVER_QUOTA = 2 << 10
MIN_PAUSE_S = 5.0
# Each stream's last lines are kept, since the end of a flood often says what went wrong.
_TAIL_LINES = 100
_TAIL_CHARACTERS = 1000
_HEAVY_BYTES = 1 << 20


class RateLimiter:
    """A token bucket. Once it is empty, lines are only counted until it has filled a little."""

    def __init__(self, log: Log, rank: int | None) -> None:
        self._log = log
        self._rank = rank
        self._name = "MPI's launcher" if rank is None else f"Rank {rank}"
        self._left_bytes = float(BURST_BYTES)
        self._filled_s = time.monotonic()
        self._spent_bytes = 0
        self._pause: asyncio.TimerHandle | None = None
        self._warned_at_rate = 0
        self._lines = self._characters = 0
        self._tails: dict[str, deque[str]] = {}

    @property
    def is_dropping(self) -> bool:
        return self._pause is not None

    @property
    def is_heavy(self) -> bool:
        """Whether the process has lately printed much more than its rate."""
        return self._left_bytes < BURST_BYTES - _HEAVY_BYTES

    def add(self, stream: str, lines: Sequence[str]) -> None:
        self._fill()
        for index, line in enumerate(lines):
            if self._left_bytes <= 0 or self._pause:
                self._drop(stream, lines[index:])
                return
            self._write(stream, line)

    def end_pause(self) -> None:
        if self._pause is None:
            return
        self._pause.cancel()
        self._pause = None
        self._fill()
        tails, self._tails = self._tails, {}
        kept = [(name, line) for name, tail in tails.items() for line in tail]
        lines = self._lines - len(kept)
        characters = self._characters - sum(len(line) for _, line in kept)
        self._lines = self._characters = 0
        if lines or characters:
            amount = f"{lines:,} lines and {characters:,} characters"
            self._note(f"{amount} were dropped here. The last lines follow, cut short if long.")
        for stream, line in kept:
            self._write(stream, line)
            # The patterns have heard nothing during the pause.
            if self._log.on_line and self._rank is not None:
                self._log.on_line(self._rank, line, False)

    @property
    def _rate(self) -> int:
        return BYTES_PER_S if self._spent_bytes < QUOTA_BYTES else BYTES_PER_S_OVER_QUOTA

    def _fill(self) -> None:
        before_s, self._filled_s = self._filled_s, time.monotonic()
        earned = (self._filled_s - before_s) * self._rate
        self._left_bytes = min(BURST_BYTES, self._left_bytes + earned)

    def _drop(self, stream: str, lines: Sequence[str]) -> None:
        if self._pause is None:
            if self._warned_at_rate != self._rate:
                self._warned_at_rate = self._rate
                self._note(
                    f"{self._name} prints more than the log takes, {self._rate >> 10}KiB a second. "
                    "The excess is dropped. Print less, or write it to a file."
                )
            pause_s = MIN_PAUSE_S + max(0, -self._left_bytes) / self._rate
            self._pause = asyncio.get_running_loop().call_later(pause_s, self.end_pause)
        self._lines += len(lines)
        self._characters += sum(map(len, lines))
        tail = self._tails.setdefault(stream, deque(maxlen=_TAIL_LINES))
        tail.extend(line[:_TAIL_CHARACTERS] for line in lines[-_TAIL_LINES:])

    def _note(self, text: str) -> None:
        self._write("stderr", f"yarn-gpu: {text}")

    def _write(self, stream: str, line: str) -> None:
        size = self._log.add(self._rank, stream, line)
        self._left_bytes -= size
        self._spent_bytes += size
