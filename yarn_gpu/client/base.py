"""The part of a client that finds its scheduler and holds the connection."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

import grpc

from yarn_gpu.client import discovery, finding
from yarn_gpu.client.reporting import LogReporter
from yarn_gpu.client.transport import RECONNECT_S, Transport, closed_error
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub

if TYPE_CHECKING:
    from yarn_gpu.client.environment_source import Reporter

Response = TypeVar("Response")


class BaseClient:
    def __init__(
        self,
        endpoint: Endpoint | None = None,
        *,
        local: bool = False,
        reconnect_s: float = RECONNECT_S,
        advice: str = "",
        revive: Callable[[], object] | None = None,
        on_lost: Callable[[], object] | None = None,
        reporter: "Reporter | None" = None,
    ) -> None:
        """With no `endpoint`, finds the scheduler as the command line does, and `local` is its
        --local. Nothing is dialled or started until a call needs it. Waits, streams and submits
        outlast a scheduler that is away for `reconnect_s`."""
        self.location = (
            discovery.Location(discovery.Kind.CLUSTER, endpoint, advice)
            if endpoint
            else discovery.locate(local=local)
        )
        self.reporter: Reporter = reporter or LogReporter()
        self._local = local
        self._reconnect_s = reconnect_s
        self._revive = revive if self.location.endpoint else finding.revive_personal
        self._on_lost = on_lost
        self._lock = threading.Lock()
        self._opened: Transport | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls in progress on other threads end with an UnreachableError. Jobs carry on."""
        with self._lock:
            self._closed = True
        if self._opened:
            self._opened.close()

    def invoke(
        self, call: Callable[[grpc.Channel, tuple[tuple[str, str], ...]], Response]
    ) -> Response:
        """Make any call that is safe to repeat, given the channel and the caller's metadata.
        Under Kerberos that is empty, and the channel adds a header to each call."""
        transport = self._transport
        return transport.retry(lambda: call(transport.channel, transport.metadata))

    def ask_patiently(
        self,
        method_on: Callable[[grpc.Channel], Callable[..., Response]],
        request: object,
        deadline: float,
    ) -> Response:
        """For a call within a wait. Once connected, it outlasts a restart as a stream does."""
        transport = self._transport
        return transport.call_patiently(method_on(transport.channel), request, deadline)

    def check_may_submit(self) -> None:
        finding.refuse_on_hadoop_host(self.location, local=self._local)

    def start_scheduler(self) -> None:
        """If it is the personal one. No other call starts one that has never run."""
        if self.location.endpoint is None and not self._closed:
            finding.personal_endpoint(self.reporter.say)

    @property
    def _stub(self) -> SchedulerServiceStub:
        return self._transport.stub

    @property
    def _transport(self) -> Transport:
        if self._opened:
            return self._opened
        if self._closed:
            raise closed_error()
        # Outside the lock, since this may wait for a scheduler to start.
        endpoint = finding.existing_endpoint(self.location, local=self._local)
        with self._lock:
            if self._closed:
                raise closed_error()
            self._opened = self._opened or Transport(
                endpoint,
                advice=self.location.advice,
                revive=self._revive,
                on_lost=self._on_lost,
                reconnect_s=self._reconnect_s,
            )
            return self._opened
