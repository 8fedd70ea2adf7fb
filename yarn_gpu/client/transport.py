"""The connection to a scheduler, and the two ways to call it: `unary` and `stream`."""

import contextlib
import enum
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, cast

import grpc

from yarn_gpu.client import scopes
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import Endpoint, open_channel
from yarn_gpu.protocol.rpc.status import error_from

Response = TypeVar("Response")
Stub = TypeVar("Stub")

RECONNECT_S = 300.0
_RETRY_S = 1.0
# A call is repeated through only this many restarts, in case it is what crashes the scheduler.
_MAX_RESTARTS = 3
_PAUSE_S = 0.1
_CLOSE_S = 0.5
_HEALTH_CHECK_TIMEOUT_S = 5.0
_CALL_TIMEOUT_S = 30.0
# A stream is reopened this often. Otherwise a host that has vanished would look like a quiet job.
_REOPEN_STREAM_S = 300.0
# Someone who is restarting the scheduler by hand has this long before the client does it.
_RESTART_AFTER_S = 5.0
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_SILENT = grpc.StatusCode.DEADLINE_EXCEEDED
_ONE_RESPONSE = (grpc.UnaryUnaryMultiCallable, grpc.StreamUnaryMultiCallable)


class Retry(enum.Enum):
    """What a call does when it loses the scheduler. All but NEVER need a call that may repeat."""

    NEVER = enum.auto()
    # Try again for a second. A stream is not tried again once its first response has come.
    BRIEFLY = enum.auto()
    # Wait for the scheduler to come back, and then give the unary call its whole timeout again.
    AFTER_RESTART = enum.auto()
    # Reconnect as often as needed until the timeout, which is that of the user's whole wait.
    UNTIL_TIMEOUT = enum.auto()


class Transport:
    """Holds the channel to one scheduler, and adds timeouts, retries and errors to its calls.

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
        self._channel: grpc.Channel | None = None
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
        if self._channel:
            # gRPC waits for every call to finish, and a call that Ctrl-C cut short never does.
            closer = threading.Thread(target=self._channel.close, daemon=True)
            closer.start()
            closer.join(_CLOSE_S)

    def stub(self, stub_type: Callable[[grpc.Channel], Stub]) -> Stub:
        """Return a service's stub, whose methods are to be given to `unary` or `stream`."""
        if stub_type not in self._stubs:
            self._stubs[stub_type] = self._while_open(lambda: stub_type(self._open_channel()))
        return cast(Stub, self._stubs[stub_type])

    def unary(
        self,
        method: Callable[..., Response],
        request: object,
        *,
        timeout_s: float = _CALL_TIMEOUT_S,
        retry: Retry = Retry.BRIEFLY,
    ) -> Response:
        """Make a call that has one response.

        For an upload, `request` is a function that returns the requests anew for each try.
        """
        try:
            if retry is Retry.NEVER:
                return self._send(method, request, timeout_s)
            if retry is Retry.AFTER_RESTART:
                # A scheduler that has never answered is not waited for.
                self._retry_briefly(lambda: None)
                for _ in range(_MAX_RESTARTS):
                    try:
                        return self._send(method, request, timeout_s)
                    except grpc.RpcError as error:
                        if error.code() == _SILENT:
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
                timeout_s = _CALL_TIMEOUT_S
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
            else:
                yield from self._retry_briefly(start)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def pause(self) -> None:
        self._closed.wait(_PAUSE_S)

    def _open_channel(self) -> grpc.Channel:
        if self._channel:
            return self._channel
        if self.is_closed:
            raise _closed_error()
        # This is outside the lock, because it may wait for a scheduler to start.
        endpoint = self._find_endpoint()
        with self._opening:
            if self.is_closed:
                raise _closed_error()
            if self._channel is None:
                self._endpoint, self._channel = endpoint, open_channel(endpoint)
            return self._channel

    def _send(self, method: Callable[..., Response], request: object, timeout_s: float) -> Response:
        """Make a call that has one response, and cancel it if one of the caller's scopes ends."""
        # Only a future can be cancelled, but it costs gRPC a thread.
        if not (scopes.any_open() and isinstance(method, _ONE_RESPONSE)):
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

    def _responses(
        self, method: Callable[..., Any], request: object, timeout_s: float
    ) -> Iterator[Any]:
        call = self._start(method, request, timeout_s)
        try:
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
        give_up, restart = math.inf, self._restart
        while True:
            try:
                if not self._has_answered:
                    self._check_health(_HEALTH_CHECK_TIMEOUT_S)
                return call()
            except grpc.RpcError as error:
                if error.code() not in _LOST:
                    raise
                give_up = min(give_up, time.monotonic() + _RETRY_S)
                if time.monotonic() >= give_up:
                    if restart is None or self.is_closed:
                        raise
                    restart()
                    # gRPC may wait a second before it connects again.
                    give_up, restart = time.monotonic() + 3 * _RETRY_S, None
                self.pause()

    def _reconnect(self, error: grpc.RpcError, deadline: float) -> None:
        """Wait until the scheduler answers again after `error`, or until the caller's deadline."""
        if error.code() not in (*_LOST, _SILENT):
            raise error_from(error) from None
        lost_at = time.monotonic()
        with self._reconnecting_alone(deadline):
            on_lost, restart = self._on_lost, self._restart
            while (left_s := deadline - time.monotonic()) > _PAUSE_S:
                try:
                    self._check_health(min(_HEALTH_CHECK_TIMEOUT_S, left_s))
                except grpc.RpcError as again:
                    cause = _cause(again)
                else:
                    return
                away_s = time.monotonic() - lost_at
                if self._closed.wait(_PAUSE_S) or away_s >= self._reconnect_s:
                    raise self._unreachable(f"{cause}, for {away_s:.0f} s") from None
                if on_lost:
                    on_lost()
                    on_lost = None
                if restart and away_s >= _RESTART_AFTER_S:
                    restart()
                    restart = None

    def _explain(self, error: grpc.RpcError) -> YarnGpuError:
        if error.code() == _SILENT:
            return self._unreachable("it did not answer in time")
        return self._unreachable(_cause(error)) if error.code() in _LOST else error_from(error)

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

    def _check_health(self, timeout_s: float) -> None:
        """Detect a frozen scheduler sooner than a real call's timeout would. Any reply will do."""
        try:
            self._send(self.stub(_health_check), b"", timeout_s)
        except grpc.RpcError as error:
            if error.code() in (*_LOST, _SILENT):
                raise
        self._has_answered = True

    def _unreachable(self, cause: str) -> UnreachableError:
        text = f"Cannot reach the scheduler at {self._endpoint.address}: {cause}. {self._advice}"
        return UnreachableError(text.rstrip())


def _health_check(channel: grpc.Channel) -> Callable[..., bytes]:
    # The method takes and returns raw bytes, which avoids importing the health service's messages.
    return channel.unary_unary("/grpc.health.v1.Health/Check")


def _closed_error() -> UnreachableError:
    return UnreachableError("The connection has been closed.")


def _cause(error: grpc.RpcError) -> str:
    """Return the part of gRPC's long message that says what is wrong."""
    details = error.details() or "the connection was lost"
    if "Connection refused" in details or "No such file" in details:
        return "nothing is listening there"
    return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ").rstrip(".")
