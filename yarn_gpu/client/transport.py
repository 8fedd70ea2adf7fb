"""The connection to a scheduler, and the two ways to call it: `unary` and `stream`."""

import contextlib
import enum
import itertools
import math
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, cast

import grpc

from yarn_gpu.client import scopes
from yarn_gpu.client.router import (
    LOST,
    SILENT,
    Method,
    NoneActiveError,
    Router,
    cause_of,
    is_standby,
)
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.protocol.rpc.status import error_from, retry_s_of

Response = TypeVar("Response")
Stub = TypeVar("Stub")

CALL_TIMEOUT_S = 30.0
RECONNECT_S = 300.0
RECONNECTING = f"Lost the scheduler. Trying again for {RECONNECT_S:g} s."
_RETRY_S = 1.0
# A call is repeated through only this many restarts, in case it is what crashes the scheduler.
_MAX_RESTARTS = 3
_PAUSE_S = 0.1
_HEALTH_CHECK_TIMEOUT_S = 5.0
# A stream is reopened this often. Otherwise a host that has vanished would look like a quiet job.
_REOPEN_STREAM_S = 300.0
# Someone who is restarting the scheduler by hand has this long before the client does it.
_RESTART_AFTER_S = 5.0
# Every call waits this long for a standby to take over.
_TAKEOVER_S = 30.0
# A standby that is taking over answers nothing while it reads the journal.
_LOADING_S = 10.0
# All clients ask the standby during a takeover, and must not slow that down.
_STANDBY_PAUSE_S = 0.25


class Retry(enum.Enum):
    """What a call does when it loses the scheduler. All but NEVER need a call that may repeat."""

    NEVER = enum.auto()
    # Try again for a second, or for longer while a standby takes over. A stream is not tried again
    # once its first response has come.
    BRIEFLY = enum.auto()
    # Wait for the scheduler to come back, and then give the call its whole timeout again. A stream
    # must then begin with the same responses, which are skipped.
    AFTER_RESTART = enum.auto()
    # Reconnect as often as needed until the timeout, which is that of the user's whole wait.
    UNTIL_TIMEOUT = enum.auto()


