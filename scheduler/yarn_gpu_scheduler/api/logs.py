"""A job's log as one stream: what its workers have stored, then what they still hold in memory."""

import asyncio
import functools
import heapq
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Annotated, Any

import msgspec

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import counted
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.log_files import LogFiles
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu.v1.gang_pb2 import Output
from yarn_gpu_scheduler.api import log_tails
from yarn_gpu_scheduler.api.log_tails import (
    PIECE_BYTES,
    Ask,
    BackwardReader,
    StoredLine,
    decode_line,
)
from yarn_gpu_scheduler.api.paging import decode_token, encode_token
from yarn_gpu_scheduler.api.worker_choice import WorkerChoice, chosen_attempt
from yarn_gpu_scheduler.core.model.gangs import Slot
from yarn_gpu_scheduler.core.model.jobs import Attempt, Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.wire import role_index, timestamp
from yarn_gpu_scheduler.files.stores import Stores

# Asks for a running worker's log, given a job, an attempt, a worker and an offset.
AskWorker = Callable[[str, int, int, int], Awaitable[Output | None]]

_FOLLOW_EVERY_S = 0.2
# If a client takes this long over one batch, we free what we have read ahead for it.
_STALLED_S = 2.0
_BATCH_LINES = 1000
_BATCH_BYTES = 1 << 20
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class _Cursor(msgspec.Struct, array_like=True):
    """A position in a job's log. Clients get it as an opaque token."""

    attempt: Annotated[int, msgspec.Meta(ge=1)] = 1
    # How much of each worker's log has been sent.
    offsets: dict[int, _Count] = {}


class _ForwardReader:
    """Reads one worker's log forwards, from the job folder and then from the worker's memory."""

    def __init__(
        self, worker: int, files: LogFiles, starts: dict[int, int], ends: dict[int, int] | None
    ) -> None:
        offset, end = starts.get(worker, 0), math.inf if ends is None else ends.get(worker, 0)
        self.worker = worker
        self.caught_up = offset >= end
        # Each line comes with the offset just after it.
        self.lines: deque[tuple[StoredLine, int]] = deque()
        self._files = files
        self._offset = self._taken = offset
        self._end = end

    async def fill(self, ask: Ask | None) -> None:
        while not (self.lines or self.caught_up):
            live = await ask(self.worker, self._offset) if ask else None
            if live is not None and live.offset <= self._offset:
                offset, data = live.offset, live.data
                self.caught_up = len(data) < PIECE_BYTES
            else:
                offset, data = await in_thread(self._files.read, self._offset)
                self.caught_up = not data
            if data:
                self._offset = await in_thread(self._parse, offset, data)
                self.caught_up |= self._offset >= self._end

    def drop_read_ahead(self) -> None:
        """Free the lines that have not been taken. The next `fill` reads them again."""
        if self.lines:
            self.lines.clear()
            self._offset, self.caught_up = self._taken, False

    def take(self) -> tuple[StoredLine, int]:
        line, self._taken = self.lines.popleft()
        return line, self._taken

    def _parse(self, offset: int, data: bytes) -> int:
        for text in data.splitlines(keepends=True):
            offset += len(text)
            if offset > self._end:
                break
            if line := decode_line(text):
                self.lines.append((line, offset))
        return offset


class LogsApi:
    """Streams a job's log, merged from all of its workers."""

    def __init__(self, engine: Engine, stores: Stores, ask_worker: AskWorker) -> None:
        self._engine, self._stores, self._ask_worker = engine, stores, ask_worker

    async def StreamLogs(
        self, request: api.StreamLogsRequest, context: Any
    ) -> AsyncIterator[api.StreamLogsResponse]:
        engine, ask_worker = self._engine, self._ask_worker
        job = engine.job(request.job_id)
        task = engine.task(job.id)
        WorkerChoice.of(request).check_ever(job)
        rank = _chosen_rank(request, job)
        only = chosen_attempt(request, job, may_start_later=request.follow and not job.state.ended)
        if request.before and request.follow:
            raise BadInputError("A log that ends at `before` cannot be followed. Leave one out.")
        cursor = decode_token(request.cursor, _Cursor) if request.cursor else _Cursor(only or 1)
        end = decode_token(request.before, _Cursor) if request.before else None
        folder, changed = self._stores.folder_of(task), asyncio.Event()
        if request.HasField("tail") and not request.cursor:
            cursor, found_end, more = await _tail(job, folder, ask_worker, request, end)
            # The end is fixed here, or lines that are printed meanwhile would lengthen the tail.
            end = None if request.follow else found_end
            token = encode_token(cursor)
            yield api.StreamLogsResponse(cursor=token, earlier=token if more else "")
        last = min(only or math.inf, end.attempt if end else math.inf)

        async def ask(worker: int, offset: int) -> Output | None:
            return await ask_worker(job.id, cursor.attempt, worker, offset)

        with engine.watching(job.id, changed.set):
            while cursor.attempt <= last:
                changed.clear()
                job = engine.job(job.id)
                if cursor.attempt <= len(job.attempts):
                    # This is decided before reading, because a log is complete only once its
                    # attempt has ended.
                    attempt = job.attempts[cursor.attempt - 1]
                    running = attempt.end_s is None
                    ends = end.offsets if end and end.attempt == cursor.attempt else None
                    logs = [
                        _ForwardReader(w, folder.logs(cursor.attempt, w), cursor.offsets, ends)
                        for w in _workers(attempt, request)
                    ]
                    merged = _merge(logs, ask if running else None, cursor, rank, attempt.slots)
                    async for response in merged:
                        yield response
                    if not running:
                        cursor.attempt, cursor.offsets = cursor.attempt + 1, {}
                        continue
                elif job.state.ended:
                    return
                if not request.follow:
                    return
                await wait_for_event(changed, _FOLLOW_EVERY_S if job.attempt else None)


