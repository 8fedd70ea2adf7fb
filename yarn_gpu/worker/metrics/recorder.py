"""Records a worker's metrics of one attempt."""

import asyncio
import contextlib
import logging
import os
import pickle
import time
from collections import defaultdict

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.storage.metrics import files
from yarn_gpu.storage.metrics.limits import MAX_METRICS, MAX_NAME_CHARACTERS
from yarn_gpu.storage.metrics.points import MAX_STEP, Points, without_replaced
from yarn_gpu.storage.store import Store
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import Progress
from yarn_gpu.worker.logs.backlog import Backlog
from yarn_gpu.worker.logs.log import store_every_s

# A rank, and whether a pattern found the value. Only a metric's lowest source is recorded.
Source = tuple[int, bool]

_log = logging.getLogger(__name__)
STORE_EVERY_S = 2.0
# Workers other than the first store less often, since their metrics are seldom read.
_OTHERS_EVERY_S = 10.0
# Files cannot grow, so the newest is written anew until it is a piece. Pieces are later merged
# into a segment, which leaves a reader few files.
PIECE_POINTS = 1 << 13
SEGMENT_POINTS = 1 << 17
# Past the first limit a rank waits for the store. Past the second, which is reached only if the
# store hangs, points wait on the container's disk.
_BACKLOG_POINTS = 1 << 16
_MAX_POINTS = 1 << 18
_TIMEOUT_S = 10


class LoggedSteps:
    """Follows the steps of the lowest rank that gives any, since ranks' counts may differ."""

    def __init__(self) -> None:
        self.summary = wire.LoggedSteps()
        self._source: Source | None = None

    def add(self, source: Source, step: int) -> None:
        if self._source is None or source < self._source:
            self._source = source
            self.summary.Clear()
        if source == self._source:
            summary = self.summary
            # A progress bar draws 0 before it learns where the job resumes, so 0 is not a start.
            summary.first = summary.first or step
            summary.went_back |= step < summary.last
            summary.last = step


class Recorder:
    """Puts each metric's latest value into the report, and every point into the job folder."""

    def __init__(self, store: Store, attempt: int, worker: int, progress: Progress) -> None:
        self.steps = LoggedSteps()
        self._store = store
        self._attempt = attempt
        self._worker = worker
        self.progress = progress
        self._sources: dict[str, Source] = {}
        self._fresh: dict[str, Points] = defaultdict(Points)
        self._piece: dict[str, Points] = defaultdict(Points)
        self._segment: dict[str, Points] = defaultdict(Points)
        # Each counts points from the attempt's first.
        self._count = self._stored = self._piece_start = self._segment_start = 0
        self._replaceable: list[files.File] = []
        self._backlog = Backlog()
        # Points that are in the backlog, or that it had no room for.
        self._deferred = 0
        self._store_works = True
        self._last_error = ""
        self._closing = False
        self._any = asyncio.Event()
        self._urgent = asyncio.Event()
        self._has_room = asyncio.Event()
        self._task = asyncio.create_task(self._keep_storing())

    @property
    def loss(self) -> str:
        if not (lost := self._count - self._stored + self._deferred):
            return ""
        cause = self._last_error or "the job folder did not answer"
        return f"lost {lost:,} points of its metrics: {cause}."

    def show(self, source: Source, name: str, value: float) -> None:
        if self._is_lowest_source(source, name := plain_name(name)):
            self.progress.metrics[name] = value
        # The training library passes on the step of `run.log(step=...)` under this name.
        if name == "step" and 0 <= value <= MAX_STEP:
            self.steps.add(source, int(value))

    def add(self, source: Source, name: str, logged: Points) -> None:
        if not (logged and self._is_lowest_source(source, name := plain_name(name))):
            return
        if self._backlog or self._count - self._stored >= _MAX_POINTS:
            self._backlog.put(pickle.dumps((name, logged)))
            self._deferred += len(logged)
        else:
            self._queue(name, logged)

    def _queue(self, name: str, logged: Points) -> None:
        self._fresh[name].extend(without_replaced(logged))
        self._count += len(logged)
        self._any.set()
        if self._count - self._stored >= _BACKLOG_POINTS // 2:
            self._urgent.set()

    def store_soon(self) -> None:
        self._urgent.set()

    async def wait_for_room(self) -> None:
        if self._count - self._stored >= _BACKLOG_POINTS and self._store_works:
            self._has_room.clear()
            if not await wait_for_event(self._has_room, _TIMEOUT_S):
                self._store_works = False

    async def close(self) -> None:
        """Returns once everything is stored."""
        self._closing = True
        self._any.set()
        self._urgent.set()
        await self._task

    def _is_lowest_source(self, source: Source, name: str) -> bool:
        if name not in self._sources and len(self._sources) >= MAX_METRICS:
            return False
        self._sources[name] = min(source, self._sources.get(name, source))
        return self._sources[name] == source

    async def _keep_storing(self) -> None:
        began_s = time.monotonic()
        while not self._closing or self._stored < self._count or len(self._replaceable) > 1:
            if not self._closing:
                await self._any.wait()
                # A long piece is rewritten less often.
                min_s = STORE_EVERY_S * (1 + 2 * (self._stored - self._piece_start) / PIECE_POINTS)
                every_s = store_every_s(min_s, time.monotonic() - began_s)
                await wait_for_event(self._urgent, _OTHERS_EVERY_S if self._worker else every_s)
                self._any.clear()
                self._urgent.clear()
            if self._stored < self._count or (self._closing and len(self._replaceable) > 1):
                await self._store_fresh()
            self._has_room.set()

    async def _store_fresh(self) -> None:
        fresh, self._fresh, end = self._fresh, defaultdict(Points), self._count
        try:
            await in_thread(self._write, fresh, end, self._closing)
        except OSError as error:
            _log.warning("Metrics could not be stored: %s", error)
            self._store_works = False
            self._last_error = f"the job folder could not be written ({error.strerror or error})"
            self._any.set()
            await asyncio.sleep(STORE_EVERY_S)
        else:
            self._store_works, self._stored = True, end
            while self._backlog and self._count - self._stored < _MAX_POINTS:
                name, logged = pickle.loads(self._backlog.take())
                self._deferred -= len(logged)
                self._queue(name, logged)

    def _write(self, fresh: dict[str, Points], end: int, closing: bool) -> None:
        for name, points in fresh.items():
            self._piece[name].extend(points)
            self._segment[name].extend(points)
        merge = closing or end - self._segment_start >= SEGMENT_POINTS
        start = self._segment_start if merge else self._piece_start
        series = self._segment if merge else self._piece
        file = files.File(self._attempt, self._worker, start, end, files.digest_of(series))
        # After an error the write may have happened all the same.
        if file not in self._replaceable:
            self._replaceable.append(file)
        with contextlib.suppress(FileExistsError):
            self._store.create(file.path, files.encode(series))
        for old in [old for old in self._replaceable if old.start >= start and old != file]:
            self._replaceable.remove(old)
            # An old file that cannot be removed does no harm.
            with contextlib.suppress(OSError):
                self._store.remove(old.path)
        if merge or end - start >= PIECE_POINTS:
            self._piece, self._piece_start = defaultdict(Points), end
        if merge:
            self._segment, self._segment_start, self._replaceable = defaultdict(Points), end, []


def plain_name(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")[:MAX_NAME_CHARACTERS]
