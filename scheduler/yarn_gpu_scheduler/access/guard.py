"""Authenticates, authorizes and audits every call to the scheduler."""

import asyncio
import contextlib
import inspect
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NoReturn

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.server import authorization_of
from yarn_gpu.protocol.rpc.status import TOO_MANY_CALLS, abort, reason_in
from yarn_gpu_scheduler.access.audit import Audit, subject_of_request, subject_of_response
from yarn_gpu_scheduler.access.authentication import Authenticator, Caller
from yarn_gpu_scheduler.access.call_rates import CallRates
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.access.rules import JOB_FIELDS, RULES, Rule, Who
from yarn_gpu_scheduler.state.tokens import ended

_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}
# A call over the limit is held this long, which slows a script that ignores the retry delay.
_HOLD_S = 0.1


class _Call:
    """The context that handlers get. It adds the caller to gRPC's, and writes the audit entry."""

    def __init__(self, context: Any, method: str, caller: Caller | None, audit: Audit) -> None:
        self.caller = caller
        self.subject: dict[str, str] = {}
        self._context = context
        self._method = method
        self._audit = audit
        self._recorded = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def abort(self, code: grpc.StatusCode, details: str = "", trailers: Any = ()) -> None:
        self.record(reason_in(trailers) or code.name, code == grpc.StatusCode.PERMISSION_DENIED)
        await self._context.abort(code, details, trailers)

    def record(self, outcome: str, always: bool = False) -> None:
        rule = RULES.get(self._method)
        if not self._recorded and (always or (rule and rule.audited)):
            self._audit.record(self._method, self.caller, self.peer(), outcome, self.subject)
        self._recorded = True


