"""The client's side of `exec` and `stacks`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import grpc

from yarn_gpu.client import Client
from yarn_gpu.errors import UnreachableError
from yarn_gpu.protocol.rpc.status import error_from
from yarn_gpu.v1 import debug_pb2 as api
from yarn_gpu.v1.debug_pb2_grpc import DebugServiceStub

_DEADLINE_S = 30.0


def stacks(client: Client, job_id: str) -> api.GetStacksResponse:
    """Where each rank of a running job is."""
    request = api.GetStacksRequest(job_id=job_id)
    return client.invoke(
        lambda channel, metadata: DebugServiceStub(channel).GetStacks(
            request, timeout=_DEADLINE_S, metadata=metadata
        )
    )


def open_session(
    client: Client, job_id: str, worker: int, argv: Sequence[str], terminal: api.Terminal | None
) -> str:
    request = api.OpenSessionRequest(job_id=job_id, worker=worker, argv=argv, terminal=terminal)
    return client.invoke(
        lambda channel, metadata: DebugServiceStub(channel).OpenSession(
            request, timeout=_DEADLINE_S, metadata=metadata
        )
    ).session_id


def attach(
    client: Client,
    session_id: str,
    inputs: Iterator[api.AttachSessionRequest],
    write: Callable[[int, bytes], None],
) -> int:
    """The command's exit code. Another thread takes `inputs`; `write` gets 1 or 2, and output."""
    requests = chain([api.AttachSessionRequest(session_id=session_id)], inputs)
    # Only the call's start is inside `invoke`: a command must never be tried twice.
    call = client.invoke(
        lambda channel, metadata: DebugServiceStub(channel).AttachSession(
            requests, metadata=metadata
        )
    )
    try:
        for response in call:
            if response.HasField("exit_code"):
                # Hanging up now would be audited as an interruption.
                call.code()
                return min(response.exit_code, 255)
            write(2 if response.stderr else 1, response.stderr or response.stdout)
    except grpc.RpcError as error:
        if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            raise error_from(error) from None
    finally:
        call.cancel()
    raise UnreachableError(
        "The connection to the scheduler broke, which ends the command. Run it again."
    )
