"""The applications that began after a restored backup, and the nodes whose GPUs they may use."""

import contextlib
import logging
from dataclasses import dataclass

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol import leases
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu_scheduler.backends.backend import EARLY, Backend
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.engine.engine import Engine

_log = logging.getLogger(__name__)


@dataclass
class _Lost:
    allocation: AllocationId
    # This is None while the cluster cannot say, and then the application may be on any node.
    nodes: frozenset[str] | None = None
    # When it was first missing from the cluster's list.
    gone_s: float | None = None
    # The longest possible value is assumed until the job folder gives the real one.
    silence_s: float = leases.MAX_SILENCE_S


class LostApplications:
    """Tracks the applications that the journal lacks, until their ranks are surely gone.

    The scheduler chooses devices, and cannot know which ones these applications were given.
    """

    def __init__(self, engine: Engine, backend: Backend, job_root: str) -> None:
        self._engine, self._backend = engine, backend
        self._job_root = job_root.rstrip("/")
        self._lost: dict[str, _Lost] = {}
        self.has_looked = False

    @property
    def are_over(self) -> bool:
        return self.has_looked and not self._lost

    def nodes(self) -> dict[str, str]:
        """Return the nodes whose GPUs must not be given out, each with the reason."""
        everywhere = self._engine.cluster.health.reports
        return {
            node: f"Job {lost.allocation.job_id} may be using its GPUs as {application_id}, which "
            "the restored backup does not show. They come back when that ends or is killed."
            for application_id, lost in self._lost.items()
            for node in (everywhere if lost.nodes is None else lost.nodes)
        }

    async def look(self) -> None:
        """Ask the cluster, which may raise. No job may start before the first success."""
        labels = await in_thread(self._backend.applications)
        if not self.has_looked:
            for application_id, label in labels.items():
                with contextlib.suppress(ValueError):
                    name = AllocationId.parse(label.removesuffix(EARLY))
                    if not self._engine.knows(name):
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
        """Whether an ended application's ranks are gone. They can run on until their leases end."""
        if lost.gone_s is not None:
            return self._engine.clock.now_s() - lost.gone_s >= leases.fenced_ranks_gone_s(
                lost.silence_s
            )
        lost.gone_s = self._engine.clock.now_s()
        job_id, stores = lost.allocation.job_id, self._backend.stores
        task = self._engine.task(job_id) if self._engine.find(job_id) else None
        url = f"{self._job_root}/{job_id}"

        def exits_confirmed() -> bool:
            folder = stores.folder_of(task) if task else JobFolder(url, stores.as_scheduler(url))
            lost.silence_s = folder.records.last_silence_s()
            outcome = folder.read_outcome(lost.allocation.number)
            return bool(outcome and outcome.exits_confirmed)

        with contextlib.suppress(YarnGpuError, OSError):
            return await in_thread(exits_confirmed)
        return False
