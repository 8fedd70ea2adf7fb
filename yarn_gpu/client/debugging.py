"""The client's side of `stacks`, and of the sessions that `exec` and `run --pty` use."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from yarn_gpu.client.client import Client
from yarn_gpu.client.transport import Retry
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.v1 import debug_pb2 as api
from yarn_gpu.v1.debug_pb2_grpc import DebugServiceStub


def stacks(
    client: Client, job_id: str, role: str = "", worker: int | None = None
) -> api.GetStacksResponse:
    """Return the stack of each rank of a running job."""
    request = api.GetStacksRequest(job_id=job_id, role=role, worker=worker)
    return client.unary(client.stub(DebugServiceStub).GetStacks, request)


def open_session(
    client: Client,
    job_id: str,
    worker: int,
    argv: Sequence[str],
    terminal: api.Terminal | None,
    role: str = "",
) -> str:
    request = api.OpenSessionRequest(
        job_id=job_id, role=role, worker=worker, argv=argv, terminal=terminal
    )
    return client.unary(client.stub(DebugServiceStub).OpenSession, request).session_id


def attach(
    client: Client,
    session_id: str,
    inputs: Iterator[api.AttachSessionRequest],
    write: Callable[[int, bytes], None],
) -> int:
    """Run the session's command, and return its exit code.

    Another thread reads `inputs`. `write` gets a file descriptor, 1 or 2, and the output for it.
    """
    requests = chain([api.AttachSessionRequest(session_id=session_id)], inputs)
    # The call is never retried, because the command must not run twice.
    call = client.stream(client.stub(DebugServiceStub).AttachSession, requests, retry=Retry.NEVER)
    with contextlib.closing(call), contextlib.suppress(UnreachableError):
        for response in call:
            if response.HasField("exit_code"):
                # Let the scheduler end the call. Hanging up would be audited as an interruption.
                with contextlib.suppress(YarnGpuError):
                    next(call, None)
                return min(response.exit_code, 255)
            write(2 if response.stderr else 1, response.stderr or response.stdout)
    raise UnreachableError(
        "The connection to the scheduler broke, which ends the command. Run it again."
    )
