"""The public API's calls on the files that jobs left in their output folders."""

import bisect
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.checkpoint_files import DamagedError
from yarn_gpu.storage.output_files import Kept, OutputFiles, folders_of
from yarn_gpu.threads import in_thread
from yarn_gpu.units import counted
from yarn_gpu.v1 import output_pb2 as api
from yarn_gpu.v1.output_pb2_grpc import OutputServiceServicer, add_OutputServiceServicer_to_server
from yarn_gpu_scheduler.api.paging import decode_token, encode_token, page_size
from yarn_gpu_scheduler.api.refusals import refusals
from yarn_gpu_scheduler.api.turns import Turns
from yarn_gpu_scheduler.service import Service
from yarn_gpu_scheduler.stores import store_for

_Request = api.ListOutputsRequest | api.DownloadOutputsRequest
# With the longest paths, below gRPC's default limit on a message.
_MAX_PAGE_FILES = 900


class OutputsApi(OutputServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._turns = Turns()

    def add_to(self, server: grpc.aio.Server) -> list[str]:
        add_OutputServiceServicer_to_server(self, server)
        return ["yarn_gpu.v1.OutputService"]

    async def ListOutputs(
        self, request: api.ListOutputsRequest, context: Any
    ) -> api.ListOutputsResponse:
        async with refusals(context):
            return await self.list_files(request)

    async def DownloadOutputs(
        self, request: api.DownloadOutputsRequest, context: Any
    ) -> AsyncIterator[api.DownloadOutputsResponse]:
        async with refusals(context):
            files, kept, _ = await self._listing(request)
            parts = _parts(files, kept, request.paths)
            while (part := await in_thread(lambda: next(parts, None))) is not None:
                yield part

    async def list_files(self, request: api.ListOutputsRequest) -> api.ListOutputsResponse:
        after = decode_token(request.page_token, str) if request.page_token else ""
        _, kept, warnings = await self._listing(request)
        size = min(page_size(request.page_size), _MAX_PAGE_FILES)
        start = bisect.bisect_right(kept, after, key=lambda each: each.file.path)
        rest = [each.file for each in kept[start : start + size + 1]]
        return api.ListOutputsResponse(
            files=rest[:size],
            next_page_token=encode_token(rest[size - 1].path) if len(rest) > size else "",
            warnings=[] if after else warnings,
        )

    async def _listing(self, request: _Request) -> tuple[OutputFiles, list[Kept], list[str]]:
        job = self._service.job(request.job_id)
        only = request.attempt if request.HasField("attempt") else None
        if only is not None and not 1 <= only <= len(job.attempts):
            made = counted(len(job.attempts), "attempt")
            message = f"Job {job.id} has no attempt {only}: it has made {made}, from 1."
            raise YarnGpuError(message, reason="ATTEMPT_NOT_FOUND")
        task = self._service.journal.task(job.id)
        files = OutputFiles(await in_thread(store_for, task.folder, task.owner))
        kept, warnings = await self._turns.read(task.owner, lambda: files.listing(only))
        return files, kept, warnings


def _parts(
    files: OutputFiles, kept: list[Kept], paths: Sequence[str]
) -> Iterator[api.DownloadOutputsResponse]:
    wanted, found, chosen = {path.rstrip("/") for path in paths}, set[str](), []
    for each in kept:
        named = wanted.intersection((each.file.path, *folders_of(each.file.path)))
        found |= named
        if named or not wanted:
            chosen.append(each)
    if missing := sorted(wanted - found):
        message = f"The job has no output {missing[0][:200]!r}. `yarn-gpu outputs JOB` lists them."
        raise YarnGpuError(message, reason="OUTPUT_NOT_FOUND")
    try:
        for each in chosen:
            yield api.DownloadOutputsResponse(file=each.file)
            for piece in files.read(each):
                yield api.DownloadOutputsResponse(data=piece)
    except DamagedError as error:
        raise YarnGpuError(
            f"An output is damaged: {error}. Name the paths of the others.", reason="OUTPUT_DAMAGED"
        ) from None
