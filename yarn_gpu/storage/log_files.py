"""One worker's log of one attempt: JSON lines, stored in write-once chunks.

A chunk is named after the byte offsets that it covers. HDFS cannot read a file whose writer died
in mid-append, and suffers from many small files, so a growing chunk is written anew under a longer
name and the shorter one is then removed.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from yarn_gpu.storage.store import OutageError, Store, TooLargeError

_NAME = re.compile(r"(\d+)-(\d+)\.jsonl")
_Span = tuple[int, int]


class Line(NamedTuple):
    time: float
    # None on lines from the launcher or the worker.
    rank: int | None
    # "stdout" or "stderr".
    stream: str
    text: str


def encode_line(line: Line) -> bytes:
    return json.dumps(line._asdict(), ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


class LogFiles:
    """Writes and reads the chunks of one worker's log."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder

    def write(self, start: int, data: bytes, *, replaces_bytes: int = 0) -> None:
        # After an error the write may have happened all the same, and it is tried again.
        with contextlib.suppress(FileExistsError):
            self._store.create(self._path(start, start + len(data)), data)
        if replaces_bytes:
            self._store.remove(self._path(start, start + replaces_bytes))

    def read(self, offset: int) -> tuple[int, bytes]:
        """The rest of the first chunk that ends after `offset`, and where that rest starts."""

        def first(spans: list[_Span]) -> _Span | None:
            later = (span for span in spans if span[1] > offset)
            return min(later, key=lambda span: (span[0], -span[1]), default=None)

        if (found := self._read(first)) is None:
            return offset, b""
        (start, end), data = found
        return (end, b"") if data is None else (max(start, offset), data[max(0, offset - start) :])

    def read_before(self, offset: int | None) -> tuple[int, bytes]:
        """The last chunk that starts before `offset`, or the last of all, and where it starts."""

        def last(spans: list[_Span]) -> _Span | None:
            return max((span for span in spans if offset is None or span[0] < offset), default=None)

        (start, _), data = self._read(last) or ((0, 0), None)
        return start, data or b""

    def _read(
        self, choose: Callable[[list[_Span]], _Span | None]
    ) -> tuple[_Span, bytes | None] | None:
        """The chosen chunk and its bytes, which are None if it is too large to be one of ours."""
        retries_left = 5
        while True:
            matches = map(_NAME.fullmatch, self._store.names(self._folder))
            if not (span := choose([(int(m[1]), int(m[2])) for m in matches if m])):
                return None
            try:
                return span, self._store.read(self._path(*span))
            except TooLargeError:
                return span, None
            except OutageError:
                raise
            except OSError:
                # A longer chunk may just have replaced it.
                if not retries_left:
                    raise
                retries_left -= 1

    def _path(self, start: int, end: int) -> str:
        return f"{self._folder}/{start:012}-{end:012}.jsonl"
