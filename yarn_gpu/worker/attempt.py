"""One attempt on one worker: its ranks, and their log, metrics, saves and outputs."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine

from yarn_gpu.base.threads import in_thread
from yarn_gpu.training._worker_link import SOCKET_VARIABLE
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.worker.checkpoints.captures import Captures
from yarn_gpu.worker.checkpoints.job_files import JobFiles
from yarn_gpu.worker.checkpoints.pauser import Pauser
from yarn_gpu.worker.checkpoints.save_parts import SaveParts
from yarn_gpu.worker.host import WorkerHost
from yarn_gpu.worker.processes.procfs import is_alive
from yarn_gpu.worker.processes.shims import Shims
from yarn_gpu.worker.ranks.ranks import Ranks
from yarn_gpu.worker.ranks.stalled_stacks import StalledStacks
from yarn_gpu.worker.ranks.usable_sizes import UsableSizes
from yarn_gpu.worker.setup.adapters import Adapters
from yarn_gpu.worker.setup.network import with_defaults
from yarn_gpu.worker.setup.preparation import WorkerContext
from yarn_gpu.worker.setup.variables import nccl_defaults

# How long the rest of a pipeline, such as `tee`, gets to end after the signalled program.
_PIPELINE_S = 1.0
_POLL_S = 0.05


class Attempt:
    """Connects the parts of a running attempt, and passes the master's orders on to them."""

    def __init__(
        self, host: WorkerHost, context: WorkerContext, start: wire.Start, shims: Shims
    ) -> None:
        self.number = start.attempt
        self._host = host
        self._context = context
        self._start = start
        self._shims = shims
        self._report = context.report
        self._monitor = host.new_monitor(context, start)
        self.log = self._monitor.log
        self._files = JobFiles(context, shims, start.attempt, self.log.mask)
        self._pauser = Pauser(context, self._files, shims)
        self._captures = Captures(context, start, self._files, self._pauser)
        self._pauser.on_signal = self._signal_ranks
        self._saves = SaveParts(context, self._files, self._captures)
        self._server = host.new_training_server(context, start, self._saves, self._monitor)
        self._ranks = Ranks(context, shims, self._monitor, self._ranks_changed)
        shims.on_crashed = self._pauser.rank_crashed
        shims.before_terminating = self._pauser.before_terminating
        shims.before_killing = self._pauser.before_killing
        self._started = asyncio.Event()
        self._order = wire.WorkerOrder()
        self._signalled: list[int] = []
        self._stacks = StalledStacks(
            context, shims, self.log, self._ranks.timeouts, self._server.take_stacks
        )
        self._stack_report: asyncio.Task[None] | None = None
        self._adapters = Adapters(context)
        self._sizes = UsableSizes(context, self.log.mask)

    def background_work(self) -> list[Coroutine[None, None, None]]:
        """The coroutines that run beside the ranks until the attempt is closed."""
        return [
            self._server.keep_watching(),
            self._files.keep_storing(),
            self._files.clock.keep_ticking(),
            self._serve_stops(),
            self._ranks.enforce_memory_limit(),
        ]

    async def run(self) -> None:
        try:
            await self._server.listen()
            start, context = self._start, self._context
            addresses = (self._report.address, start.addresses, start.ambiguous_addresses)
            network = await in_thread(self._host.network_env, *addresses)
            network |= nccl_defaults(context.task, start, self._report.worker)
            context.env = with_defaults(network, context.env)
            for note in start.notes:
                self.log.note(note)
            env = {**context.folder_env(), SOCKET_VARIABLE: str(self._server.socket)}
            env |= await in_thread(self._adapters.prepare)
            env |= self._sizes.variables()
            self._ranks.start(start, env)
        finally:
            # Even after a failed start, the master's saves need an answer.
            self._started.set()
        self.apply_order(self._order)

    def apply_order(self, order: wire.WorkerOrder) -> None:
        self._order = order
        # What a helper leaves half written must not cost the job its last checkpoint.
        self._captures.finished |= order.completed
        if not self._started.is_set():
            return
        if order.daemon_command and not order.stop:
            self._ranks.start_daemon(order.daemon_command)
        if order.release and not self._report.stopped:
            self._expect_exits()
            # Otherwise `train && release` would take the exit for the end of training.
            if self._shims.hold_shells():
                self._server.on_all_closed = self._ranks.report_success
        self._pauser.apply_order(order)
        if order.want_stacks and self._stack_report is None:
            self._stack_report = asyncio.create_task(self._stacks.report())
        self._server.apply_order(order.fence)
        self._saves.apply_order(order)

    def refresh(self) -> None:
        self._server.refresh()
        self._report.warnings.extend(map(self.log.mask, self._adapters.new_warnings()))
        self._sizes.refresh()
        self._monitor.refresh()

    def close(self) -> None:
        self._monitor.close()
        self._server.close()
        self._files.close()

    def _signal_ranks(self) -> None:
        self._expect_exits()
        number = signal.Signals[self._context.policy.stop_signal]
        self._signalled = self._shims.ask_to_stop(number)

    async def _serve_stops(self) -> None:
        await self._pauser.keep_serving()
        # The shells around the signalled programs are held, so no rank exits when they end.
        if self._signalled:
            while any(map(is_alive, self._signalled)):
                await asyncio.sleep(_POLL_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PIPELINE_S):
                    while not self._shims.is_only_held_left():
                        await asyncio.sleep(_POLL_S)
            if not self._shims.stopping:
                self._ranks.report_success()

    def _expect_exits(self) -> None:
        if self._report.phase == wire.WORKER_PHASE_RUNNING and not self._report.stopped:
            self._report.stopped = True
            self._context.changed()

    def _ranks_changed(self) -> None:
        if self._report.phase == wire.WORKER_PHASE_SUCCEEDED:
            self._saves.ranks_ended(well=not self._report.stopped)
            # Until the last scan of its folders shows otherwise, this worker has unstored results.
            self._report.storing_files |= self._files.final is None
        self._context.changed()

    async def end(self) -> None:
        """Return once no process is left and the log is stored. Uploads go on."""
        await self._shims.stop()
        self._saves.ranks_ended(well=False)
        if self._order.cancelled:
            await in_thread(self._context.local_copies.job_ended)
        self._server.refresh()
        self._report.storing_files = True
        ended_well = self._report.phase == wire.WORKER_PHASE_SUCCEEDED
        finished = ended_well and not self._report.stopped
        ends_with_save = ended_well and self._saves.is_at_last_save
        await asyncio.gather(
            self._monitor.finish(self._server.drain()),
            self._captures.ranks_ended(finished=finished, ends_with_save=ends_with_save),
        )
        if self._context.data.has_copies:
            self._report.changed_data = await in_thread(self._context.data.find_change)
        # The worker that stores a shared checkpoint folder may have missed our last writes.
        may_lose_files = self._report.wrote_checkpoint_dir and not self._report.keeps_checkpoint_dir
        self._report.finished = finished and not (self._shims.has_interrupted or may_lose_files)
