"""The applications that began after a restored backup, and the nodes whose GPUs they may use."""

import contextlib
import logging
import time
from dataclasses import dataclass

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol import leases
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu_scheduler.backends.backend import EARLY, Backend
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.engine.engine import Service
from yarn_gpu_scheduler.files.stores import folder_of

_log = logging.getLogger(__name__)


@dataclass
class _Lost:
    allocation: AllocationId
    # None while the cluster cannot say, and then it may be on any node.
    nodes: frozenset[str] | None = None
    # When it was first missing from the cluster's list.
    gone_s: float | None = None
    # The longest, until its job folder has said which it had.
    silence_s: float = leases.MAX_SILENCE_S


class LostApplications:
    """The scheduler chooses devices, and cannot know which ones these were given."""

    def __init__(self, service: Service, backend: Backend, job_root: str) -> None:
        self._service, self._backend = service, backend
        self._job_root = job_root.rstrip("/")
        self._lost: dict[str, _Lost] = {}
        self.has_looked = False

    @property
    def are_over(self) -> bool:
        return self.has_looked and not self._lost

    def nodes(self) -> dict[str, str]:
        """Why each node's GPUs must not be given out."""
        everywhere = self._service.core.cluster.health.reports
        return {
            node: f"Job {lost.allocation.job_id} may be using its GPUs as {application_id}, which "
            "the restored backup does not show. They come back when that ends or is killed."
            for application_id, lost in self._lost.items()
            for node in (everywhere if lost.nodes is None else lost.nodes)
        }

    async def look(self) -> None:
        """Raises if the cluster cannot be asked. Nothing may start before the first look."""
        labels = await in_thread(self._backend.applications)
        if not self.has_looked:
            for application_id, label in labels.items():
                with contextlib.suppress(ValueError):
                    name = AllocationId.parse(label.removesuffix(EARLY))
                    if not self._service.knows(name):
                        self._lost[application_id] = _Lost(name)
            self.has_looked = True
        for application_id, lost in list(self._lost.items()):
            if application_id in labels:
                lost.gone_s = None
                if lost.nodes is None:
                    lost.nodes = await self._find_nodes(application_id)
            elif await self._has_left(lost):
                del self._lost[application_id]

    async def _find_nodes(self, application_id: str) -> frozenset[str] | None:
        try:
            return await in_thread(self._backend.worker_nodes, application_id)
        except (YarnGpuError, OSError) as error:
            _log.debug("Cannot tell where %s runs: %s", application_id, error)
            return None

    async def _has_left(self, lost: _Lost) -> bool:
        """Ranks can outlive their application, until their leases are over."""
        if lost.gone_s is not None:
            return time.monotonic() - lost.gone_s >= leases.fenced_ranks_gone_s(lost.silence_s)
        lost.gone_s = time.monotonic()
        job_id, journal = lost.allocation.job_id, self._service.journal
        task = journal.task(job_id) if journal.job(job_id) else None

        def exits_confirmed() -> bool:
            folder = folder_of(task) if task else JobFolder(f"{self._job_root}/{job_id}")
            lost.silence_s = folder.records.last_silence_s()
            outcome = folder.read_outcome(lost.allocation.number)
            return bool(outcome and outcome.exits_confirmed)

        with contextlib.suppress(YarnGpuError, OSError):
            return await in_thread(exits_confirmed)
        return False
