"""Watches one worker's ranks during an attempt: their output, their metrics and their GPUs."""

import asyncio
import contextlib
from collections.abc import Awaitable

from yarn_gpu.protocol import leases
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.metrics.curves import Cache, Curves
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.worker.logs.log import Log
from yarn_gpu.worker.logs.output import ProcessOutput
from yarn_gpu.worker.metrics.gpu_watch import GpuWatch
from yarn_gpu.worker.metrics.patterns import Patterns
from yarn_gpu.worker.metrics.recorder import Recorder
from yarn_gpu.worker.setup.preparation import WorkerContext

# How long the ranks' last output and logged values get to become points of metrics.
_DRAIN_S = 5.0


class Monitor:
    """Stores the attempt's log and metrics, and writes the latest of them into the report."""

    def __init__(self, context: WorkerContext, start: wire.Start) -> None:
        task, spec, report = context.task, context.spec, context.report
        store = context.retries.open_store(task.folder)
        self._retries = context.retries
        self._report = report
        logs = JobFolder(task.folder, store).logs(start.attempt, report.worker)
        self.log = Log(logs, task.secrets.values())
        self.recorder = Recorder(store, start.attempt, report.worker, report.library.progress)

        def last_steps() -> dict[str, int]:
            if not report.restored:
                return {}
            curves = Curves(store, Cache(), before_attempt=start.attempt)
            curves.load()
            return curves.last_steps()

        earlier = last_steps if start.attempt > 1 else None
        self._patterns = Patterns(spec.metrics, self.recorder, self.log.note, earlier)
        self.log.on_line = self._patterns.hear if spec.metrics else None
        self._gpus = GpuWatch(start.gpus)

    def new_output(self, rank: int | None) -> ProcessOutput:
        return ProcessOutput(self.log, rank)

    def refresh(self) -> None:
        library = self._report.library
        if self._patterns.step and not library.attached:
            library.progress.step = self._patterns.step
        if self.recorder.steps.summary.first:
            library.logged.CopyFrom(self.recorder.steps.summary)
        del self._report.gpu_use[:]
        self._report.gpu_use.extend(self._gpus.latest())

    async def finish(self, last_values: Awaitable[None]) -> None:
        """Store the rest of the log and the metrics, once the library's `last_values` have come."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                await asyncio.gather(last_values, self._patterns.close(), return_exceptions=True)
        closing = asyncio.gather(self.log.close(), self.recorder.close(), return_exceptions=True)
        # Time in which the store holds them up does not count. The master limits that.
        left_s = leases.CLEANUP_S / 2
        while left_s > 0 and not (await asyncio.wait([closing], timeout=1))[0]:
            if not self._retries.cause:
                left_s -= 1
        closing.cancel()
        self._report.log_error = self.log.error
        self._report.warnings.extend(filter(None, (*self._patterns.losses, self.recorder.loss)))

    def close(self) -> None:
        self._gpus.close()
