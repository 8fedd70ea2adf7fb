"""What a restored scheduler holds back: all starts at first, and then the GPUs in doubt."""

import asyncio
import logging
from pathlib import Path

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.backend import Backend
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.reconcile.audit_replay import AuditReplay
from yarn_gpu_scheduler.reconcile.lost_applications import LostApplications
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.restore_note import COMMAND, read_unconfirmed
from yarn_gpu_scheduler.state.tokens import Tokens

_log = logging.getLogger(__name__)
_EVERY_S = 1.0


class RestoreHolds:
    """Pauses starts after a restore, and withholds the nodes whose GPUs may be in use."""

    def __init__(
        self, config: Config, engine: Engine, journal: Journal, backend: Backend, tokens: Tokens
    ) -> None:
        self._state_dir, self._engine = Path(config.state_dir), engine
        self._audit_file = Path(config.access.audit_file or self._state_dir / "audit.log")
        self._replay = AuditReplay(engine, tokens)
        job_root = config.job_root or f"{config.state_dir}/jobs"
        self._lost = LostApplications(engine, backend, job_root)
        self._journal = journal
        self._backup_s = journal.restored_backup_s()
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
        self._replay.repeat_stops(self._audit_file, self._backup_s)

    def heard_from(self, allocation: ev.AllocationId) -> None:
        self._unheard.discard(allocation)

    async def keep_checking(self) -> None:
        while self._backup_s is not None:
            await self.check()
            await asyncio.sleep(_EVERY_S)
        await asyncio.Event().wait()

    async def check(self) -> None:
        try:
            await self._lost.look()
        except (YarnGpuError, OSError) as error:
            if not self._lost.has_looked:
                self._hold(f"The scheduler was restored, and cannot see what runs: {error}")
                return
        if not self._engine.cluster.health.reports:
            return
        self._replay.repeat_drains()
        self._hold("")
        if self._lost.are_over and not (self._holds.cause or self._holds.nodes):
            self._journal.finish_restore()
            self._backup_s = None

    def _hold(self, cause: str) -> None:
        if unconfirmed := read_unconfirmed(self._state_dir):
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
