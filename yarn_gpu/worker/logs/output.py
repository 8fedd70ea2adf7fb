"""From the bytes that a process writes to lines of the log."""

import asyncio
import codecs
import functools
import time
from collections import deque
from collections.abc import Callable

from yarn_gpu.worker.logs.bars import BarOrder
from yarn_gpu.worker.logs.log import Log
from yarn_gpu.worker.logs.masking import WrappedSecrets
from yarn_gpu.worker.logs.rate_limit import RateLimiter

# A launcher such as torchrun prints a long report after the error that matters.
_RECENT_LINES = 200
_RECENT_LINE_CHARACTERS = 500
# A longer line is logged in pieces.
MAX_LINE_CHARACTERS = 1 << 16
# A progress bar redraws its line many times a second, and may not end it for hours.
_REDRAW_EVERY_S = 1.0
# One write can hold 65,536 lines. Heartbeats and other ranks get a turn after this many.
_LINES_PER_TURN = 256
# Output that is thrown away is read slowly, so that a flood does not take a core as well.
_DROPPED_BYTES_PER_S = 16 << 20
_REST_PER_WORK = 20
# Reading is never slower than this, or tiny writes would delay the news of the rank's exit.
_SLOWEST_BYTES_PER_S = 32 << 10
_SHORTEST_REST_S = 0.004


class ProcessOutput:
    """Decodes and masks one process's output, and passes it to the log and the patterns."""

    def __init__(self, log: Log, rank: int | None) -> None:
        self._log = log
        self.rank = rank
        # It gets all the text as it comes, even what a flood keeps out of the log.
        self.on_text: Callable[[str], None] = lambda _text: None
        self._limiter = RateLimiter(log, rank)
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("backslashreplace") for stream in ("stdout", "stderr")}
        self._unfinished = {"stdout": "", "stderr": ""}
        self._wrapped = {stream: WrappedSecrets(log.secrets) for stream in self._unfinished}
        self._redrawn_s = self._rest_s = 0.0
        # The log takes a bar once a second, but patterns need every redraw.
        self._bars = None
        if log.on_line and rank is not None:
            self._bars = BarOrder(functools.partial(log.on_line, rank))

    @property
    def recent_lines(self) -> list[str]:
        return list(self._recent)

    async def write(self, stream: str, data: bytes) -> None:
        began_s = time.thread_time()
        # The text is masked before it is cut up, so that no cut falls inside a secret.
        text = self._log.mask(self._unfinished[stream] + self._decoders[stream].decode(data))
        self.on_text(text)
        self._match(stream, text)
        *lines, rest = text.split("\n")
        # A last "\r" may be half of a line end.
        if (redraw := rest.rfind("\r", 0, -1)) >= 0:
            drawn, rest = rest[:redraw], rest[redraw + 1 :]
            if drawn and time.monotonic() - self._redrawn_s >= _REDRAW_EVERY_S:
                self._redrawn_s = time.monotonic()
                lines.append(drawn)
        while len(rest) > 2 * MAX_LINE_CHARACTERS:
            lines.append(rest[:MAX_LINE_CHARACTERS])
            self._match(stream, f"{lines[-1]}\n")
            rest = rest[MAX_LINE_CHARACTERS:]
        self._unfinished[stream] = rest
        lines = self._tidy(text, self._wrapped[stream].mask(lines))
        while len(lines) > _LINES_PER_TURN and not self._limiter.is_dropping:
            self._limiter.add(stream, lines[:_LINES_PER_TURN])
            del lines[:_LINES_PER_TURN]
            await asyncio.sleep(0)
            began_s = time.thread_time()
        self._limiter.add(stream, lines)
        if self._limiter.is_dropping or (redraw >= 0 and not lines):
            earned_s = _REST_PER_WORK * (time.thread_time() - began_s)
            min_s, max_s = len(data) / _DROPPED_BYTES_PER_S, len(data) / _SLOWEST_BYTES_PER_S
            self._rest_s += min(max(min_s, earned_s), max_s)
        elif self._limiter.is_heavy:
            await self._log.wait_for_room()
        # Short rests add up until they are worth a sleep.
        rest_s = self._rest_s if self._rest_s >= _SHORTEST_REST_S else 0
        self._rest_s -= rest_s
        await asyncio.sleep(rest_s)

    def close(self) -> None:
        for stream, rest in self._unfinished.items():
            if text := rest + self._decoders[stream].decode(b"", final=True):
                self._match(stream, f"{text}\n")
                self._limiter.add(stream, self._tidy(text, self._wrapped[stream].mask([text])))
        if self._bars:
            self._bars.flush()
        self._limiter.end_pause()

    def _match(self, stream: str, text: str) -> None:
        if self._bars and not self._limiter.is_dropping:
            self._bars.write(stream, text)

    def _tidy(self, text: str, lines: list[str]) -> list[str]:
        """The lines of `text` as they are logged. Plain ones cost nothing each."""
        if "\r" in text:
            lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        self._recent.extend(line[:_RECENT_LINE_CHARACTERS] for line in lines[-_RECENT_LINES:])
        if max(map(len, lines), default=0) <= MAX_LINE_CHARACTERS:
            return lines
        return [
            line[start : start + MAX_LINE_CHARACTERS]
            for line in lines
            for start in range(0, len(line) or 1, MAX_LINE_CHARACTERS)
        ]
