"""Checks a job's `runtime` with the scheduler, and uploads its environment."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from yarn_gpu.client import RECONNECT_S, Client, scopes
from yarn_gpu.client.environment_source import Source
from yarn_gpu.client.reporting import Reporter
from yarn_gpu.client.transport import RECONNECTING, Retry
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.spec import JobSpec, Runtime
from yarn_gpu.spec.wire import to_proto
from yarn_gpu.v1 import runtime_pb2 as wire
from yarn_gpu.v1 import spec_pb2
from yarn_gpu.v1.runtime_pb2_grpc import RuntimeServiceStub

_CHECK_TIMEOUT_S = 120.0
_PIECE_BYTES = 1 << 20
# These two calls may have to wait while the scheduler stores an earlier upload.
_STATE_TIMEOUT_S = 3600.0
_UPLOAD_TIMEOUT_S = 86400.0
_PAUSE_S = 0.5
_SLOW_TO_STORE_BYTES = 256 << 20


class Shipment:
    """One job's runtime on its way to the scheduler. The constructor runs the local checks."""

    def __init__(self, spec: JobSpec, kept: Runtime | None, reporter: Reporter) -> None:
        """`kept` is the runtime of a job that is resumed with the environment that it has."""
        assert spec.runtime
        self._spec = spec
        self._reporter = reporter
        self._runtime = spec.runtime if kept else replace(spec.runtime, environment_id=None)
        self._is_new = spec.runtime != kept
        self._node_python = ""
        self._source = None
        if self._runtime.local_source and not self._runtime.environment_id:
            self._source = Source(self._runtime, Path(spec.workdir), reporter)

    def check(self, client: Client, timeout_s: float = _CHECK_TIMEOUT_S) -> None:
        runtime = to_proto(self._runtime, spec_pb2.Runtime)
        request = wire.CheckRuntimeRequest(runtime=runtime, waits=bool(self._spec.after))
        method = client.stub(RuntimeServiceStub).CheckRuntime
        nodes = client.unary(method, request, timeout_s=timeout_s)
        if nodes.environment_id and not self._runtime.environment_id:
            self._runtime = replace(self._runtime, environment_id=nodes.environment_id)
        self._node_python = nodes.node_python
        if self._source and not self._runtime.image:
            self._source.check_platform(nodes.node_platform)

    def send(self, client: Client) -> JobSpec:
        """Upload the environment if the scheduler lacks it, and return the spec to submit."""
        # The check uses the caller's rights, so an unchanged runtime skips it: an operator may be
        # resuming another user's job.
        if self._is_new or self._source:
            self.check(client)
        runtime = self._runtime
        if runtime.environment_id and runtime.local_source:
            # This call makes a scheduler that was restored from a backup find the environment.
            with contextlib.suppress(YarnGpuError):
                state_of(client, runtime.environment_id)
        elif self._source:
            environment_id = self._source.ship(
                lambda known: state_of(client, known).complete,
                lambda new, archive: _upload(client, new, archive, self._reporter),
                self._node_python,
            )
            runtime = replace(runtime, environment_id=environment_id)
        return replace(self._spec, runtime=runtime)


def state_of(client: Client, environment_id: str) -> wire.GetEnvironmentResponse:
    request = wire.GetEnvironmentRequest(environment_id=environment_id)
    method = client.stub(RuntimeServiceStub).GetEnvironment
    return client.unary(method, request, timeout_s=_STATE_TIMEOUT_S)


def _upload(client: Client, environment_id: str, archive: Path, reporter: Reporter) -> None:
    """Upload the bytes that the scheduler lacks, and continue after the scheduler's restart."""
    received, give_up_s = -1, 0.0

    def send(file: BinaryIO, **call_options: Any) -> None:
        """Make the call as a stub's method would, and show its progress."""
        size = os.fstat(file.fileno()).st_size
        with reporter.count("Uploading", size, received) as sent:
            over = threading.Event()
            pieces = _pieces(file, environment_id, received, size, sent, over)
            call = client.stub(RuntimeServiceStub).UploadEnvironment.future(pieces, **call_options)
            call.add_done_callback(lambda _: over.set())
            with scopes.cancelling(call.cancel):
                over.wait()
                if call.done():
                    call.result()
        if size >= _SLOW_TO_STORE_BYTES:
            reporter.say("The scheduler is checking and storing it.")
        with scopes.cancelling(call.cancel):
            call.result()

    with archive.open("rb") as file:
        lost = False
        while True:
            try:
                state = state_of(client, environment_id)
                if state.complete:
                    return
                if state.received_bytes > received:
                    give_up_s, lost = time.monotonic() + RECONNECT_S, False
                received = state.received_bytes
                # A scheduler that has taken over may lack what the last one received.
                client.unary(send, file, timeout_s=_UPLOAD_TIMEOUT_S, retry=Retry.NEVER)
                return
            except UnreachableError as error:
                if time.monotonic() >= give_up_s:
                    raise UnreachableError(
                        f"{error}\nSubmit again, and the upload goes on from where it stopped."
                    ) from None
                if not lost:
                    reporter.say(RECONNECTING)
                lost = True
                time.sleep(_PAUSE_S)


def _pieces(
    file: BinaryIO,
    environment_id: str,
    offset: int,
    size: int,
    sent: Callable[[int], None],
    over: threading.Event,
) -> Iterator[wire.UploadEnvironmentRequest]:
    """Yield at least one request, because a complete upload may still have to be stored."""
    while True:
        # Each try has its own offset, because gRPC may still be reading for the previous try.
        data = os.pread(file.fileno(), _PIECE_BYTES, offset)
        yield wire.UploadEnvironmentRequest(
            environment_id=environment_id, size_bytes=size, offset=offset, data=data
        )
        sent(len(data))
        offset += len(data)
        if offset >= size or not data:
            over.set()
            return
