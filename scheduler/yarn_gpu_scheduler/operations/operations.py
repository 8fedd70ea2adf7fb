"""Puts the operator's tools together."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from pathlib import Path

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.backends.backend import Backend
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.operations.pruning import Pruning
from yarn_gpu_scheduler.operations.queues import Reloader
from yarn_gpu_scheduler.reconcile.reconciler import Reconciler
from yarn_gpu_scheduler.reconcile.restore_holds import RestoreHolds
from yarn_gpu_scheduler.reconcile.restore_recovery import RestoreRecovery
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.tokens import Tokens

_log = logging.getLogger(__name__)
_PRUNE_EVERY_S = 3600


class Operations:
    """Runs the work beside scheduling: metrics, reloads, pruning, and recovery after a restore."""

    def __init__(
        self,
        config: Config,
        config_path: Path | None,
        engine: Engine,
        journal: Journal,
        backend: Backend,
        reconciler: Reconciler,
        tokens: Tokens,
        environments: Environments,
    ) -> None:
        self._config, self._engine, self._reconciler = config, engine, reconciler
        self._environments = environments
        self._reloader = config_path and Reloader(config, config_path, engine)
        self._recovery = RestoreRecovery(engine, backend.stores, backend.applications)
        self._holds = RestoreHolds(config, engine, journal, backend, tokens)
        reconciler.on_heard.append(self._holds.heard_from)
        self._pruning = Pruning(
            config.retention, engine, journal, backend.stores, backend.applications
        )
        self._pruning_failed = False

    async def start(self) -> None:
        self._holds.start()
        if self._reloader:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reloader.reload)
        if self._config.monitoring.listen:
            # A personal scheduler serves no metrics, and starts faster without these imports.
            from yarn_gpu_scheduler.operations.metrics import Metrics
            from yarn_gpu_scheduler.operations.scrapes import serve_metrics

            metrics = Metrics(
                self._engine,
                unknown_applications=lambda: len(self._reconciler.unknown),
                reload_failed=lambda: bool(self._reloader and self._reloader.failed),
                pruning_failed=lambda: self._pruning_failed,
            )
            self._scrapes = await serve_metrics(self._config.monitoring.listen, metrics.render)

    def loops(self) -> list[Coroutine[None, None, None]]:
        """Return the background work. None of it ever returns."""
        return [self._recovery.keep_checking(), self._holds.keep_checking(), self._keep_pruning()]

    async def _keep_pruning(self) -> None:
        while True:
            self._pruning_failed = not await self._pruning.prune()
            await self._prune_environments()
            await asyncio.sleep(_PRUNE_EVERY_S)

    async def _prune_environments(self) -> None:
        retention, engine = self._config.retention, self._engine
        if retention.environments_s and not retention.dry_run:
            tasks = [engine.task(job_id) for job_id in engine.jobs]
            unused_s = engine.clock.wall_age_s(retention.environments_s)
            if count := await in_thread(self._environments.prune, tasks, unused_s):
                _log.info("Pruned %s", counted(count, "unused environment"))
