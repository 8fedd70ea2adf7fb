"""Streams outputs and checkpoints to a browser, which saves them as they arrive.

A page asks for a link that works once, and has the browser fetch it. A browser tells a page nothing
about a download, so the page asks us how it went.
"""

import asyncio
import enum
import posixpath
import secrets
import time
from collections.abc import Iterable
from typing import Annotated, cast
from urllib.parse import quote

import msgspec
from aiohttp import web

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.entries import DamagedError
from yarn_gpu.v1.api_pb2 import DownloadCheckpointRequest, GetJobRequest
from yarn_gpu.v1.output_pb2 import DownloadOutputsRequest
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.api.in_process import InProcessChannel, RefusedError, Write
from yarn_gpu_scheduler.web.archives import Archive, Part
from yarn_gpu_scheduler.web.sessions import Session

LINK_S = 60
# A user's older downloads are forgotten, but those that are being sent go on.
_MAX_PER_USER = 50


class DownloadRequest(msgspec.Struct, forbid_unknown_fields=True):
    """What a page asks to download. The fields are as in ListFolderRequest."""

    job_id: str
    checkpoint: str = ""
    attempt: Annotated[int, msgspec.Meta(ge=1, lt=2**32)] | None = None
    role: str = ""
    # A file or a folder. Empty: all.
    path: str = ""


class State(enum.StrEnum):
    WAITING = enum.auto()
    SENDING = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


class Download:
    """One download, from the offer of its link until it has been sent or has failed."""

    def __init__(
        self, wanted: DownloadRequest, session: Session, channel: InProcessChannel
    ) -> None:
        self.session = session
        self.state, self.problem = State.WAITING, ""
        self._wanted, self._channel = wanted, channel
        self._expires_s = time.monotonic() + LINK_S
        what = wanted.checkpoint or (f"outputs-{wanted.attempt}" if wanted.attempt else "outputs")
        self._top = f"{wanted.job_id}-{what}".replace("/", "-")
        self._archive = Archive(self._top, wanted.path)

    def expire_if_late(self) -> None:
        if self.state == State.WAITING and time.monotonic() > self._expires_s:
            self.state, self.problem = State.FAILED, "The browser did not start the download."

    async def send(
        self, request: web.Request, response: web.StreamResponse, caller: Caller, peer: str
    ) -> None:
        # A file's checksum is tested after its last piece. So one piece is always held back, and a
        # damaged file never arrives whole.
        held = b""

        async def write(pieces: Iterable[bytes]) -> None:
            nonlocal held
            for piece in pieces:
                if held:
                    await self._prepare(request, response)
                    await response.write(held)
                    # A write to a fast client never yields, so this lets other calls run.
                    await asyncio.sleep(0)
                held = piece

        try:
            async with self.session.until_ended():
                await self._call(
                    caller, peer, lambda part: write(self._archive.add(cast(Part, part)))
                )
                await write(self._archive.end())
                await self._prepare(request, response)
                await response.write_eof(held)
            self.state = State.DONE
        except DamagedError as error:
            self.problem = f"The job's list of files is damaged: {error}."
            raise YarnGpuError(self.problem, reason="DOWNLOAD_DAMAGED") from None
        except (RefusedError, YarnGpuError) as error:
            self.problem = str(error)
            raise
        finally:
            if self.state != State.DONE:
                self.state = State.FAILED
                self.problem = self.problem or "It was cancelled, or its connection broke."

    async def _call(self, caller: Caller, peer: str, write: Write) -> None:
        wanted = self._wanted
        paths = [wanted.path] if wanted.path else []
        request: DownloadCheckpointRequest | DownloadOutputsRequest
        if wanted.checkpoint:
            method = "SchedulerService/DownloadCheckpoint"
            request = DownloadCheckpointRequest(name=wanted.checkpoint, paths=paths)
        else:
            method = "OutputService/DownloadOutputs"
            request = DownloadOutputsRequest(attempt=wanted.attempt, role=wanted.role, paths=paths)
        request.job_id = wanted.job_id
        await self._channel.call(f"/yarn_gpu.v1.{method}", request, caller, peer, write)

    async def _prepare(self, request: web.Request, response: web.StreamResponse) -> None:
        if response.prepared:
            return
        name = posixpath.basename(self._wanted.path)
        if single := self._archive.single:
            response.content_length = single.size_bytes
            # Without an ETag, Chromium keeps a download that is shorter than its length.
            response.etag = secrets.token_hex(8)
        else:
            name = f"{self._top}-{name}.tar" if name else f"{self._top}.tar"
        # The name and the content are the user's, so no browser may show or run the file.
        response.content_type = "application/octet-stream"
        response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(name, '')}"
        response.headers["X-Accel-Buffering"] = "no"
        await response.prepare(request)


class Downloads:
    """Keeps each user's recent downloads by the secrets of their links."""

    def __init__(self, channel: InProcessChannel) -> None:
        self._channel = channel
        self._by_user: dict[str, dict[str, Download]] = {}

    async def offer(
        self, wanted: DownloadRequest, session: Session, caller: Caller, peer: str
    ) -> str:
        """Return the secret of a new link, if the caller may see the job."""
        method, request = (
            "/yarn_gpu.v1.SchedulerService/GetJob",
            GetJobRequest(job_id=wanted.job_id),
        )
        wanted.job_id = (await self._channel.call(method, request, caller, peer)).job.id
        own, secret = self._by_user.setdefault(caller.name, {}), secrets.token_urlsafe(32)
        own[secret] = Download(wanted, session, self._channel)
        if len(own) > _MAX_PER_USER:
            del own[next(iter(own))]
        return secret

    def find(self, secret: str, caller: Caller) -> Download:
        if (download := self._by_user.get(caller.name, {}).get(secret)) is None:
            raise _no_link()
        download.expire_if_late()
        return download

    def take(self, secret: str, session: Session) -> Download:
        """Use up a link. It works only for the session that asked for it."""
        download = self.find(secret, session.caller)
        if download.session is not session or download.state != State.WAITING:
            raise _no_link()
        download.state = State.SENDING
        return download


def _no_link() -> YarnGpuError:
    message = (
        "This link has been used, or has expired. Start the download again from the job's page."
    )
    return YarnGpuError(message, reason="DOWNLOAD_NOT_FOUND")
