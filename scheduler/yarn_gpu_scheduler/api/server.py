"""The scheduler's one gRPC server, and the guard before it."""

from collections.abc import Callable, Iterable
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from yarn_gpu.protocol.rpc.server import guarded_server
from yarn_gpu.v1.api_pb2_grpc import add_SchedulerServiceServicer_to_server
from yarn_gpu.v1.master_pb2_grpc import add_AllocationServiceServicer_to_server
from yarn_gpu.v1.token_pb2_grpc import add_TokenServiceServicer_to_server
from yarn_gpu_scheduler.access.audit import Audit
from yarn_gpu_scheduler.access.authentication import Authenticator
from yarn_gpu_scheduler.access.guard import Guard
from yarn_gpu_scheduler.access.isolation import Isolation
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.api.checkpoints import CheckpointsApi
from yarn_gpu_scheduler.api.in_process import Direct
from yarn_gpu_scheduler.api.masters import MastersApi
from yarn_gpu_scheduler.api.nodes import NodesApi
from yarn_gpu_scheduler.api.public import PublicApi
from yarn_gpu_scheduler.api.tokens import TokensApi
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.engine.engine import Service
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.submit.submissions import Submissions

_PUBLIC_SERVICES = ("yarn_gpu.v1.SchedulerService", "yarn_gpu.v1.TokenService")


class Server:
    def __init__(
        self,
        config: Config,
        identity: Identity,
        service: Service,
        submissions: Submissions,
        checkpoints: Checkpoints,
        masters: MastersApi,
    ) -> None:
        access, state_dir = config.access, Path(config.state_dir)
        authenticator = Authenticator(access, state_dir, identity)
        self._guard = Guard(
            authenticator,
            Audit(Path(access.audit_file or state_dir / "audit.log")),
            references=References(service),
            is_master=masters.admits,
            max_streams=access.max_streams_per_user,
        )
        self.direct = Direct(self._guard, authenticator)
        self.tokens = authenticator.tokens
        self._tokens_api = TokensApi(authenticator.tokens, Isolation(config))
        self._masters = masters
        self._public = PublicApi(
            service,
            submissions,
            CheckpointsApi(service, checkpoints),
            masters.ask_worker,
            NodesApi(service, config.simulated_gpus),
        )

    @property
    def used_s(self) -> float:
        """When it was last called, by the monotonic clock."""
        return self._guard.used_s

    @used_s.setter
    def used_s(self, value: float) -> None:
        self._guard.used_s = value

    async def build(
        self, others: Iterable[Callable[[grpc.aio.Server], list[str]]]
    ) -> grpc.aio.Server:
        """Each of `others` adds public services, and returns their names. A call is open only
        once access/rules.py has a row for it."""
        real = guarded_server(self._guard)
        server = self.direct.noting(real)
        add_TokenServiceServicer_to_server(self._tokens_api, server)
        add_SchedulerServiceServicer_to_server(self._public, server)
        add_AllocationServiceServicer_to_server(self._masters, server)
        self._masters.early.add_to(server)
        names = [*_PUBLIC_SERVICES, *(name for add_to in others for name in add_to(server))]
        checker = health.aio.HealthServicer()
        for name in names:
            await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        names += [health.SERVICE_NAME, reflection.SERVICE_NAME]
        # It looks at the class of the server that it is given.
        reflection.enable_server_reflection(names, real)
        return real
