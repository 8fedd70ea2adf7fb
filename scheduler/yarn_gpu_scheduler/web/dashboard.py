"""The dashboard's gRPC service, and the decision of when its port opens."""

import asyncio
import importlib
import logging
from typing import TYPE_CHECKING, Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1 import dashboard_pb2 as pb
from yarn_gpu.v1.dashboard_pb2_grpc import (
    DashboardServiceServicer,
)
from yarn_gpu_scheduler.access.callers import caller_of
from yarn_gpu_scheduler.api.in_process import InProcessChannel
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.dashboard_address import listen_address, remembered
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.web.sessions import LINK_S, Sessions
from yarn_gpu_scheduler.web.views import Views

if TYPE_CHECKING:
    from yarn_gpu_scheduler.web.site import Site

_log = logging.getLogger(__name__)


class Dashboard(DashboardServiceServicer):
    """Opens the dashboard's port, makes login links, and serves its pages' own calls."""

    def __init__(
        self, config: Config, identity: Identity, engine: Engine, channel: InProcessChannel
    ) -> None:
        self._config, self._identity = config, identity
        self._channel = channel
        self._views = Views(engine, channel)
        self._sessions = Sessions()
        self._opening: asyncio.Task[Site] | None = None
        self._site: Site | None = None

    async def start(self) -> None:
        """Open the port if it is wanted. A local scheduler waits until someone asks for it."""
        config = self._config
        if listen_address(config) is None:
            return
        if config.dashboard.listen:
            await self._open()
        elif config.backend == "yarn" or remembered(config):
            try:
                await self._open()
            except (YarnGpuError, OSError) as error:
                # Nobody asked for it, so it must not keep jobs from running.
                _log.warning("The dashboard is not open: %s", error)

    async def stop(self) -> None:
        if self._site:
            await self._site.close()

    async def _open(self) -> "Site":
        if self._site is None:
            if self._opening is None or self._opening.done():
                self._opening = asyncio.create_task(self._open_once())
            # A caller who gives up must not leave it half open.
            return await asyncio.shield(self._opening)
        return self._site

    async def _open_once(self) -> "Site":
        await in_thread(importlib.import_module, "yarn_gpu_scheduler.web.site")
        from yarn_gpu_scheduler.web.site import open_site

        self._site = await open_site(self._config, self._identity, self._sessions, self._channel)
        return self._site

    async def CreateLogin(
        self, request: pb.CreateLoginRequest, context: Any
    ) -> pb.CreateLoginResponse:
        # The guard has put ids in place of whatever named them.
        path = f"/jobs/{request.job_id}" if request.job_id else "/"
        if request.sweep_id:
            path = f"/sweeps/{request.sweep_id}"
        site = await self._open()
        code = self._sessions.new_link(caller_of(context))
        return pb.CreateLoginResponse(
            link=f"{site.url}{path}#login={code}",
            url=f"{site.url}{path}",
            valid_s=LINK_S,
            certificate_sha256=site.fingerprint,
            warnings=site.warnings,
        )

    async def ListHolders(
        self, request: pb.ListHoldersRequest, context: Any
    ) -> pb.ListHoldersResponse:
        return await self._views.holders(caller_of(context))

    async def ListQueue(self, request: pb.ListQueueRequest, context: Any) -> pb.ListQueueResponse:
        return await self._views.queue(request, caller_of(context), context.peer())