def _chosen_rank(request: api.StreamLogsRequest, job: Job) -> int | None:
    """Return the request's `rank`, or None for all. Refuse one that the job has at no size."""
    if not request.HasField("rank"):
        return None
    asked = sum(group.workers * group.ranks_per_worker for group in job.request.groups)
    ranks = max([asked, *(sum(slot.ranks for slot in each.slots) for each in job.attempts)])
    if request.rank >= ranks:
        has = counted(ranks, "rank")
        message = f"Job {job.id} has no rank {request.rank}: it has {has}, from 0."
        raise YarnGpuError(message, reason="RANK_NOT_FOUND")
    return request.rank


def _workers(attempt: Attempt, request: api.StreamLogsRequest) -> list[int]:
    slots = attempt.slots
    chosen = WorkerChoice.of(request).among(slots)
    if not request.HasField("rank"):
        return chosen
    return [w for w in chosen if 0 <= request.rank - slots[w].first_rank < slots[w].ranks]


async def _tail(
    job: Job,
    folder: JobFolder,
    ask_worker: AskWorker,
    request: api.StreamLogsRequest,
    before: _Cursor | None,
) -> tuple[_Cursor, _Cursor, bool]:
    """Return where the tail begins, where it ends, and whether earlier lines may exist."""
    rank = request.rank if request.HasField("rank") else None
    first = request.attempt or 1
    last = min(request.attempt or len(job.attempts), len(job.attempts))
    start, end, missing = _Cursor(first), None, request.tail
    for number in range(min(last, before.attempt) if before else last, first - 1, -1):
        attempt = job.attempts[number - 1]
        limits = before.offsets if before and before.attempt == number else None
        logs = [
            BackwardReader(w, folder.logs(number, w), None if limits is None else limits.get(w, 0))
            for w in _workers(attempt, request)
        ]
        ask = functools.partial(ask_worker, job.id, number) if attempt.end_s is None else None
        await asyncio.gather(*(log.open(ask) for log in logs))
        end = end or _Cursor(number, {log.worker: log.end for log in logs})
        missing = await log_tails.take_last(logs, missing, rank)
        start = _Cursor(number, {log.worker: log.taken for log in logs})
        if not missing:
            return start, end, number > first or any(log.line for log in logs)
    return start, end or _Cursor(first), False


async def _merge(
    logs: list[_ForwardReader],
    ask: Ask | None,
    cursor: _Cursor,
    rank: int | None,
    slots: Sequence[Slot],
) -> AsyncIterator[api.StreamLogsResponse]:
    """Yield all the lines that the workers have so far, in order of time."""
    was_dropped = False
    role_indexes = [role_index(slots, log.worker) for log in logs]

    async def read_ahead() -> list[tuple[float, int]]:
        await asyncio.gather(*(log.fill(ask) for log in logs))
        return sorted((log.lines[0][0].time, index) for index, log in enumerate(logs) if log.lines)

    def drop_read_ahead() -> None:
        nonlocal was_dropped
        was_dropped = True
        for log in logs:
            log.drop_read_ahead()

    heads = await read_ahead()
    response, lines, size = api.StreamLogsResponse(), 0, 0
    while heads:
        index = heapq.heappop(heads)[1]
        log = logs[index]
        line, cursor.offsets[log.worker] = log.take()
        if rank is None or line.rank == rank:
            response.lines.add(
                attempt=cursor.attempt,
                worker=log.worker,
                role=slots[log.worker].role,
                role_index=role_indexes[index],
                rank=line.rank,
                stream=api.LOG_STREAM_STDOUT if line.stream == "stdout" else api.LOG_STREAM_STDERR,
                time=timestamp(line.time),
                text=line.text,
            )
        lines, size = lines + 1, size + 4 * len(line.text)
        await log.fill(ask)
        if log.lines:
            heapq.heappush(heads, (log.lines[0][0].time, index))
        if not heads or lines >= _BATCH_LINES or size >= _BATCH_BYTES:
            response.cursor = encode_token(cursor)
            stalled = asyncio.get_running_loop().call_later(_STALLED_S, drop_read_ahead)
            try:
                yield response
            finally:
                stalled.cancel()
            if was_dropped:
                was_dropped, heads = False, await read_ahead()
            response, lines, size = api.StreamLogsResponse(), 0, 0
