"""The dashboard's gRPC service, which also decides when the dashboard's port opens.

Its lists show only jobs that the caller could also get from the public API.
"""

import asyncio
import importlib
import logging
from typing import TYPE_CHECKING, Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1 import dashboard_pb2 as pb
from yarn_gpu.v1.dashboard_pb2_grpc import DashboardServiceServicer
from yarn_gpu.v1.job_pb2 import JobState
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.in_process import InProcessChannel
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.events import Instruction, SaveJob
from yarn_gpu_scheduler.core.model.jobs import Allocation, Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.dashboard_address import listen_address, remembered
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.web.folder_lists import FolderLists
from yarn_gpu_scheduler.web.job_lists import JobLists
from yarn_gpu_scheduler.web.sessions import LINK_S, Sessions

if TYPE_CHECKING:
    from yarn_gpu_scheduler.web.site import Site

_log = logging.getLogger(__name__)
_HOLDERS_AT_A_TIME = 100


class Dashboard(DashboardServiceServicer):
    """Opens the dashboard's port, makes login links, and serves its pages' own calls."""

    def __init__(
        self,
        config: Config,
        identity: Identity,
        engine: Engine,
        channel: InProcessChannel,
        jobs: JobLists,
        folders: FolderLists,
    ) -> None:
        self._jobs, self._folders = jobs, folders
        self._config, self._identity = config, identity
        self._engine, self._channel = engine, channel
        # The names of the holders. Reading one takes a query, so it is kept until its job changes.
        self._names: dict[str, str] = {}
        engine.listeners.append(self._forget_name)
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
        response = pb.ListHoldersResponse()
        for index, (job, allocation) in enumerate(list(self._engine.placed()), 1):
            if caller_of(context).acts_for(job.owner) and allocation.end_s is None:
                self._fill(response.holders.add(), job, allocation)
            if index % _HOLDERS_AT_A_TIME == 0:
                await asyncio.sleep(0)
        return response

    def _forget_name(self, instruction: Instruction) -> None:
        if isinstance(instruction, SaveJob):
            self._names.pop(instruction.job.id, None)

    def _fill(self, holder: pb.Holder, job: Job, allocation: Allocation) -> None:
        holder.id, holder.owner, holder.queue = job.id, job.owner, job.request.queue
        if job.id not in self._names:
            self._names[job.id] = self._engine.task(job.id).spec.name
        holder.name = self._names[job.id]
        holder.state = JobState.Value(f"JOB_STATE_{job.state}")
        holder.gpus_per_worker = allocation.slots[0].size.gpus
        if allocation.slots[0].role:
            holder.worker_gpus.extend(slot.size.gpus for slot in allocation.slots)
        holder.nodes.extend(allocation.nodes)
        readings = {use.uuid: use for use in self._engine.gpu_use.get(job.id, ())}
        for gpus in job.attempt.gpus if job.attempt and readings else ():
            for use in (readings.get(gpu.uuid) for gpu in gpus):
                # These figures come from a master, so they may have any size.
                busy = use.busy_percent if use and use.HasField("busy_percent") else -1
                used = use.used_memory_mib if use and use.HasField("used_memory_mib") else -1
                holder.busy_percent.append(min(busy, 100))
                holder.used_memory_mib.append(min(used, 1 << 40))

    async def ListQueue(self, request: pb.ListQueueRequest, context: Any) -> pb.ListQueueResponse:
        return await self._jobs.waiting(request, caller_of(context), context.peer())

    async def FindJobs(self, request: pb.FindJobsRequest, context: Any) -> pb.FindJobsResponse:
        return await self._jobs.find(request, caller_of(context), context.peer())

    async def ListFolder(
        self, request: pb.ListFolderRequest, context: Any
    ) -> pb.ListFolderResponse:
        return await self._folders.list(request)
