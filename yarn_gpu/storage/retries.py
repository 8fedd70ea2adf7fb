"""The one retry policy for all that a gang stores and fetches. Calls block.

A call that meets an outage or a full store is repeated until it works. The policy sets no time
limit of its own: the master counts how long its gang has waited, and says when to give up.
"""

import contextlib
import hashlib
import io
import itertools
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from yarn_gpu.base.system import REAL_SYSTEM, System
from yarn_gpu.storage.store import (
    PIECE_BYTES,
    Opener,
    OutageError,
    Store,
    StoreFullError,
    as_outage,
    cause_of,
    open_store,
)

Result = TypeVar("Result")

_FIRST_PAUSE_S = 0.25
_MAX_PAUSE_S = 5.0
# A store that hangs gives no error for a long time. The gang counts as waiting for it once its
# calls have made no progress for this long.
_NO_ANSWER_S = 3.0


class Retries:
    """Opens stores whose calls are retried, and knows whether any of those calls is waiting."""

    def __init__(self, opener: Opener = open_store, system: System = REAL_SYSTEM) -> None:
        # When set, each call raises its next error.
        self.gives_up = False
        self._is_closed = False
        # When this is not set, a full store's error is raised at once.
        self.waits_for_room = True
        self._opener = opener
        self._system = system
        self._numbers = itertools.count()
        # The calls in progress, each with its store's URL and its last error.
        self._calls: dict[int, tuple[str, str]] = {}
        self._progress_s = 0.0

    def open_store(self, url: str) -> Store:
        return _RetryingStore(self._opener(url), self)

    def close(self) -> None:
        """Give up for good, before the timeout. A full store then counts as an outage."""
        self._is_closed = True

    @property
    def cause(self) -> str:
        """Why a call is waiting for its store, or "" if none is."""
        calls = [] if self.gives_up or self._is_closed else list(self._calls.values())
        if error := next((error for _, error in calls if error), ""):
            return error
        if calls and self._system.monotonic_s() - self._progress_s >= _NO_ANSWER_S:
            return f"{calls[0][0]} is slow to answer"
        return ""

    def note_progress(self) -> None:
        self._progress_s = self._system.monotonic_s()

    def run(
        self, url: str, call: Callable[[], Result], again: Callable[[], Result] | None = None
    ) -> Result:
        """`again` replaces `call` after an error, since a call that failed may have had effect."""
        number, pause_s = next(self._numbers), _FIRST_PAUSE_S
        if not self._calls:
            self.note_progress()
        self._calls[number] = (url, "")
        try:
            while True:
                try:
                    return call()
                except OSError as error:
                    if not (outage := as_outage(error, url)):
                        raise
                    if self._is_closed:
                        raise OutageError(cause_of(outage)) from None
                    is_full = isinstance(outage, StoreFullError)
                    if self.gives_up or (is_full and not self.waits_for_room):
                        raise outage from None
                    self._calls[number] = (url, cause_of(outage))
                self._system.sleep(pause_s)
                call, pause_s = again or call, min(_MAX_PAUSE_S, 2 * pause_s)
        finally:
            self.note_progress()
            del self._calls[number]


class _RetryingStore(Store):
    def __init__(self, store: Store, retries: Retries) -> None:
        self.url = store.url
        self._store = store
        self._retries = retries

    def _run(self, call: Callable[[], Result], again: Callable[[], Result] | None = None) -> Result:
        return self._retries.run(self.url, call, again)

    def make_folder(self, mode: int) -> None:
        self._run(lambda: self._store.make_folder(mode))

    def create_from(self, path: str, source: IO[bytes]) -> None:
        """`source` must be seekable, and at its start."""

        def again() -> None:
            source.seek(0)
            try:
                self._store.create_from(path, source)
            except FileExistsError:
                source.seek(0)
                with self._store.open(path) as stored:
                    if _checksum(stored) != _checksum(source):
                        raise

        self._run(lambda: self._store.create_from(path, source), again)

    def upload(self, path: str, pieces: Callable[[], Iterator[bytes]]) -> None:
        def counted() -> Iterator[bytes]:
            for piece in pieces():
                self._retries.note_progress()
                yield piece

        def again() -> None:
            self._store.remove(path)
            try:
                self._store.upload(path, counted)
            except FileExistsError:
                raise OutageError(f"{self.url} finished an earlier upload late") from None

        self._run(lambda: self._store.upload(path, counted), again)

    def open(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.open_part(path, 0, None)

    @contextlib.contextmanager
    def open_part(self, path: str, start: int, end: int | None) -> Iterator[IO[bytes]]:
        with _RetryingFile(
            lambda at: self._store.open_part(path, at, end), start, self._run
        ) as raw:
            self._run(raw.reopen)
            yield io.BufferedReader(raw, PIECE_BYTES)

    def _names(self, path: str) -> list[str]:
        return self._run(lambda: self._store.names(path))

    def remove(self, path: str) -> None:
        self._run(lambda: self._store.remove(path))

    def move(self, source: str, target: str) -> None:
        def again() -> None:
            if self._has(source) or not self._has(target):
                self._store.move(source, target)

        self._run(lambda: self._store.move(source, target), again)

    def _has(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return name in self._store.names(folder)

    def check_room(self, size_bytes: int, what: str) -> None:
        self._run(lambda: self._store.check_room(size_bytes, what))


class _RetryingFile(io.RawIOBase):
    """Reads straight into its caller's buffer, and after an error goes on from the same byte."""

    def __init__(
        self,
        open_at: Callable[[int], contextlib.AbstractContextManager[IO[bytes]]],
        position: int,
        run: Callable[[Callable[[], int], Callable[[], int]], int],
    ) -> None:
        self._open_at = open_at
        self._position = position
        self._run = run
        self._opened = contextlib.ExitStack()

    def reopen(self) -> None:
        self._opened.close()
        self._source: Any = self._opened.enter_context(self._open_at(self._position))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        def read() -> int:
            return int(self._source.readinto(buffer))

        def read_again() -> int:
            self.reopen()
            return read()

        count = self._run(read, read_again)
        self._position += count
        return count

    def close(self) -> None:
        self._opened.close()
        super().close()


def _checksum(file: Any) -> bytes:
    return hashlib.file_digest(file, "sha256").digest()
