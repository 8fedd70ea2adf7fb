"""Converts errors to and from gRPC: a standard code, a stable reason and a message for people.

The functions import `google.rpc` themselves, because it is slow to import and only errors need it.
"""

from typing import Any, NoReturn

import grpc

from yarn_gpu.errors import (
    AccessError,
    BadInputError,
    NotFoundError,
    UnreachableError,
    YarnGpuError,
)
from yarn_gpu.protocol.rpc.endpoint import MAX_MESSAGE_BYTES

_DETAILS_KEY = "grpc-status-details-bin"
# gRPC drops a reply whose trailers pass 8 KiB, and the message stands there twice, once escaped.
_MAX_MESSAGE_BYTES = 1500
# The reasons with which a scheduler says that the call should go to another one, or wait for it.
NOT_ACTIVE = ("STANDBY", "NOT_ACTIVE", "DATABASE_AWAY")
TOO_MANY_CALLS = "TOO_MANY_CALLS"
_CODES = {
    **dict.fromkeys(NOT_ACTIVE, grpc.StatusCode.UNAVAILABLE),
    "UNAUTHENTICATED": grpc.StatusCode.UNAUTHENTICATED,
    "JOB_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "QUEUE_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "SNAPSHOT_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "ATTEMPT_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "CHECKPOINT_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "CHECKPOINT_DAMAGED": grpc.StatusCode.DATA_LOSS,
    "METRICS_DAMAGED": grpc.StatusCode.DATA_LOSS,
    "OUTPUT_DAMAGED": grpc.StatusCode.DATA_LOSS,
    "OUTPUT_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "PATH_NOT_ALLOWED": grpc.StatusCode.PERMISSION_DENIED,
    "NODE_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "RANK_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "ENVIRONMENT_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "TOKEN_NOT_FOUND": grpc.StatusCode.NOT_FOUND,
    "FILE_SYSTEM_NOT_ALLOWED": grpc.StatusCode.PERMISSION_DENIED,
    "NOT_OWNER": grpc.StatusCode.PERMISSION_DENIED,
    "NOT_OPERATOR": grpc.StatusCode.PERMISSION_DENIED,
    "QUEUE_NOT_ALLOWED": grpc.StatusCode.PERMISSION_DENIED,
    "PRIORITY_NOT_ALLOWED": grpc.StatusCode.PERMISSION_DENIED,
    "TIME_LIMIT_NOT_ALLOWED": grpc.StatusCode.PERMISSION_DENIED,
    "RECEIVER_NOT_ALLOWED": grpc.StatusCode.PERMISSION_DENIED,
    "SYSTEM_ACCOUNT": grpc.StatusCode.PERMISSION_DENIED,
    "USERS_NOT_TRUSTED": grpc.StatusCode.PERMISSION_DENIED,
    TOO_MANY_CALLS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    "TOO_MANY_JOBS": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "TOO_MANY_STREAMS": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "TOO_MANY_TOKENS": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "TOO_MANY_UPLOADS": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "UNKNOWN_CALL": grpc.StatusCode.UNIMPLEMENTED,
}
_KINDS: dict[grpc.StatusCode, type[YarnGpuError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: BadInputError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.PERMISSION_DENIED: AccessError,
    grpc.StatusCode.UNAUTHENTICATED: AccessError,
}


async def abort(context: Any, error: YarnGpuError, retry_s: float = 0) -> NoReturn:
    """End a call. With `retry_s`, say that it had no effect and may be repeated after that time."""
    from google.rpc import error_details_pb2, status_pb2

    if isinstance(error, BadInputError):
        code = grpc.StatusCode.INVALID_ARGUMENT
    else:
        code = _CODES.get(error.reason, grpc.StatusCode.FAILED_PRECONDITION)
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="yarn-gpu"))
    if retry_s:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromNanoseconds(round(retry_s * 1e9))
        status.details.add().Pack(retry)
    await context.abort(code, message, ((_DETAILS_KEY, status.SerializeToString()),))
    raise AssertionError("gRPC's abort always raises")


def error_from(error: grpc.RpcError) -> YarnGpuError:
    code, message = error.code(), error.details() or ""
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return UnreachableError(message)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in message:
        return BadInputError(
            f"The request is over the limit of {MAX_MESSAGE_BYTES >> 20}MiB for one message. "
            "Move long text from the spec or the secrets into files.",
            reason="MESSAGE_TOO_LARGE",
        )
    kind = _KINDS.get(code, YarnGpuError)
    return kind(message, reason=reason_in(error.trailing_metadata()) or code.name)


def reason_in(trailers: Any) -> str:
    from google.rpc import error_details_pb2

    return str(_detail_in(trailers, error_details_pb2.ErrorInfo()).reason)


def retry_s_of(error: grpc.RpcError) -> float:
    """Return how long to wait before repeating a call that was over a limit, or else 0."""
    if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
        return 0
    from google.rpc import error_details_pb2

    retry = _detail_in(error.trailing_metadata(), error_details_pb2.RetryInfo())
    return float(retry.retry_delay.ToNanoseconds() / 1e9)


def _detail_in(trailers: Any, info: Any) -> Any:
    """Fill `info` from the status's detail of its type, if there is one."""
    from google.rpc import status_pb2

    for key, value in trailers or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    return info
