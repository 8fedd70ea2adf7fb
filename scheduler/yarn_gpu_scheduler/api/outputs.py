"""The public API's calls on the files that jobs wrote in their working and output folders."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.downloads import Reader, reading_order
from yarn_gpu.storage.entries import DamagedError, folders_of, printable
from yarn_gpu.storage.output_files import Output, OutputFiles
from yarn_gpu.storage.store import Store
from yarn_gpu.v1 import output_pb2 as api
from yarn_gpu.v1.output_pb2_grpc import OutputServiceServicer
from yarn_gpu_scheduler.api.paging import MAX_PAGE_BYTES, decode_token, encode_token, page_size
from yarn_gpu_scheduler.api.per_user_limiter import PerUserLimiter
from yarn_gpu_scheduler.api.worker_choice import WorkerChoice, chosen_attempt
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.wire import role_index
from yarn_gpu_scheduler.files.stores import Stores

_Request = api.ListOutputsRequest | api.DownloadOutputsRequest
# A listing is cached this long for a client that pages through it.
_CACHE_S = 30.0
_MAX_CACHED_LISTINGS = 4
# A job's id, an attempt and the chosen workers.
_ListingKey = tuple[str, int | None, WorkerChoice]


class _Listing(NamedTuple):
    store: Store
    outputs: list[Output]
    warnings: list[str]
    job: Job

    def describe(self, output: Output) -> api.OutputFile:
        file, attempts = output.to_message(), self.job.attempts
        # The job's owner can write a listing under any numbers.
        slots = attempts[file.attempt - 1].slots if 0 < file.attempt <= len(attempts) else ()
        if file.worker < len(slots):
            file.role, file.role_index = slots[file.worker].role, role_index(slots, file.worker)
        return file


class OutputsApi(OutputServiceServicer):
    """Lists and downloads a job's output files."""

    def __init__(self, engine: Engine, stores: Stores) -> None:
        self._engine, self._stores = engine, stores
        self._limiter = PerUserLimiter()
        self._paging: dict[_ListingKey, _Listing] = {}

    async def ListOutputs(
        self, request: api.ListOutputsRequest, context: Any
    ) -> api.ListOutputsResponse:
        after = decode_token(request.page_token, str) if request.page_token else ""
        job_id = self._engine.job(request.job_id).id
        key = (job_id, request.attempt or None, WorkerChoice.of(request))
        listing = (self._paging.get(key) if after else None) or await self._listing(request)
        outputs, response = listing.outputs, api.ListOutputsResponse()
        end = start = bisect.bisect_right(outputs, after, key=lambda each: printable(each.path))
        size_bytes = 0
        while end < min(len(outputs), start + page_size(request.page_size)):
            response.files.append(file := listing.describe(outputs[end]))
            end += 1
            if (size_bytes := size_bytes + file.ByteSize()) > MAX_PAGE_BYTES:
                break
        if end < len(outputs):
            response.next_page_token = encode_token(response.files[-1].path)
            self._keep_for_paging(key, listing)
        else:
            self._paging.pop(key, None)
        response.warnings.extend([] if after else listing.warnings)
        return response

    async def DownloadOutputs(
        self, request: api.DownloadOutputsRequest, context: Any
    ) -> AsyncIterator[api.DownloadOutputsResponse]:
        parts = _parts(await self._listing(request), request.paths)
        while (part := await in_thread(lambda: next(parts, None))) is not None:
            yield part

    def _keep_for_paging(self, key: _ListingKey, listing: _Listing) -> None:
        if key not in self._paging:
            asyncio.get_running_loop().call_later(_CACHE_S, self._paging.pop, key, None)
        self._paging[key] = listing
        if len(self._paging) > _MAX_CACHED_LISTINGS:
            del self._paging[next(iter(self._paging))]

    async def _listing(self, request: _Request) -> _Listing:
        job = self._engine.job(request.job_id)
        attempt, choice = chosen_attempt(request, job), WorkerChoice.of(request)
        choice.check_ever(job)
        task, workers = self._engine.task(job.id), choice.in_attempts(job)
        store = await in_thread(self._stores.store_for, task.folder, task.owner)
        outputs, warnings = await self._limiter.read(
            task.owner, lambda: OutputFiles(store).listing(attempt, workers)
        )
        return _Listing(store, outputs, warnings, job)


def _parts(listing: _Listing, paths: Sequence[str]) -> Iterator[api.DownloadOutputsResponse]:
    wanted, found, chosen = {path.rstrip("/") for path in paths}, set[str](), []
    for each in listing.outputs:
        path = printable(each.path)
        named = wanted.intersection((path, *folders_of(path)))
        found |= named
        if named or not wanted:
            chosen.append(each)
    if missing := sorted(wanted - found):
        message = f"The job has no output {missing[0][:200]!r}. `yarn-gpu outputs JOB` lists them."
        raise YarnGpuError(message, reason="OUTPUT_NOT_FOUND")
    try:
        with contextlib.closing(Reader(lambda _place: listing.store, "")) as reader:
            for each in sorted(chosen, key=lambda output: reading_order(output.entry)):
                yield api.DownloadOutputsResponse(file=listing.describe(each))
                for piece in reader.read(replace(each.entry, path=each.path)):
                    yield api.DownloadOutputsResponse(data=piece)
    except DamagedError as error:
        raise YarnGpuError(
            f"An output is damaged: {error}. Name the paths of the others.", reason="OUTPUT_DAMAGED"
        ) from None
