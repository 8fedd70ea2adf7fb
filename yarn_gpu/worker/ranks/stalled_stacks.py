"""Takes the stacks of a stalled gang's ranks, for the log and for the master's verdict."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from yarn_gpu.base.threads import in_thread
from yarn_gpu.protocol.slots import world_size_of
from yarn_gpu.v1.worker_pb2 import RankStack
from yarn_gpu.worker.logs.log import Log
from yarn_gpu.worker.processes import procfs
from yarn_gpu.worker.processes.shims import Shims
from yarn_gpu.worker.processes.stack_signal import TIMEOUT_S, pythons_below, stalled_stack
from yarn_gpu.worker.ranks.timeouts import DYING_S, CollectiveTimeouts
from yarn_gpu.worker.setup.preparation import WorkerContext

_LAUNCHER = re.compile(r"torch/distributed/elastic/|deepspeed/launcher/|/subprocess\.py")


class StalledStacks:
    """Takes the stacks when the master asks, or as soon as a collective has timed out.

    By the time that the master asks, a launcher such as torchrun may have ended all its ranks.
    """

    def __init__(
        self,
        context: WorkerContext,
        shims: Shims,
        log: Log,
        timeouts: CollectiveTimeouts,
        of_attached_ranks: Callable[[], Awaitable[list[RankStack]]],
    ) -> None:
        self._context = context
        self._shims = shims
        self._log = log
        self._timeouts = timeouts
        self._of_attached_ranks = of_attached_ranks
        self._taking: asyncio.Future[list[RankStack]] | None = None
        self._taken_s = 0.0
        timeouts.on_timeout = self._take

    async def report(self) -> None:
        stacks, victims = await self._take(), self._timeouts.victims
        task, report = self._context.task, self._context.report
        # The output of a command that starts its own ranks does not say which of them timed out.
        has_own_ranks = report.library.world_size > world_size_of(task)
        for stack in stacks:
            is_victim = victims and not stack.frames if has_own_ranks else stack.rank in victims
            stack.in_collective |= bool(is_victim)
        report.library.stacks.extend(stacks)
        report.took_stacks = True
        self._context.changed()

    def _take(self) -> asyncio.Future[list[RankStack]]:
        now_s = self._context.system.monotonic_s()
        if self._taking is None or now_s - self._taken_s > DYING_S:
            is_attached = self._context.report.library.attached
            taking = self._of_attached_ranks() if is_attached else self._of_commands()
            self._taking, self._taken_s = asyncio.ensure_future(taking), now_s
        return self._taking

    async def _of_commands(self) -> list[RankStack]:
        shims, stacks = self._shims, []
        asked = (
            in_thread(self._of_command, rank, pid, shims.stack_file(rank))
            for rank, pid in sorted(shims.rank_pids.items())
        )
        for taken in await asyncio.gather(*asked):
            log_stacks(self._log, taken)
            own = (stack for stack, lines in taken if not any(map(_LAUNCHER.search, lines)))
            stacks.append(next(own, taken[0][0]))
            stacks[-1].in_collective = any(stack.in_collective for stack, _ in taken)
        return stacks

    def _of_command(self, rank: int, shim: int, file: Path) -> list[tuple[RankStack, list[str]]]:
        """The different stacks of the command's Pythons, parents first. It blocks."""
        until_s, mask = time.monotonic() + TIMEOUT_S, self._log.mask
        pids = pythons_below(procfs.ProcessTree(), shim, file)
        taken = [stalled_stack(rank, pid, file, mask, until_s) for pid in pids]
        different = {tuple(lines): (stack, lines) for stack, lines in taken if lines}
        return list(different.values()) or [(RankStack(rank=rank), [])]


def log_stacks(log: Log, taken: Sequence[tuple[RankStack, list[str]]]) -> None:
    for stack, lines in taken:
        title = "was here when the job stalled:" if lines else "gave no stack."
        for line in (f"yarn-gpu: Rank {stack.rank} {title}", *lines):
            log.add(stack.rank, "stderr", line)
