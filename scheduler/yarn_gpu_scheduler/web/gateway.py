"""Passes browsers' JSON calls to the API's own handlers, through its guard."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

import grpc
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.api.in_process import InProcessChannel, RefusedError
from yarn_gpu_scheduler.web.downloads import DownloadRequest, Downloads
from yarn_gpu_scheduler.web.sessions import SESSION_S, Session, Sessions, signed_out

KEY_HEADER = "X-Session-Key"
_Body = TypeVar("_Body")
_ANY = None
# These are the calls that a browser may make, each with its service and the fields that may be set.
# None of them runs new code or makes a credential.
CALLS: dict[str, tuple[str, set[str] | None]] = {
    "ListNodes": ("SchedulerService", _ANY),
    "ListJobs": ("SchedulerService", _ANY),
    "GetJob": ("SchedulerService", _ANY),
    "ExplainJob": ("SchedulerService", {"job_id"}),
    "StreamLogs": ("SchedulerService", _ANY),
    "ListCheckpoints": ("SchedulerService", _ANY),
    "CancelJob": ("SchedulerService", _ANY),
    "SuspendJob": ("SchedulerService", _ANY),
    "ResumeJob": ("SchedulerService", {"job_id", "request_id", "from_start"}),
    "GetMetrics": ("MetricService", _ANY),
    "ListQueues": ("SchedulerService", _ANY),
    "ListUsage": ("UsageService", _ANY),
    "GetSweep": ("SweepService", _ANY),
    "ListHolders": ("DashboardService", _ANY),
    "ListQueue": ("DashboardService", _ANY),
    "FindJobs": ("DashboardService", _ANY),
    "ListFolder": ("DashboardService", _ANY),
}
# These calls can block the event loop for long, so they run one at a time. After each, the next
# waits `_PAUSE_FACTOR` times as long as that one took.
_COSTLY = {"ExplainJob"}
_PAUSE_FACTOR = 4
# A larger response is encoded in a thread.
_INLINE_BYTES = 4096
_STATUS = {
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.UNIMPLEMENTED: 404,
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
}


class _SignIn(msgspec.Struct):
    code: str


class Gateway:
    """Signs browsers in, and translates their HTTP requests into calls of the API."""

    def __init__(
        self, sessions: Sessions, channel: InProcessChannel, cookie: str, secure: bool
    ) -> None:
        self._sessions, self._channel = sessions, channel
        self._cookie, self._secure = cookie, secure
        self._costly_lock = asyncio.Lock()
        self._downloads = Downloads(channel)
        self.routes = [
            web.post("/session", _with_json_errors(self._sign_in)),
            web.get("/session", _with_json_errors(self._who)),
            web.delete("/session", _with_json_errors(self._sign_out)),
            web.post("/api/{call}", _with_json_errors(self._call)),
            web.post("/downloads", _with_json_errors(self._offer_download)),
            web.get("/downloads/{secret}", _with_json_errors(self._download), allow_head=False),
            web.get("/downloads/{secret}/state", _with_json_errors(self._download_state)),
        ]

    async def _sign_in(self, request: web.Request) -> web.Response:
        session, cookie = self._sessions.sign_in((await _body(request, _SignIn, "login")).code)
        await self._channel.authenticator.refreshed(session.caller)
        self._sessions.replace(request.cookies.get(self._cookie, ""), session)
        response = web.json_response({"key": session.key})
        response.set_cookie(
            self._cookie,
            cookie,
            max_age=SESSION_S,
            httponly=True,
            samesite="Strict",
            secure=self._secure,
        )
        return response

    async def _who(self, request: web.Request) -> web.Response:
        _, caller = await self._signed_in(request)
        return web.json_response({"user": caller.name, "is_operator": caller.is_operator})

    async def _sign_out(self, request: web.Request) -> web.Response:
        await self._signed_in(request)
        self._sessions.sign_out(request.cookies[self._cookie])
        response = web.json_response({})
        response.del_cookie(self._cookie)
        return response

    async def _signed_in(self, request: web.Request) -> tuple[Session, Caller]:
        cookie, key = request.cookies.get(self._cookie, ""), request.headers.get(KEY_HEADER, "")
        if (session := self._sessions.find(cookie, key)) is None:
            raise signed_out()
        return session, await self._channel.authenticator.refreshed(session.caller)

    async def _call(self, request: web.Request) -> web.StreamResponse:
        if (name := request.match_info["call"]) not in CALLS:
            message = f"The dashboard has no call {name[:100]}."
            raise RefusedError(grpc.StatusCode.UNIMPLEMENTED, "UNKNOWN_CALL", message)
        service, fields = CALLS[name]
        path, peer = f"/yarn_gpu.v1.{service}/{name}", _peer(request)
        try:
            session, caller = await self._signed_in(request)
        except YarnGpuError:
            await self._channel.audit_refusal(path, peer)
            raise
        method = descriptor_pool.Default().FindMethodByName(f"yarn_gpu.v1.{service}.{name}")
        given = _parse(await request.read(), method, fields)
        if method.server_streaming:
            # X-Accel-Buffering asks nginx not to hold lines back.
            headers = {"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"}
            response = web.StreamResponse(headers=headers)

            async def write(message: Message) -> None:
                await response.prepare(request)
                await response.write(await _encode(message) + b"\n")
                # A write to a fast client never yields, so this lets other calls run.
                await asyncio.sleep(0)

            with _abort_on_error(request, response):
                async with session.until_ended():
                    await self._channel.call(path, given, caller, peer, write)
            return response
        async with self._throttled() if name in _COSTLY else contextlib.nullcontext():
            answer = await self._channel.call(path, given, caller, peer)
        return web.Response(body=await _encode(answer), content_type="application/json")

    async def _offer_download(self, request: web.Request) -> web.Response:
        session, caller = await self._signed_in(request)
        wanted = await _body(request, DownloadRequest, "download")
        secret = await self._downloads.offer(wanted, session, caller, _peer(request))
        return web.json_response({"url": f"/downloads/{secret}"})

    async def _download(self, request: web.Request) -> web.StreamResponse:
        """Send a download. The browser makes this request itself, with the cookie but no key."""
        if (session := self._sessions.of_cookie(request.cookies.get(self._cookie, ""))) is None:
            raise signed_out()
        caller = await self._channel.authenticator.refreshed(session.caller)
        download = self._downloads.take(request.match_info["secret"], session)
        response = web.StreamResponse()
        with _abort_on_error(request, response):
            await download.send(request, response, caller, _peer(request))
        return response

    async def _download_state(self, request: web.Request) -> web.Response:
        _, caller = await self._signed_in(request)
        download = self._downloads.find(request.match_info["secret"], caller)
        return web.json_response({"state": download.state, "message": download.problem})

    @contextlib.asynccontextmanager
    async def _throttled(self) -> AsyncIterator[None]:
        await self._costly_lock.acquire()
        began_s = time.monotonic()
        try:
            yield
        finally:
            pause_s = _PAUSE_FACTOR * (time.monotonic() - began_s)
            asyncio.get_running_loop().call_later(pause_s, self._costly_lock.release)


@contextlib.contextmanager
def _abort_on_error(request: web.Request, response: web.StreamResponse) -> Iterator[None]:
    """Break the connection if the call fails after the HTTP status was sent.

    Nothing else can tell the browser that the rest is missing. The page's next call learns why.
    """
    try:
        yield
    except (RefusedError, YarnGpuError):
        if not response.prepared:
            raise
        if transport := request.transport:
            transport.abort()


def _peer(request: web.Request) -> str:
    return f"dashboard:{request.remote}"


async def _body(request: web.Request, kind: type[_Body], called: str) -> _Body:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInputError(f"That is not a valid {called}: {error}"[:500]) from None


def _parse(body: bytes, method: MethodDescriptor, fields: set[str] | None) -> Message:
    message = message_factory.GetMessageClass(method.input_type)()
    try:
        json_format.ParseDict(msgspec.json.decode(body, type=dict[str, Any]), message)
    except (json_format.ParseError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInputError(
            f"That is not a valid {method.input_type.name}: {error}"[:500]
        ) from None
    if fields and (others := {field.name for field, _ in message.ListFields()} - fields):
        raise BadInputError(f"The dashboard cannot set {min(others)}. Use the command line.")
    return message


async def _encode(message: Message) -> bytes:
    def encode() -> bytes:
        return msgspec.json.encode(to_plain(message))

    return encode() if message.ByteSize() <= _INLINE_BYTES else await in_thread(encode)


def _with_json_errors(handler: Handler) -> Handler:
    """Wrap a handler so that its errors have the form that `--json` gives them."""

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RefusedError as error:
            status, reason, message = _STATUS.get(error.code, 409), error.reason, str(error)
        except YarnGpuError as error:
            reason, message = error.reason, str(error)
            status = 401 if reason == "UNAUTHENTICATED" else 400
        return web.json_response({"error": {"reason": reason, "message": message}}, status=status)

    return answer
