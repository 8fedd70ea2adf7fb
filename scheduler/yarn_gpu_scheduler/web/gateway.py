"""Browsers' calls as JSON, passed to the API's own handlers and its guard."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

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
from yarn_gpu_scheduler.web.sessions import SESSION_S, Session, Sessions

KEY_HEADER = "X-Session-Key"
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
    "ListOutputs": ("OutputService", _ANY),
    "DownloadOutputs": ("OutputService", _ANY),
    "GetSweep": ("SweepService", _ANY),
    "ListHolders": ("DashboardService", _ANY),
    "ListQueue": ("DashboardService", _ANY),
}
# These calls can block the event loop for long, so they run one at a time. After each, the next
# waits `_REST_FACTOR` times as long as that one took.
_COSTLY = {"ExplainJob"}
_REST_FACTOR = 4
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
        self._turn = asyncio.Lock()
        self.routes = [
            web.post("/session", _with_json_errors(self._sign_in)),
            web.get("/session", _with_json_errors(self._who)),
            web.delete("/session", _with_json_errors(self._sign_out)),
            web.post("/api/{call}", _with_json_errors(self._call)),
        ]

    async def _sign_in(self, request: web.Request) -> web.Response:
        try:
            code = msgspec.json.decode(await request.read(), type=_SignIn).code
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BadInputError(f"That is no login: {error}") from None
        session, cookie = self._sessions.sign_in(code)
        await self._channel.authenticator.again(session.caller)
        self._sessions.sign_out(request.cookies.get(self._cookie, ""))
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
            raise _signed_out()
        return session, await self._channel.authenticator.again(session.caller)

    async def _call(self, request: web.Request) -> web.StreamResponse:
        if (name := request.match_info["call"]) not in CALLS:
            message = f"The dashboard has no call {name[:100]}."
            raise RefusedError(grpc.StatusCode.UNIMPLEMENTED, "UNKNOWN_CALL", message)
        service, fields = CALLS[name]
        path, peer = f"/yarn_gpu.v1.{service}/{name}", f"dashboard:{request.remote}"
        try:
            session, caller = await self._signed_in(request)
        except YarnGpuError:
            await self._channel.audit_refusal(path, peer)
            raise
        method = descriptor_pool.Default().FindMethodByName(f"yarn_gpu.v1.{service}.{name}")
        given = _parse(await request.read(), method, fields)
        if method.server_streaming:
            stream = _Stream(request, raw=name == "DownloadOutputs")
            async with stream.closing(), _while_signed_in(session):
                await self._channel.call(path, given, caller, peer, stream.write)
            return stream.response
        async with self._in_turn() if name in _COSTLY else contextlib.nullcontext():
            answer = await self._channel.call(path, given, caller, peer)
        return web.Response(body=await _encode(answer), content_type="application/json")

    @contextlib.asynccontextmanager
    async def _in_turn(self) -> AsyncIterator[None]:
        await self._turn.acquire()
        began_s = time.monotonic()
        try:
            yield
        finally:
            rest_s = _REST_FACTOR * (time.monotonic() - began_s)
            asyncio.get_running_loop().call_later(rest_s, self._turn.release)


class _Stream:
    """Sends a streamed answer as one line of JSON per response, or if `raw`, as their `data`."""

    def __init__(self, request: web.Request, *, raw: bool) -> None:
        kind = "application/octet-stream" if raw else "application/x-ndjson"
        # X-Accel-Buffering asks nginx not to hold lines back.
        self.response = web.StreamResponse(
            headers={"Content-Type": kind, "X-Accel-Buffering": "no"}
        )
        self._request, self._raw = request, raw

    async def write(self, message: Any) -> None:
        await self.response.prepare(self._request)
        await self.response.write(message.data if self._raw else await _encode(message) + b"\n")
        # A write to a fast client never yields, so this lets other calls run.
        await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        """Break the connection if the call fails after the HTTP status was sent.

        Nothing else can tell the page that the rest is missing. Its next call learns why.
        """
        try:
            yield
        except (RefusedError, YarnGpuError):
            if not self.response.prepared:
                raise
            if transport := self._request.transport:
                transport.abort()


@contextlib.asynccontextmanager
async def _while_signed_in(session: Session) -> AsyncIterator[None]:
    limit = asyncio.timeout(session.end_s - time.time())

    def ended() -> None:
        if not limit.expired():
            limit.reschedule(0)

    try:
        async with limit:
            session.watchers.add(ended)
            yield
    except TimeoutError:
        raise _signed_out() from None
    finally:
        session.watchers.discard(ended)


def _signed_out() -> YarnGpuError:
    return YarnGpuError("You are not signed in.", reason="UNAUTHENTICATED")


def _parse(body: bytes, method: MethodDescriptor, fields: set[str] | None) -> Message:
    message = message_factory.GetMessageClass(method.input_type)()
    try:
        json_format.ParseDict(msgspec.json.decode(body, type=dict[str, Any]), message)
    except (json_format.ParseError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInputError(f"That is no {method.input_type.name}: {error}"[:500]) from None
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