class Guard(grpc.aio.ServerInterceptor):
    """The interceptor in front of every handler.

    It applies the call's row of `RULES`, replaces the names of jobs by their ids, limits each
    user's calls and streams, and turns a handler's YarnGpuError or OSError into a gRPC status.
    """

    def __init__(
        self,
        authenticator: Authenticator,
        audit: Audit,
        *,
        check_active: Callable[[], None],
        references: References,
        is_master: Callable[[str], bool],
        max_streams: int,
        rates: CallRates,
    ) -> None:
        self.used_s = time.monotonic()
        self._authenticator = authenticator
        self._audit = audit
        self._check_active = check_active
        self._references = references
        self._is_master = is_master
        self._max_streams = max_streams
        self._rates = rates
        self._streams: Counter[str] = Counter()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        self.used_s = time.monotonic()
        method, rule = handler_call_details.method, RULES.get(handler_call_details.method)
        scheme, value = authorization_of(handler_call_details.invocation_metadata)
        try:
            # This comes first, because a scheduler that has lost its lease may not know the token.
            self._check_active()
        except YarnGpuError as error:
            return self._refusal(method, None, error)
        if rule and rule.who is Who.MASTER:
            if scheme == "bearer" and self._is_master(value):
                return await continuation(handler_call_details)
            message = "Only the master of a live allocation may make this call."
            return self._refusal(method, None, YarnGpuError(message, reason="UNAUTHENTICATED"))
        try:
            caller = await self._authenticator.caller(scheme, value)
        except YarnGpuError as error:
            return self._refusal(method, None, error)
        if rule is None or (handler := await continuation(handler_call_details)) is None:
            message = f"This scheduler has no call {method[:200]}. It may be older than its caller."
            return self._refusal(method, caller, YarnGpuError(message, reason="UNKNOWN_CALL"))
        return self.guarded(method, caller, handler)

    def guarded(self, method: str, caller: Caller, handler: Any, *, limited: bool = True) -> Any:
        """Wrap `handler` in the method's rule, for a caller who is already authenticated."""
        self.used_s, rule = time.monotonic(), RULES[method]
        limited &= rule.limited
        name, make = _KINDS[handler.request_streaming, handler.response_streaming]

        async def serve(request: Any, context: Any) -> Any:
            call = _Call(context, method, caller, self._audit)
            if limited and (wait_s := self._rates.admit(caller.name)):
                if self._rates.should_audit(caller.name):
                    call.record(TOO_MANY_CALLS, always=True)
                await self._slow_down(context, caller, wait_s)
            try:
                if not handler.request_streaming:
                    call.subject = subject_of_request(request)
                self._authorize(rule, caller, request, call)
                is_stream = handler.request_streaming or handler.response_streaming
                async with self._stream(caller) if is_stream else contextlib.nullcontext():
                    response = await _run(getattr(handler, name), request, call)
                if limited and response is not None:
                    self._rates.count_response(caller.name, response.ByteSize())
                call.subject |= subject_of_response(response)
                call.record("OK")
                return response
            except YarnGpuError as error:
                await abort(call, error)
            finally:
                call.record("INTERRUPTED")

        return make(serve, handler.request_deserializer, handler.response_serializer)

    def _refusal(self, method: str, caller: Caller | None, error: YarnGpuError) -> Any:
        """Return a handler that refuses without reading the request, which thus costs no memory."""

        async def refuse(_requests: object, context: Any) -> NoReturn:
            await abort(_Call(context, method, caller, self._audit), error)

        return grpc.stream_stream_rpc_method_handler(refuse)

    async def _slow_down(self, context: Any, caller: Caller, wait_s: float) -> NoReturn:
        await asyncio.sleep(_HOLD_S)
        message = (
            f"{caller.name} makes more than {self._rates.per_second} calls a second, which is the "
            "limit (access.max_calls_per_user). Look for a script that calls in a loop."
        )
        await abort(context, YarnGpuError(message, reason=TOO_MANY_CALLS), max(wait_s, _HOLD_S))

    def _authorize(self, rule: Rule, caller: Caller, request: Any, call: _Call) -> None:
        # A request can arrive long after the header that the token came in.
        self._check_active()
        self._authenticator.active_token_of(caller)
        if rule.who is Who.OPERATOR and not caller.is_operator:
            raise YarnGpuError(
                f"Only operators may do this, and {caller.name} is not one. Ask an operator.",
                reason="NOT_OPERATOR",
            )
        # Handlers get only ids, because a name may mean another job by the time that they use it.
        for field in JOB_FIELDS:
            if given := getattr(request, field, ""):
                if field == "from_job_id":
                    found = self._references.origin(given, caller)
                else:
                    job = self._references.job(given, caller)
                    found, call.subject["owner"] = job.id, job.owner
                setattr(request, field, found)
                call.subject[field] = found
        if given := getattr(request, "sweep_id", ""):
            sweep, call.subject["owner"] = self._references.sweep(given, caller)
            request.sweep_id = call.subject["sweep_id"] = sweep.id

    @contextlib.asynccontextmanager
    async def _stream(self, caller: Caller) -> AsyncIterator[None]:
        """Count an open stream, and end it when its token expires or is revoked."""
        tokens, token = self._authenticator.tokens, self._authenticator.active_token_of(caller)
        with self._counted(caller.name):
            if token is None:
                yield
                return
            limit = asyncio.timeout(token.end_s - time.time())

            def revoked() -> None:
                if not limit.expired():
                    limit.reschedule(0)

            try:
                async with limit:
                    with tokens.watching(token.id, revoked):
                        yield
            except TimeoutError:
                if limit.expired():
                    raise ended(tokens.get(token.id) or token) from None
                raise

    @contextlib.contextmanager
    def _counted(self, user: str) -> Iterator[None]:
        if self._streams[user] >= self._max_streams:
            raise YarnGpuError(
                f"{user} has {self._max_streams} streams open, which is the limit "
                "(access.max_streams_per_user). Close some waits, logs, uploads or downloads.",
                reason="TOO_MANY_STREAMS",
            )
        self._streams[user] += 1
        try:
            yield
        finally:
            self._streams[user] -= 1


async def _run(handler: Callable[[Any, Any], Any], request: Any, call: _Call) -> Any:
    """Run a handler. Writing its stream here lets us end one whose client is not reading."""
    if not inspect.isasyncgen(result := handler(request, call)):
        return await _with_storage_errors(result)
    async with contextlib.aclosing(result):
        # The headers are sent first, or gRPC would send them twice if the first write is
        # interrupted.
        await call.send_initial_metadata(())
        while (response := await _with_storage_errors(anext(result, None))) is not None:
            await call.write(response)
    return None


async def _with_storage_errors(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except OSError as error:
        raise YarnGpuError(f"The scheduler's storage failed: {error}", reason="STORAGE") from error
