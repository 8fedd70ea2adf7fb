"""The scheduler's one gRPC server, with the guard in front of it."""

from collections.abc import Callable, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from yarn_gpu.protocol.rpc.server import guarded_server
from yarn_gpu_scheduler.access.guard import Guard
from yarn_gpu_scheduler.api.in_process import InProcessChannel


class Servicer:
    """One gRPC service. Each of its methods is taken from the first of `parts` that has it."""

    def __init__(
        self, add_to_server: Callable[[Any, Any], None], *parts: object, is_public: bool = True
    ) -> None:
        self.add_to_server = add_to_server
        # Health checks and reflection list only the public services.
        self.is_public = is_public
        self._parts = parts

    def __getattr__(self, method: str) -> Any:
        for part in self._parts:
            if hasattr(part, method):
                return getattr(part, method)
        raise AttributeError(f"No servicer implements {method}.")


async def build_server(
    guard: Guard, channel: InProcessChannel, servicers: Iterable[Servicer]
) -> grpc.aio.Server:
    """Create the server. The guard refuses a call until access/rules.py has a row for it."""
    server, checker, public = guarded_server(guard), health.aio.HealthServicer(), []
    for servicer in servicers:
        servicer.add_to_server(servicer, server)
        servicer.add_to_server(servicer, channel)
        if servicer.is_public:
            public.append(name := channel.services[-1].service_name())
            await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    listed = [*public, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)
    return server
