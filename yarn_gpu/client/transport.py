"""One channel to a scheduler, with deadlines, safe retries and streams that outlive its restart."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from yarn_gpu.client import scopes
from yarn_gpu.client.channel import scoped
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import Endpoint, open_channel
from yarn_gpu.protocol.rpc.status import error_from
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub

Response = TypeVar("Response")

RECONNECT_S = 300.0
_RETRY_S = 1.0
# Bounded, in case it is the call that brings the scheduler down.
_RESTARTS = 3
_PAUSE_S = 0.1
_CLOSE_S = 0.5
_GREETING_DEADLINE_S = 5.0
_CALL_DEADLINE_S = 30.0
# A stream is reopened this often, or a host that vanished would look like a quiet job.
_STREAM_DEADLINE_S = 300.0
# Long enough for someone who is restarting the scheduler by hand to get there first.
_REVIVE_AFTER_S = 5.0
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_SILENT = grpc.StatusCode.DEADLINE_EXCEEDED


class Transport:
    """Threads may share it.

    `advice` ends the message of an UnreachableError. `revive` starts a scheduler that has gone.
    `on_lost` hears that a stream or a submit broke, which is then tried again for `reconnect_s`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        advice: str,
        revive: Callable[[], object] | None,
        on_lost: Callable[[], object] | None,
        reconnect_s: float,
    ) -> None:
        self._address = endpoint.address
        self.metadata = endpoint.metadata
        self._advice = advice
        self._revive = revive
        self._on_lost = on_lost
        self._reconnect_s = reconnect_s
        self.channel = scoped(open_channel(endpoint))
        self.stub = SchedulerServiceStub(self.channel)
        # Raw bytes in and out, which spares the import of the health service's messages.
        self._check: Callable[..., bytes] = self.channel.unary_unary("/grpc.health.v1.Health/Check")
        self._greeted = False
        self._closed = threading.Event()
        self._reconnecting = threading.Lock()

    def close(self) -> None:
        self._closed.set()
        # gRPC waits for every call to be finished off, and one that Ctrl-C cut short never is.
        closer = threading.Thread(target=self.channel.close, daemon=True)
        closer.start()
        closer.join(_CLOSE_S)

    def call(
        self, method: Callable[..., Response], request: object, timeout_s: float = _CALL_DEADLINE_S
    ) -> Response:
        return self.retry(lambda: method(request, timeout=timeout_s, metadata=self.metadata))

    def call_once(
        self, method: Callable[..., Response], request: object, timeout_s: float
    ) -> Response:
        try:
            return method(request, timeout=timeout_s, metadata=self.metadata)
        except grpc.RpcError as error:
            raise self.explain(error) from None

    def call_patiently(
        self, method: Callable[..., Response], request: object, deadline: float
    ) -> Response:
        """For the start of a stream: as patient as the stream would be, if we were connected."""
        while self._greeted and time.monotonic() < deadline:
            try:
                return self.open(method, request, deadline)
            except grpc.RpcError as error:
                self.recover(error, deadline)
            self.pause()
        return self.call(method, request)

    def open(self, method: Callable[..., Response], request: object, deadline: float) -> Response:
        timeout_s = min(_STREAM_DEADLINE_S, deadline - time.monotonic())
        return self._while_open(lambda: method(request, timeout=timeout_s, metadata=self.metadata))

    def insist(self, call: Callable[[], Response]) -> Response:
        """Once the scheduler has answered, wait out its restart as a stream would."""
        self.retry(lambda: None)
        for _ in range(_RESTARTS):
            try:
                return self._while_open(call)
            except grpc.RpcError as error:
                if error.code() == _SILENT:
                    raise self.explain(error) from None
                self.recover(error, math.inf)
        return self.retry(call)

    def retry(self, call: Callable[[], Response]) -> Response:
        give_up, revive = math.inf, self._revive
        while True:
            try:
                if not self._greeted:
                    self._greet(_GREETING_DEADLINE_S)
                return self._while_open(call)
            except grpc.RpcError as error:
                if error.code() not in _LOST:
                    raise self.explain(error) from None
                give_up = min(give_up, time.monotonic() + _RETRY_S)
                if time.monotonic() >= give_up:
                    if revive is None or self._closed.is_set():
                        raise self.explain(error) from None
                    revive()
                    # gRPC may wait a second before it dials again.
                    give_up, revive = time.monotonic() + 3 * _RETRY_S, None
                self.pause()

    def recover(self, error: grpc.RpcError, deadline: float) -> None:
        """Return when a broken stream is worth opening again, or at the caller's `deadline`."""
        if error.code() not in (*_LOST, _SILENT):
            raise error_from(error) from None
        lost_at = time.monotonic()
        with self._turn(deadline):
            on_lost, revive = self._on_lost, self._revive
            while (left_s := deadline - time.monotonic()) > _PAUSE_S:
                try:
                    self._greet(min(_GREETING_DEADLINE_S, left_s))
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
                if revive and away_s >= _REVIVE_AFTER_S:
                    revive()
                    revive = None

    def pause(self) -> None:
        self._closed.wait(_PAUSE_S)

    def explain(self, error: grpc.RpcError) -> YarnGpuError:
        if error.code() == _SILENT:
            return self._unreachable("it did not answer in time")
        return self._unreachable(_cause(error)) if error.code() in _LOST else error_from(error)

    @contextlib.contextmanager
    def _turn(self, deadline: float) -> Iterator[None]:
        """Streams break together. One of them reports it and revives the scheduler, and the others
        wait for that one, each until its own deadline."""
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
            if self._closed.is_set():
                raise closed_error() from None
            raise

    def _greet(self, timeout_s: float) -> None:
        """Find a frozen scheduler sooner than a real call's deadline would. Any reply will do."""
        try:
            self._while_open(lambda: self._check(b"", timeout=timeout_s, metadata=self.metadata))
        except grpc.RpcError as error:
            if error.code() in (*_LOST, _SILENT):
                raise
        self._greeted = True

    def _unreachable(self, cause: str) -> UnreachableError:
        return UnreachableError(
            f"Cannot reach the scheduler at {self._address}: {cause}. {self._advice}".rstrip()
        )


def closed_error() -> UnreachableError:
    return UnreachableError("The connection has been closed.")


def _cause(error: grpc.RpcError) -> str:
    """The part of gRPC's long account that says what is wrong."""
    details = error.details() or "the connection was lost"
    if "Connection refused" in details or "No such file" in details:
        return "nothing is listening there"
    return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ").rstrip(".")
