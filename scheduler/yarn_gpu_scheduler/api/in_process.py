"""Calls the gRPC server's handlers from within the process, through the same guard."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, NoReturn, cast

import grpc
from google.protobuf.message import Message

from yarn_gpu.protocol.rpc.status import reason_in
from yarn_gpu_scheduler.access.authentication import Authenticator, Caller
from yarn_gpu_scheduler.access.guard import Guard

Write = Callable[[Message], Awaitable[None]]


class RefusedError(Exception):
    """A refused call. It is not a YarnGpuError, or the guard would catch and convert it again."""

    def __init__(self, code: grpc.StatusCode, reason: str, message: str) -> None:
        super().__init__(message)
        self.code, self.reason = code, reason


class _Details(NamedTuple):
    method: str
    invocation_metadata: tuple[()] = ()


class _Context:
    """The part of gRPC's servicer context that our handlers use."""

    def __init__(self, peer: str, write: Write | None = None) -> None:
        self._peer, self.write = peer, write

    def peer(self) -> str:
        return self._peer

    async def send_initial_metadata(self, _metadata: object) -> None:
        pass

    async def abort(self, code: grpc.StatusCode, details: str = "", trailers: Any = ()) -> NoReturn:
        raise RefusedError(code, reason_in(trailers) or code.name, details)


class InProcessChannel:
    """Lets the dashboard make RPCs without a socket. Services are added to it as to a server."""

    def __init__(self, guard: Guard, authenticator: Authenticator) -> None:
        self.authenticator = authenticator
        self.services: list[Any] = []
        self._guard = guard

    def add_generic_rpc_handlers(self, services: Iterable[Any]) -> None:
        self.services.extend(services)

    def add_registered_method_handlers(self, _service: str, _handlers: object) -> None:
        """gRPC's generated code registers each handler twice, and we need only the first."""

    async def call(
        self,
        method: str,
        request: Message,
        caller: Caller,
        peer: str,
        write: Write | None = None,
        *,
        limited: bool = True,
    ) -> Any:
        """Make a call, and pass a stream's responses to `write`. A refusal raises RefusedError.

        Pass `limited=False` for a call that is made on behalf of one that has already been counted.
        """
        handlers = (service.service(_Details(method)) for service in self.services)
        if (handler := next(filter(None, handlers), None)) is None:
            raise RefusedError(grpc.StatusCode.UNIMPLEMENTED, "UNKNOWN_CALL", f"No call {method}.")
        guarded = self._guard.guarded(method, caller, handler, limited=limited)
        return await (guarded.unary_unary or guarded.unary_stream)(request, _Context(peer, write))

    async def audit_refusal(self, method: str, peer: str) -> None:
        """Have the guard audit a request without credentials, as it would a gRPC call."""
        refusal = await self._guard.intercept_service(cast(Any, None), cast(Any, _Details(method)))
        with contextlib.suppress(RefusedError):
            await refusal.stream_stream(None, _Context(peer))
