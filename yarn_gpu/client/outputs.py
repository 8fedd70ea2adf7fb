"""The client's side of OutputService: the files that a job wrote."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.checkpoints.layout import move_to_free_name
from yarn_gpu.storage.entries import DamagedError, checked_path
from yarn_gpu.storage.store import open_store
from yarn_gpu.storage.uploads import check_space
from yarn_gpu.v1 import output_pb2 as api
from yarn_gpu.v1.output_pb2_grpc import OutputServiceStub

if TYPE_CHECKING:
    from yarn_gpu.client import Client

_DEADLINE_S = 60.0
_TRANSFER_DEADLINE_S = 86400.0
_PAGE_SIZE = 1000


def list_outputs(
    client: "Client", job_id: str, *, attempt: int | None = None
) -> api.ListOutputsResponse:
    """All the pages as one. Of each path, what the last attempt that had it left."""
    request = api.ListOutputsRequest(job_id=job_id, attempt=attempt, page_size=_PAGE_SIZE)
    listing = api.ListOutputsResponse()
    while True:
        listing.MergeFrom(
            client.invoke(
                lambda channel, metadata: OutputServiceStub(channel).ListOutputs(
                    request, timeout=_DEADLINE_S, metadata=metadata
                )
            )
        )
        if not listing.next_page_token:
            return listing
        request.page_token, listing.next_page_token = listing.next_page_token, ""


def download_outputs(
    client: "Client",
    job_id: str,
    parent: Path,
    paths: Sequence[str] = (),
    *,
    attempt: int | None = None,
) -> Path:
    """Into a new folder in `parent`, which appears only when it is whole."""
    job_id = client.get_job(job_id).id
    request = api.DownloadOutputsRequest(job_id=job_id, attempt=attempt, paths=paths)
    parent.mkdir(parents=True, exist_ok=True)

    def fetch(channel: grpc.Channel, metadata: tuple[tuple[str, str], ...]) -> Path:
        parts = OutputServiceStub(channel).DownloadOutputs(
            request, timeout=_TRANSFER_DEADLINE_S, metadata=metadata
        )
        with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as partial:
            staged = Path(partial, "files")
            for part in parts:
                _write(staged, part.file, parts)
            if not staged.exists():
                raise YarnGpuError(no_outputs(job_id), reason="OUTPUT_NOT_FOUND")
            name = checked_path(f"{job_id}-outputs".replace("/", "-"))
            store = open_store(str(parent))
            return parent / move_to_free_name(store, str(staged.relative_to(parent)), name)

    try:
        return client.invoke(fetch)
    except DamagedError as error:
        raise YarnGpuError(f"The download is damaged: {error}.", reason="OUTPUT_DAMAGED") from None


def no_outputs(job_id: str) -> str:
    return (
        f"Job {job_id} has no outputs. Files that it writes in its working folder or in "
        "$YARN_GPU_OUTPUT_DIR are listed once they are stored."
    )


def _write(
    folder: Path, file: api.OutputFile, parts: Iterator[api.DownloadOutputsResponse]
) -> None:
    target, digest = (
        folder / checked_path(os.fsdecode(file.raw_path) or file.path),
        hashlib.sha256(),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    check_space(folder.parent.parent, shutil.disk_usage(folder).free, file.size_bytes, file.path)
    with target.open("xb") as out:
        while out.tell() < file.size_bytes and (part := next(parts, None)):
            digest.update(part.data)
            out.write(part.data)
    if file.HasField("mode"):
        target.chmod(file.mode & 0o777)
    if digest.hexdigest() != file.sha256:
        raise DamagedError(f"{file.path} does not match its checksum")