class Transport:
    """Adds timeouts, retries and errors to the calls to a scheduler and its standbys.

    Threads may share it. It calls `find_endpoint` when the first stub is needed, `restart` to start
    a scheduler that has gone, and `on_lost` when it begins to reconnect, which it does for at most
    `reconnect_s`. `advice` ends the message of an UnreachableError.
    """

    def __init__(
        self,
        find_endpoint: Callable[[], Endpoint],
        *,
        advice: str,
        restart: Callable[[], object] | None,
        on_lost: Callable[[], object] | None,
        reconnect_s: float,
    ) -> None:
        self._find_endpoint = find_endpoint
        self._advice = advice
        self._restart = restart
        self._on_lost = on_lost
        self._reconnect_s = reconnect_s
        self._endpoint = Endpoint("")
        self._router: Router | None = None
        self._stubs: dict[object, Any] = {}
        self._has_answered = False
        self._closed = threading.Event()
        self._opening = threading.Lock()
        self._reconnecting = threading.Lock()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        with self._opening:
            self._closed.set()
        if self._router:
            self._router.close()

    def stub(self, stub_type: Callable[[grpc.Channel], Stub]) -> Stub:
        """Return a service's stub, whose methods are to be given to `unary` or `stream`."""
        if stub_type not in self._stubs:
            self._stubs[stub_type] = stub_type(cast(grpc.Channel, self._open_router()))
        return cast(Stub, self._stubs[stub_type])

    def unary(
        self,
        method: Callable[..., Response],
        request: object,
        *,
        timeout_s: float = CALL_TIMEOUT_S,
        retry: Retry = Retry.BRIEFLY,
    ) -> Response:
        """Make a call that has one response.

        For an upload, `request` is a function that returns the requests anew for each try.
        """
        try:
            if retry is Retry.NEVER:
                if self._open_router().has_choice and not self._has_answered:
                    self._find_active(min(timeout_s, _HEALTH_CHECK_TIMEOUT_S))
                return self._send(method, request, timeout_s)
            if retry is Retry.AFTER_RESTART:
                # A scheduler that has never answered is not waited for.
                self._retry_briefly(lambda: None)
                for _ in range(_MAX_RESTARTS):
                    try:
                        return self._send(method, request, timeout_s)
                    except grpc.RpcError as error:
                        if error.code() == SILENT:
                            raise
                        self._reconnect(error, math.inf)
            if retry is Retry.UNTIL_TIMEOUT:
                deadline = time.monotonic() + timeout_s
                while self._has_answered and (left_s := deadline - time.monotonic()) > 0:
                    try:
                        return self._send(method, request, min(left_s, _REOPEN_STREAM_S))
                    except grpc.RpcError as error:
                        self._reconnect(error, deadline)
                    self.pause()
                # Even a wait of 0 seconds gets one answer.
                timeout_s = CALL_TIMEOUT_S
            return self._retry_briefly(lambda: self._send(method, request, timeout_s))
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def stream(
        self,
        method: Callable[..., Iterator[Response]],
        request: object,
        *,
        timeout_s: float = math.inf,
        retry: Retry = Retry.BRIEFLY,
    ) -> Generator[Response, None, None]:
        """Yield the responses of a streaming call.

        With UNTIL_TIMEOUT, the stream ends quietly at the timeout. Until then a broken stream is
        reopened with `request` as it then is, so the caller can keep a cursor in it.
        """

        def start() -> Iterator[Response]:
            responses = self._responses(method, request, timeout_s)
            return itertools.chain(list(itertools.islice(responses, 1)), responses)

        try:
            if retry is Retry.UNTIL_TIMEOUT:
                deadline = time.monotonic() + timeout_s
                while (left_s := deadline - time.monotonic()) > 0:
                    try:
                        yield from self._responses(method, request, min(left_s, _REOPEN_STREAM_S))
                        return
                    except grpc.RpcError as error:
                        self._reconnect(error, deadline)
                    self.pause()
            elif retry is Retry.NEVER:
                yield from self._responses(method, request, timeout_s)
            elif retry is Retry.AFTER_RESTART:
                yield from self._resuming(lambda: self._retry_briefly(start))
            else:
                yield from self._retry_briefly(start)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def pause(self) -> None:
        self._closed.wait(_PAUSE_S)

    def _resuming(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Reopen a broken stream, and skip what was yielded if it is the same as before."""
        count = checksum = 0
        for restarts_left in range(_MAX_RESTARTS, -1, -1):
            responses, again = start(), 0
            try:
                for response in itertools.islice(responses, count):
                    again = _checksum(response, again)
                if again != checksum:
                    raise UnreachableError(
                        "The connection to the scheduler broke, and what it was sending has "
                        "changed since. Try again."
                    )
                for response in responses:
                    count, checksum = count + 1, _checksum(response, checksum)
                    yield response
                return
            except grpc.RpcError as error:
                if error.code() == SILENT or not restarts_left:
                    raise
                self._reconnect(error, math.inf)

    def _open_router(self) -> Router:
        if self._router:
            return self._router
        if self.is_closed:
            raise _closed_error()
        # This is outside the lock, because it may wait for a scheduler to start.
        endpoint = self._find_endpoint()
        with self._opening:
            if self.is_closed:
                raise _closed_error()
            if self._router is None:
                self._endpoint, self._router = endpoint, Router(endpoint)
            return self._router

    def _send(self, method: Callable[..., Response], request: object, timeout_s: float) -> Response:
        began = time.monotonic()
        while True:
            try:
                return self._send_once(method, request, timeout_s)
            except grpc.RpcError as error:
                self._wait_for_turn(error, began, timeout_s)

    def _responses(
        self, method: Callable[..., Any], request: object, timeout_s: float
    ) -> Iterator[Any]:
        began = time.monotonic()
        while True:
            try:
                yield from self._responses_once(method, request, timeout_s)
                return
            except grpc.RpcError as error:
                self._wait_for_turn(error, began, timeout_s)

    def _wait_for_turn(self, error: grpc.RpcError, began: float, timeout_s: float) -> None:
        """Wait if the call was over its user's limit, and so had no effect. Otherwise raise."""
        retry_s = retry_s_of(error)
        if not retry_s or time.monotonic() - began > max(timeout_s, CALL_TIMEOUT_S):
            raise error
        self._closed.wait(min(retry_s, _RETRY_S))

    def _send_once(
        self, method: Callable[..., Response], request: object, timeout_s: float
    ) -> Response:
        """Make a call that has one response, and cancel it if one of the caller's scopes ends."""
        with self._open_router().watching():
            # Only a future can be cancelled, but it costs gRPC a thread.
            if not (scopes.any_open() and isinstance(method, Method)):
                return self._start(method, request, timeout_s)
            call = self._start(method.future, request, timeout_s)
            with scopes.cancelling(call.cancel):
                return cast(Response, call.result())

    def _start(
        self, method: Callable[..., Response], request: object, timeout_s: float
    ) -> Response:
        scopes.check()
        sent = request() if callable(request) else request
        timeout = None if timeout_s == math.inf else timeout_s
        # Under Kerberos the metadata is empty, and the channel adds a header to each call.
        metadata = self._endpoint.metadata
        return self._while_open(lambda: method(sent, timeout=timeout, metadata=metadata))

    def _responses_once(
        self, method: Callable[..., Any], request: object, timeout_s: float
    ) -> Iterator[Any]:
        call = self._start(method, request, timeout_s)
        try:
            with self._open_router().watching():
                while True:
                    # Each wait looks up the scopes again, because a stream may outlive one.
                    with scopes.cancelling(call.cancel):
                        response = next(call, None)
                    if response is None:
                        return
                    yield response
        finally:
            call.cancel()

    def _retry_briefly(self, call: Callable[[], Response]) -> Response:
        lost_at, patience_s, restart = math.inf, 0.0, self._restart
        while True:
            try:
                if not self._has_answered or lost_at < math.inf:
                    self._find_active(_HEALTH_CHECK_TIMEOUT_S)
                return call()
            except grpc.RpcError as error:
                if error.code() not in LOST and not isinstance(error, NoneActiveError):
                    raise
                lost_at = min(lost_at, time.monotonic())
                patience_s = max(patience_s, self._patience_s(error))
                if time.monotonic() >= lost_at + patience_s:
                    if restart is None or self.is_closed or error.code() == SILENT:
                        raise
                    restart()
                    # gRPC may wait a second before it connects again.
                    lost_at, patience_s, restart = time.monotonic(), 3 * _RETRY_S, None
                self._closed.wait(_pause_s(error))

    def _patience_s(self, error: grpc.RpcError) -> float:
        """Return how long to go on trying. A client that knows only a standby does not wait."""
        has_choice = self._open_router().has_choice
        if is_standby(error) and (has_choice or self._has_answered):
            return min(_TAKEOVER_S, self._reconnect_s)
        if has_choice:
            return min(_LOADING_S, self._reconnect_s)
        return 0 if error.code() == SILENT else _RETRY_S

    def _reconnect(self, error: grpc.RpcError, deadline: float) -> None:
        """Wait until the scheduler answers again after `error`, or until the caller's deadline."""
        if error.code() not in (*LOST, SILENT):
            raise error_from(error) from None
        lost_at = time.monotonic()
        with self._reconnecting_alone(deadline):
            on_lost, restart = self._on_lost, self._restart
            while (left_s := deadline - time.monotonic()) > _PAUSE_S:
                try:
                    self._find_active(min(_HEALTH_CHECK_TIMEOUT_S, left_s))
                except grpc.RpcError as again:
                    error = again
                else:
                    return
                away_s = time.monotonic() - lost_at
                if self._closed.wait(_pause_s(error)) or away_s >= self._reconnect_s:
                    raise self._unreachable(error, f", for {away_s:.0f} s") from None
                if on_lost:
                    on_lost()
                    on_lost = None
                if restart and away_s >= _RESTART_AFTER_S:
                    restart()
                    restart = None

    def _explain(self, error: grpc.RpcError) -> YarnGpuError:
        return self._unreachable(error) if error.code() in (*LOST, SILENT) else error_from(error)

    @contextlib.contextmanager
    def _reconnecting_alone(self, deadline: float) -> Iterator[None]:
        """Let one thread at a time reconnect, because all the streams break together.

        The first thread reports the loss and restarts the scheduler. Each of the others waits for
        it until its own deadline.
        """
        while not (held := self._reconnecting.acquire(timeout=_PAUSE_S)):
            scopes.check()
            if time.monotonic() >= deadline:
                break
        try:
            yield
        finally:
            if held:
                self._reconnecting.release()

    def _while_open(self, call: Callable[[], Response]) -> Response:
        try:
            return call()
        except ValueError:
            if self.is_closed:
                raise _closed_error() from None
            raise

    def _find_active(self, timeout_s: float) -> None:
        """Find the active scheduler. This detects a frozen one sooner than a real call would."""
        scopes.check()
        self._while_open(lambda: self._open_router().find_active(timeout_s))
        self._has_answered = True

    def _unreachable(self, error: grpc.RpcError, away: str = "") -> UnreachableError:
        if isinstance(error, NoneActiveError) and len(error.causes) > 1:
            causes = "".join(f"  {address}: {cause}\n" for address, cause in error.causes.items())
            text = f"Cannot reach an active scheduler{away}:\n{causes}"
        else:
            address = self._router.active if self._router else ""
            text = f"Cannot reach the scheduler at {address}: {cause_of(error)}{away}. "
        return UnreachableError(f"{text}{self._advice}".rstrip())


def _pause_s(error: grpc.RpcError) -> float:
    return _STANDBY_PAUSE_S if is_standby(error) else _PAUSE_S


def _checksum(response: Any, before: int) -> int:
    return zlib.crc32(response.SerializeToString(deterministic=True), before)


def _closed_error() -> UnreachableError:
    return UnreachableError("The connection has been closed.")
