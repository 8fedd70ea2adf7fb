"""A scheduler that has done the slow part of its start-up, and waits for the lease."""

import asyncio
import contextlib
import importlib.metadata
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from grpc_health.v1 import health_pb2

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.rpc.server import guarded_server
from yarn_gpu.protocol.rpc.status import abort
from yarn_gpu_scheduler.access.kerberos import Acceptor
from yarn_gpu_scheduler.api.server import ClientFiles, bind
from yarn_gpu_scheduler.backends.backend import Backend
from yarn_gpu_scheduler.config import agreement
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.operations.health import Health
from yarn_gpu_scheduler.operations.queues import Reloader
from yarn_gpu_scheduler.operations.scrapes import serve_metrics
from yarn_gpu_scheduler.operations.stored_state import hand_in_audit_log
from yarn_gpu_scheduler.server.lease_keeper import LeaseKeeper
from yarn_gpu_scheduler.server.stepping_down import SteppingDownHost
from yarn_gpu_scheduler.state.dashboard_address import listen_address
from yarn_gpu_scheduler.state.database.errors import DatabaseAwayError
from yarn_gpu_scheduler.state.failover_status import FailoverStatus
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import StateStore, open_store
from yarn_gpu_scheduler.web.standby_page import open_standby_page

Result = TypeVar("Result")

_log = logging.getLogger(__name__)
_POLL_S = 0.2
_RETRY_S = 1.0
# Each try of Hadoop may start a JVM.
_SLOW_RETRY_S = 5.0
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"


class Term(NamedTuple):
    """The parts that a standby has prepared, which it serves with once it has the lease."""

    store: StateStore
    lease_keeper: LeaseKeeper
    backend: Backend
    # The identity for which the backend was made. A restore may have replaced it since.
    identity: Identity


class Standby:
    """Prepares for a takeover, and meanwhile tells every caller where the active scheduler is."""

    def __init__(
        self,
        config: Config,
        host: SteppingDownHost,
        reloader: Reloader,
        new_backend: Callable[[Identity], Backend],
        *,
        has_served: bool,
    ) -> None:
        self._config, self._host, self._reloader = config, host, reloader
        self._new_backend, self._has_served = new_backend, has_served
        self._lease_keeper: LeaseKeeper | None = None

    async def wait(self, kept: contextlib.ExitStack, on_ready: Callable[[], None]) -> Term | None:
        """Wait for the lease, or return None when told to stop. `kept` closes the term's parts."""
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as ports:
            waiting = asyncio.create_task(self._wait(kept, ports, on_ready))
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, waiting.cancel)
            loop.add_signal_handler(signal.SIGHUP, self._reloader.reload)
            await asyncio.wait([waiting])
            return None if waiting.cancelled() else waiting.result()

    def _status(self) -> FailoverStatus:
        if self._lease_keeper is None:
            return FailoverStatus(database_problem="It has not answered yet.")
        return self._lease_keeper.status()

    async def _wait(
        self,
        kept: contextlib.ExitStack,
        ports: contextlib.AsyncExitStack,
        on_ready: Callable[[], None],
    ) -> Term:
        config = self._config
        if config.monitoring.listen:
            scrapes = await serve_metrics(config.monitoring.listen, Health(self._status))
            ports.callback(scrapes.close)
        store = await self._retry(lambda: kept.enter_context(open_store(config, self._host)))
        identity = await self._retry(store.identity)
        if backup_s := await self._retry(store.journal.last_restore.backup_s):
            await self._retry(lambda: hand_in_audit_log(config, backup_s))
        me = await self._open_ports(ports, identity)
        self._lease_keeper = lease_keeper = LeaseKeeper(config, store, self._host, me)
        await in_thread(lease_keeper.start)
        _check_agreement(lease_keeper)
        # A local backend finds the running masters when it is made, so it is made at the takeover.
        backend = await self._prepare_backend(kept, identity) if config.backend == "yarn" else None
        kept.callback(lease_keeper.close)
        await in_thread(lease_keeper.join)
        if not await in_thread(lease_keeper.try_to_lead):
            files = ClientFiles(config, identity)
            files.write(lease_keeper.endpoint())
            _log.info("Standing by at %s. %s", me.address, lease_keeper.status().describe())
            on_ready()
            while not await in_thread(lease_keeper.try_to_lead):
                _check_agreement(lease_keeper)
                files.write(lease_keeper.endpoint())
                await asyncio.sleep(_POLL_S)
        backend = backend or await self._prepare_backend(kept, identity)
        return Term(store, lease_keeper, backend, identity)

    async def _open_ports(
        self, ports: contextlib.AsyncExitStack, identity: Identity
    ) -> SchedulerInfo:
        config, dashboard_url = self._config, ""
        if config.access.principal:
            # A keytab that does not work must show now, and not at the takeover.
            Acceptor(config.access, Path(config.state_dir))
        server = guarded_server(_Refusals(self._status))
        own = bind(server, config, identity)
        await server.start()
        ports.push_async_callback(server.stop, None)
        if listen_address(config):
            page = await open_standby_page(config, identity, self._status)
            ports.push_async_callback(page.close)
            dashboard_url = page.url
        return SchedulerInfo(
            name=f"{own.address} ({socket.gethostname()}:{config.state_dir})",
            address=own.address,
            dashboard_url=dashboard_url,
            version=importlib.metadata.version("yarn-gpu"),
            certificate=own.certificate,
            principal=own.principal,
        )

    async def _prepare_backend(self, kept: contextlib.ExitStack, identity: Identity) -> Backend:
        backend = await self._retry(lambda: self._new_backend(identity))
        return kept.enter_context(contextlib.closing(backend))

    async def _retry(self, step: Callable[[], Result]) -> Result:
        """Repeat a blocking step while the database is away.

        At the first start any other failure is raised, since an operator is waiting to hear of it.
        A scheduler that has served before also waits for Hadoop.
        """
        logged = ""
        while True:
            try:
                return await in_thread(step)
            except (YarnGpuError, OSError) as error:
                is_away = isinstance(error, DatabaseAwayError) and not error.is_refusal
                if not (is_away or self._has_served):
                    raise
                if str(error) != logged:
                    _log.warning("Cannot stand by yet, and will try again. %s", error)
                logged, pause_s = str(error), _RETRY_S if is_away else _SLOW_RETRY_S
            await asyncio.sleep(pause_s)


def _check_agreement(lease_keeper: LeaseKeeper) -> None:
    active, me = lease_keeper.status().active, lease_keeper.me
    if active is None or active.name == me.name:
        return
    if keys := agreement.conflicting(me.settings, active.settings):
        raise BadInputError(
            f"`{keys[0]}` is not that of the active scheduler at {active.address}, so this one "
            "could not take over its jobs. Give both the same value. To change it, stop every "
            "scheduler first."
        )


class _Refusals(grpc.aio.ServerInterceptor):
    """Refuses every call, and names the active scheduler. It checks no credentials."""

    def __init__(self, status: Callable[[], FailoverStatus]) -> None:
        self._status = status

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method == _HEALTH_CHECK:
            return grpc.unary_unary_rpc_method_handler(self._not_serving)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _not_serving(self, _request: object, _context: object) -> bytes:
        response = health_pb2.HealthCheckResponse
        return response(status=response.NOT_SERVING).SerializeToString()

    async def _refuse(self, _requests: object, context: Any) -> NoReturn:
        await abort(context, YarnGpuError(self._status().describe(), reason="STANDBY"))
