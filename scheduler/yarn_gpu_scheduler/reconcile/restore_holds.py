"""What a restored scheduler holds back: all starts at first, and then the GPUs in doubt."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol import leases
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu_scheduler.backends.backend import EARLY, Backend, current_labels
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.reconcile.audit_replay import AuditReplay
from yarn_gpu_scheduler.state.audit_excerpts import AuditExcerpts, read_log
from yarn_gpu_scheduler.state.restore_note import COMMAND, read_unconfirmed
from yarn_gpu_scheduler.state.store import StateStore
from yarn_gpu_scheduler.state.tokens import Tokens

_log = logging.getLogger(__name__)
_EVERY_S = 1.0


@dataclass
class _LostApplication:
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
        self._job_root = job_root
        self._lost: dict[str, _LostApplication] = {}
        self.has_polled = False

    @property
    def are_all_gone(self) -> bool:
        return self.has_polled and not self._lost

    def nodes(self) -> dict[str, str]:
        """Return the nodes whose GPUs must not be given out, each with the reason."""
        everywhere = self._engine.node_reports
        return {
            node: f"Job {lost.allocation.job_id} may be using its GPUs as {application_id}, which "
            "the restored backup does not show. They come back when that ends or is killed."
            for application_id, lost in self._lost.items()
            for node in (everywhere if lost.nodes is None else lost.nodes)
        }

    async def poll(self) -> None:
        """Ask the cluster, which may raise. No job may start before the first success."""
        labels = await in_thread(current_labels, self._backend)
        if not self.has_polled:
            for application_id, label in labels.items():
                with contextlib.suppress(ValueError):
                    name = AllocationId.parse(label.removesuffix(EARLY))
                    if not self._engine.knows(name):
                        self._lost[application_id] = _LostApplication(name)
            self.has_polled = True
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

    async def _has_left(self, lost: _LostApplication) -> bool:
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


class RestoreHolds:
    """Pauses starts after a restore, and withholds the nodes whose GPUs may be in use."""

    def __init__(
        self, config: Config, engine: Engine, store: StateStore, backend: Backend, tokens: Tokens
    ) -> None:
        self._files, self._engine = store.files, engine
        self._config = config
        self._excerpts = AuditExcerpts(store.files) if store.database.is_shared else None
        # The excerpts whose stops have been repeated, but whose drains have not.
        self._half_repeated: set[str] = set()
        self._replay = AuditReplay(engine, tokens, config)
        self._lost = LostApplications(engine, backend, config.job_folders)
        self._journal = store.journal
        self._backup_s = store.journal.last_restore.backup_s()
        # These allocations' masters have not yet reported. Their ranks may have been given other
        # devices since the backup.
        self._unheard: set[ev.AllocationId] = set()
        self._holds = ev.HoldsChanged("", {})

    def start(self) -> None:
        """Set the holds. Call it before the scheduler sees the cluster or takes a call."""
        if self._backup_s is None:
            return
        placed = self._engine.placed()
        self._unheard = {ev.AllocationId(job.id, allocation.number) for job, allocation in placed}
        self._hold("The scheduler was restored, and has not yet seen what runs on the cluster.")
        if self._excerpts:
            self._excerpts.hand_in(self._config, self._backup_s)
            self._repeat_excerpts(self._excerpts)
        else:
            self._replay.repeat_stops(read_log(self._config.audit_file, self._backup_s))

    def _repeat_excerpts(self, excerpts: AuditExcerpts) -> None:
        """A standby may hand its excerpt in at any time until the restore is over."""
        due, repeated = excerpts.names()
        if due != self._half_repeated:
            own = read_log(self._config.audit_file, self._backup_s or 0)
            self._replay.repeat_stops(excerpts.read(due), [*excerpts.read(repeated), *own])
            self._half_repeated = due

    def heard_from(self, allocation: ev.AllocationId) -> None:
        self._unheard.discard(allocation)

    async def keep_checking(self) -> None:
        while self._backup_s is not None:
            await self.check()
            await asyncio.sleep(_EVERY_S)
        await asyncio.Event().wait()

    async def check(self) -> None:
        try:
            await self._lost.poll()
        except (YarnGpuError, OSError) as error:
            if not self._lost.has_polled:
                self._hold(f"The scheduler was restored, and cannot see what runs: {error}")
                return
        if self._excerpts:
            self._repeat_excerpts(self._excerpts)
        if not self._engine.node_reports:
            return
        self._replay.repeat_drains()
        if self._excerpts:
            self._excerpts.mark_repeated(self._half_repeated)
            self._half_repeated = set()
        self._hold("")
        if self._lost.are_all_gone and not (self._holds.cause or self._holds.nodes):
            self._journal.last_restore.finish()
            self._backup_s = None

    def _hold(self, cause: str) -> None:
        if unconfirmed := read_unconfirmed(self._files):
            cause = (
                f"{unconfirmed.cause}, and starts nothing until an operator has run {COMMAND}. "
                "If this job was cancelled or suspended after that time, do so again."
            )
        nodes = {
            node: f"The scheduler was restored, and has not yet heard which GPUs job {name.job_id} "
            "uses there."
            for name in sorted(self._unheard, key=str)
            if (live := self._engine.live(name))
            for node in live[1].nodes
        }
        holds = ev.HoldsChanged(cause, nodes | self._lost.nodes())
        if holds.cause != self._holds.cause:
            _log.warning(
                "%s", f"Jobs wait: {cause}" if cause else "Jobs start again after the restore"
            )
        if holds != self._holds:
            self._holds = holds
            self._engine.handle(holds)
