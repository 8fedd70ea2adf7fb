"""gRPC servers that refuse every call that is not explicitly allowed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import (
    FIXED_WINDOW,
    MESSAGE_OPTIONS,
    join_address,
    split_address,
)
from yarn_gpu.protocol.rpc.status import abort

# Takes a method's full name and a token, and returns whether the call is allowed.
TokenCheck = Callable[[str, str], bool]

_OPTIONS = (
    *MESSAGE_OPTIONS,
    *FIXED_WINDOW,
    # Otherwise a second server could bind our port and take half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    # A Kerberos ticket from Active Directory lists its user's groups, in up to 64 KiB.
    ("grpc.max_metadata_size", 96 << 10),
    ("grpc.absolute_max_metadata_size", 96 << 10),
)


@dataclass(frozen=True)
class KeyPair:
    """A TLS certificate and its private key, both as PEM text."""

    certificate: str
    key: str = field(repr=False)


def authorization_of(metadata: Any) -> tuple[str, str]:
    """Return the `authorization` header's scheme, in lower case, and its value."""
    for key, value in metadata or ():
        if key == "authorization":
            scheme, _, rest = str(value).partition(" ")
            return scheme.lower(), rest
    return "", ""


def token_of(metadata: Any) -> str:
    scheme, token = authorization_of(metadata)
    return token if scheme == "bearer" else ""


def guarded_server(guard: grpc.aio.ServerInterceptor) -> grpc.aio.Server:
    """Make a server whose every call must pass `guard`, so that no new service is left open."""
    return grpc.aio.server(interceptors=[guard], options=_OPTIONS)


def listen(server: grpc.aio.Server, address: str, keys: KeyPair | None) -> str:
    """Bind, and return the address with the port that was really taken."""
    try:
        if keys is None:
            port = server.add_insecure_port(address)
        else:
            pair = (keys.key.encode(), keys.certificate.encode())
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise YarnGpuError(
            f"Cannot listen on {address}. Check that it is an address of this machine, that "
            "nothing else uses it" + (", and that the key fits the certificate." if keys else "."),
            reason="CANNOT_LISTEN",
        ) from None
    return address if address.startswith("unix:") else join_address(split_address(address)[0], port)


class TokenGuard(grpc.aio.ServerInterceptor):
    """Refuses each call whose bearer token `allows` does not accept."""

    def __init__(self, allows: TokenCheck) -> None:
        self._allows = allows

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        token = token_of(handler_call_details.invocation_metadata)
        if self._allows(handler_call_details.method, token):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    message = "The call has no token, or one that does not allow it."
    await abort(context, YarnGpuError(message, reason="UNAUTHENTICATED"))
