"""Sends a client's calls to whichever of its schedulers is active."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grpc

from yarn_gpu.client import scopes
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import Endpoint, open_channel
from yarn_gpu.protocol.rpc.status import NOT_ACTIVE, reason_in

LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
SILENT = grpc.StatusCode.DEADLINE_EXCEEDED
# While one address is silent, the others are asked again this often.
_AGAIN_S = 0.25
# While a call is open, the other schedulers are asked this often whether one has taken over.
_WATCH_S = 1.5
_CLOSE_S = 0.5
# The health check takes and returns raw bytes, which avoids importing its messages.
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_NOT_SERVING = b"\x08\x02"


class _Refusal(grpc.RpcError):
    """A failure of our own, in the form of gRPC's."""

    def __init__(self, code: grpc.StatusCode, details: str, *, has_standby: bool = False) -> None:
        self._code, self._details, self.has_standby = code, details, has_standby

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class NoneActiveError(_Refusal):
    """No address has an active scheduler."""

    def __init__(self, failures: Mapping[str, BaseException]) -> None:
        # What each address said.
        self.causes = {address: cause_of(error) for address, error in failures.items()}
        errors = [error for error in failures.values() if isinstance(error, grpc.RpcError)]
        has_standby = any(map(is_standby, errors))
        is_silent = not has_standby and any(error.code() == SILENT for error in errors)
        code = SILENT if is_silent else grpc.StatusCode.UNAVAILABLE
        super().__init__(code, "; ".join(self.causes.values()), has_standby=has_standby)


class Method:
    """A stub's method. Each call goes to the scheduler that was last found to be active."""

    def __init__(self, router: "Router", kind: str, path: str, **codec: Any) -> None:
        self._router = router
        self._on = functools.lru_cache(1)(lambda channel: getattr(channel, kind)(path, **codec))

    def __call__(self, request: Any, **options: Any) -> Any:
        return self._router.start(lambda channel: self._on(channel)(request, **options))

    def future(self, request: Any, **options: Any) -> Any:
        return self._router.start(lambda channel: self._on(channel).future(request, **options))


class Router:
    """Stands in for a gRPC channel, and has a real one for each address. Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoints = {one.address: one for one in endpoint.each()}
        self.active = next(iter(self._endpoints))
        self.has_choice = len(self._endpoints) > 1
        self._channels: dict[str, grpc.Channel] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._open_calls: set[object] = set()
        self._is_watching = False
        self.unary_unary = functools.partial(Method, self, "unary_unary")
        self.unary_stream = functools.partial(Method, self, "unary_stream")
        self.stream_unary = functools.partial(Method, self, "stream_unary")
        self.stream_stream = functools.partial(Method, self, "stream_stream")

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            channels, self._channels = list(self._channels.values()), {}
        _close(channels).join(_CLOSE_S)

    def start(self, call: Callable[[grpc.Channel], Any], address: str = "") -> Any:
        """Make a call to an address, by default the active one. After `close`, raise ValueError."""
        with self._lock:
            if self._closed.is_set():
                raise ValueError("The channel is closed.")
            address = address or self.active
            if address not in self._channels:
                self._channels[address] = open_channel(self._endpoints[address])
            channel = self._channels[address]
        try:
            return call(channel)
        except ValueError:
            if self._closed.is_set() or self._channels.get(address) is channel:
                raise
            raise _Refusal(grpc.StatusCode.CANCELLED, "another scheduler took over") from None

    def find_active(self, timeout_s: float) -> None:
        """Ask all addresses at once, so that one which is frozen or gone costs no time."""
        self._switch_to(self._first_active(list(self._endpoints), timeout_s, _AGAIN_S))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Cancel the block's call if another scheduler takes over.

        A frozen scheduler ends no call, and nothing in the call tells it from a slow or quiet one.
        """
        with self._lock:
            self._open_calls.add(call := object())
            if self.has_choice and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._keep_watching, daemon=True).start()
        try:
            yield
        finally:
            # The garbage collector may close a stream at any point, so this must not take the lock.
            self._open_calls.discard(call)

    def _keep_watching(self) -> None:
        while not self._closed.wait(_WATCH_S):
            with self._lock:
                self._is_watching = bool(self._open_calls)
                if not self._is_watching:
                    return
            others = [address for address in self._endpoints if address != self.active]
            with contextlib.suppress(grpc.RpcError, YarnGpuError, ValueError):
                self._switch_to(self._first_active(others, 2 * _WATCH_S, math.inf))

    def _switch_to(self, address: str) -> None:
        with self._lock:
            before, self.active = self.active, address
            if before != address and before in self._channels:
                # This cancels its calls, which their callers then repeat.
                _close([self._channels.pop(before)])

    def _first_active(self, addresses: Sequence[str], timeout_s: float, again_s: float) -> str:
        deadline = time.monotonic() + timeout_s
        answered: queue.SimpleQueue[str] = queue.SimpleQueue()
        probes: dict[str, Any] = {}
        failures: dict[str, BaseException] = {}

        def ask(address: str) -> None:
            def check(channel: grpc.Channel) -> Any:
                metadata = self._endpoints[address].metadata
                method: Any = channel.unary_unary(_HEALTH_CHECK)
                return method.future(b"", timeout=timeout_s, metadata=metadata)

            probes[address] = self.start(check, address)
            probes[address].add_done_callback(lambda _: answered.put(address))

        try:
            with scopes.cancelling(lambda: answered.put("")):
                for address in addresses:
                    ask(address)
                while len(failures) < len(addresses):
                    try:
                        address = answered.get(timeout=min(again_s, timeout_s + 1))
                    except queue.Empty:
                        for address in failures.keys() - probes.keys():
                            if time.monotonic() < deadline:
                                ask(address)
                        continue
                    scopes.check()
                    if (failure := _failure_of(probes.pop(address))) is None:
                        return address
                    failures[address] = failure
        finally:
            for probe in probes.values():
                probe.cancel()
        if not any(isinstance(failure, grpc.RpcError) for failure in failures.values()):
            # The caller has no Kerberos ticket, for example.
            raise failures[addresses[0]]
        raise NoneActiveError({address: failures[address] for address in addresses})


def cause_of(error: BaseException) -> str:
    """Return the part of gRPC's long message that says what is wrong."""
    if not isinstance(error, grpc.RpcError):
        return str(error).rstrip(".")
    if error.code() == SILENT:
        return "it did not answer in time"
    details = error.details() or "the connection was lost"
    if "Connection refused" in details or "No such file" in details:
        return "nothing is listening there"
    return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ").rstrip(".")


def _failure_of(probe: Any) -> BaseException | None:
    """Return why a health check found no active scheduler. Even a refusal shows one."""
    try:
        if probe.result() != _NOT_SERVING:
            return None
        return _Refusal(grpc.StatusCode.UNAVAILABLE, "it is a standby", has_standby=True)
    except grpc.RpcError as error:
        return error if error.code() in (*LOST, SILENT) else None
    except YarnGpuError as error:
        return error


def is_standby(error: grpc.RpcError) -> bool:
    """Return whether a scheduler has answered that it is not active, and so may soon be."""
    if isinstance(error, _Refusal):
        return error.has_standby
    return bool(trailers := error.trailing_metadata()) and reason_in(trailers) in NOT_ACTIVE


def _close(channels: Sequence[grpc.Channel]) -> threading.Thread:
    """Close the channels in a thread, since gRPC waits for ever for a call that Ctrl-C cut off."""

    def close() -> None:
        for channel in channels:
            channel.close()

    closer = threading.Thread(target=close, daemon=True)
    closer.start()
    return closer
