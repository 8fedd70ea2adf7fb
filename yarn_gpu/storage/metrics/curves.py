"""Reading a job's metrics from its folder. Calls block."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

from yarn_gpu.storage.metrics import files
from yarn_gpu.storage.metrics.files import File, Summary
from yarn_gpu.storage.metrics.limits import MAX_METRICS
from yarn_gpu.storage.metrics.points import MAX_STEP, POINT_BYTES, Points, thinned
from yarn_gpu.storage.store import OutageError, Store
from yarn_gpu.v1.metric_pb2 import Series

Content = TypeVar("Content", Summary, Points)

_CACHE_BYTES = 96 << 20
# What a series costs in memory beside its points.
_SERIES_BYTES = 600
# The job's user can write to its folder, so what one call reads is bounded.
_MAX_FILES = 20_000
_MAX_SUMMARY_BYTES = 256 << 20
_THREADS = 4
# Short runs are thinned too once this many times the points to send have been gathered.
_HELD_TIMES = 10
_EXPORT_POINTS = 50_000


class ReplacedError(OSError):
    """A file went while it was being read, because its worker wrote a longer one."""


class Cache:
    """Keeps what was read from metric files, which never change. Threads may share it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def get(self, key: object, load: Callable[[], dict[str, Content]]) -> dict[str, Content]:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return dict(self._entries[key][0])
        loaded = load()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = (loaded, size_bytes := _size_bytes(loaded))
                self._size_bytes += size_bytes
            while self._size_bytes > _CACHE_BYTES:
                self._size_bytes -= self._entries.popitem(last=False)[1][1]
        return loaded


class _Run(NamedTuple):
    """The points of one series in one file that no later file replaces, from `low` to `high`."""

    file: File
    summary: Summary
    low: int
    high: int

    @property
    def is_whole(self) -> bool:
        steps = self.summary.points.steps
        return self.low <= steps[0] and steps[-1] <= self.high


class Curves:
    """A job's metrics as they were when this object was made. Call `load` before the rest."""

    def __init__(self, store: Store, cache: Cache, before_attempt: float = math.inf) -> None:
        self._store = store
        self._cache = cache
        current = files.current_files(store.names(files.FOLDER))
        self._files = _without_duplicates(
            [file for file in current if file.attempt < before_attempt]
        )
        self._runs: dict[str, list[_Run]] = {}
        self.version = hashlib.sha256(repr(self._files).encode()).hexdigest()[:16]
        self.warnings: list[str] = []

    @property
    def names(self) -> list[str]:
        return sorted(self._runs)

    def load(self) -> None:
        lowest_workers: dict[tuple[int, str], int] = {}
        for file, summaries in self._summaries():
            for name, summary in summaries.items():
                # Where several workers log one name, only the lowest worker's points count.
                if lowest_workers.setdefault((file.attempt, name), file.worker) != file.worker:
                    continue
                if name in self._runs or len(self._runs) < MAX_METRICS:
                    first, last = summary.points.steps[0], summary.points.steps[-1]
                    runs = self._runs.setdefault(name, [])
                    while runs and runs[-1].low >= first:
                        runs.pop()
                    if runs and runs[-1].high >= first:
                        runs[-1] = runs[-1]._replace(high=first - 1)
                    runs.append(_Run(file, summary, first, last))

    def last_steps(self) -> dict[str, int]:
        return {name: runs[-1].high for name, runs in self._runs.items()}

    def series(self, name: str, max_points: int, low: int = 0, high: int = MAX_STEP) -> Series:
        runs = [
            run._replace(low=max(low, run.low), high=min(high, run.high))
            for run in self._runs[name]
            if max(low, run.low) <= min(high, run.high)
        ]
        span = runs[-1].high - runs[0].low + 1 if runs else 1
        few = sum(run.summary.total for run in runs if run.is_whole) <= max_points
        points, total, attempts = Points(), 0, []
        for run in runs:
            # The run's share of the points to send, by its share of the steps.
            share = max_points * (run.high - run.low + 1) // span + 1
            part, count = run.summary
            if not run.is_whole or 2 * len(part) < share or few:
                part = self._points(run, name)
                count = len(part)
            if count > max_points or len(points) > _HELD_TIMES * max_points:
                # Thinning early bounds the memory. Spare points are kept for the second thinning.
                part = part if len(runs) == 1 else thinned(part, max(8, 4 * share))
            points.extend(part)
            total += count
            attempts.append((run.high, run.file.attempt))
        points = thinned(points, max_points)
        message = _message(name, points, total)
        for last, attempt in attempts:
            count = len(points.between(0, last)) - len(message.attempts)
            message.attempts.extend([attempt] * count)
        return message

    def export(self, name: str, low: int = 0) -> Iterator[Series]:
        for run in self._runs.get(name, ()):
            if run.high < low:
                continue
            points = self._points(run._replace(low=max(low, run.low)), name)
            for start in range(0, len(points), _EXPORT_POINTS):
                message = _message(name, points[start : start + _EXPORT_POINTS], 0)
                message.attempts.extend([run.file.attempt] * len(message.steps))
                yield message

    def _summaries(self) -> Iterator[tuple[File, dict[str, Summary]]]:
        size_bytes = 0
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(self._files), _THREADS):
                if start >= _MAX_FILES or size_bytes > _MAX_SUMMARY_BYTES:
                    self._warn("The job has too many points to read. The later ones are left out.")
                    return
                some = self._files[start : start + _THREADS]
                read = pool.map(lambda file: self._read(file, files.read_summaries), some)
                for file, summaries in zip(some, read, strict=True):
                    size_bytes += _size_bytes(summaries)
                    yield file, summaries

    def _points(self, run: _Run, name: str) -> Points:
        points, count = run.summary
        if len(points) < count:
            points = self._read(run.file, files.read_points).get(name, points)
        return points.between(run.low, run.high)

    def _read(
        self, file: File, parse: Callable[[IO[bytes]], dict[str, Content]]
    ) -> dict[str, Content]:
        def load() -> dict[str, Content]:
            with self._store.open(file.path) as source:
                return parse(source)

        try:
            return self._cache.get((self._store.url, file, parse), load)
        except OutageError:
            raise
        except (OSError, ValueError) as error:
            if file not in files.current_files(self._store.names(files.FOLDER)):
                raise ReplacedError from None
            self._warn(f"{file.path} was skipped: {getattr(error, 'strerror', None) or error}.")
            return {}

    def _warn(self, text: str) -> None:
        if len(self.warnings) < 5 and text not in self.warnings:
            self.warnings.append(text)


def _without_duplicates(current: list[File]) -> list[File]:
    """Drop the files whose names all belong to a lower worker, as most of a large gang's do."""
    lowest = {(file.attempt, file.digest): file.worker for file in reversed(current)}
    return [file for file in current if lowest[file.attempt, file.digest] == file.worker]


def _message(name: str, points: Points, total: int) -> Series:
    return Series(
        name=name, steps=points.steps, values=points.values, times=points.times, total_points=total
    )


def _size_bytes(content: Mapping[str, Summary | Points]) -> int:
    columns = (each.points if isinstance(each, Summary) else each for each in content.values())
    return _SERIES_BYTES + sum(_SERIES_BYTES + POINT_BYTES * len(points) for points in columns)
