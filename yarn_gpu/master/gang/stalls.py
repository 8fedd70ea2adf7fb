"""Notices ranks that have stopped stepping, and finds the one that the others wait for. Pure."""

import math
from collections import Counter
from collections.abc import Sequence

from yarn_gpu.base.units import format_duration
from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.protocol.leases import STALL_TIMEOUT_S
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Outcome

_STACKS_WAIT_S = 6.0


class StallDetector:
    """Watches each rank's steps. After a stall it gathers their stacks, and names the culprit."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s or STALL_TIMEOUT_S
        # Without a stall_timeout, a script that never steps is left alone, as it may only log.
        self._armed = timeout_s is not None
        # Each rank's last step and count of events, and since when they have been the same.
        self._since: dict[int, tuple[tuple[int, int], float]] = {}
        self._stalled: list[tuple[wire.RankPulse, WorkerState]] = []
        self._verdict_s = math.inf
        # The fault of the first rank that died because a collective timed out.
        self.timeout: Outcome | None = None

    @property
    def want_stacks(self) -> bool:
        return bool(self._stalled or self.timeout)

    def note_timeout(self, fault: Outcome, now_s: float) -> None:
        """A framework's own watchdog has found a stall, and needs no training library for that."""
        if self.timeout is None:
            self.timeout, self._verdict_s = fault, now_s + _STACKS_WAIT_S

    def explain_timeout(self, workers: Sequence[WorkerState], now_s: float) -> Outcome | None:
        """Once the stacks are in, the outcome. It blames a node only if the culprit is there."""
        answered = all(worker.report.took_stacks for worker in workers)
        if self.timeout is None or not (answered or now_s >= self._verdict_s):
            return None
        suspects = [
            (stack, worker)
            for worker in workers
            for stack in worker.report.library.stacks
            if not (stack.in_collective or worker.slot.helper or _has_died(stack, worker))
        ]
        outcome = Outcome(reason=job.END_REASON_STALLED, failure=self.timeout.failure)
        cause = "No one rank stands out as the cause."
        if len({worker.index for _, worker in suspects}) == 1:
            stack, worker = suspects[0]
            cause = worker.with_role(
                f"Rank {stack.rank} on {worker.node} seems to be the one that it waited for."
            )
            outcome.failure.CopyFrom(
                job.RankFailure(rank=stack.rank, host=worker.node, last_lines=stack.frames)
            )
            outcome.worker = worker.index
        outcome.message = (
            f"{self.timeout.message} {cause} The log has the stacks of the ranks that were left. "
            "If one was only slow, give init_process_group a longer timeout."
        )
        return outcome

    def check(
        self, workers: Sequence[WorkerState], now_s: float, *, publishing: bool
    ) -> Outcome | None:
        libraries = [worker.report.library for worker in workers]
        if self._stalled:
            answered = all(library.stacks for library in libraries if library.pulses)
            return self._verdict(libraries) if answered or now_s >= self._verdict_s else None
        phases = (part.phase for worker in workers for part in worker.report.saves)
        # A slow store holds ranks back, and that is not their fault.
        excused = publishing or wire.SAVE_PHASE_UPLOADING in phases
        excused |= any(library.in_long_phase for library in libraries)
        for worker in workers:
            for pulse in worker.report.library.pulses:
                self._armed |= pulse.step > 0
                last, since_s = self._since.get(pulse.rank, (None, now_s))
                if last != (pulse.step, pulse.events) or excused or pulse.done or not self._armed:
                    self._since[pulse.rank] = ((pulse.step, pulse.events), now_s)
                elif now_s - since_s >= self._timeout_s:
                    self._verdict_s = now_s + _STACKS_WAIT_S
        if self._verdict_s < math.inf:
            # The others may have stopped a moment later, and the cause can be among them.
            self._stalled = [
                (pulse, worker)
                for worker in workers
                for pulse in worker.report.library.pulses
                if now_s - self._since[pulse.rank][1] >= self._timeout_s / 2
            ]
        return None

    def _verdict(self, libraries: Sequence[wire.LibraryReport]) -> Outcome:
        stacks = {stack.rank: stack for library in libraries for stack in library.stacks}
        stack_counts = Counter(tuple(stack.frames) for stack in stacks.values())

        def culprit_first(candidate: tuple[wire.RankPulse, WorkerState]) -> tuple[int, ...]:
            """Sorts the culprit first. Ranks in lockstep stop at one step, so stacks decide."""
            pulse, stack = candidate[0], stacks.get(candidate[0].rank, wire.RankStack())
            frames = tuple(stack.frames)
            return stack.in_collective, pulse.step, bool(frames), stack_counts[frames], pulse.rank

        pulse, worker = min(self._stalled, key=culprit_first)
        stack = stacks.get(pulse.rank, wire.RankStack())
        since = f"after step {pulse.step}" if pulse.step else "since it attached"
        message = worker.with_role(
            f"Rank {pulse.rank} on {worker.node} made no step for "
            f"{format_duration(self._timeout_s)} {since}."
        )
        all_wait = stack.in_collective and len(self._stalled) > 1
        if all_wait:
            message += " Every stalled rank seems to be waiting: suspect the network or a GPU."
        message += (
            " The log has each rank's stack. If it was only slow, raise stall_timeout or use "
            "run.long_phase()."
        )
        failure = job.RankFailure(rank=pulse.rank, host=worker.node, last_lines=stack.frames)
        culprit = None if all_wait else worker.index
        return Outcome(
            reason=job.END_REASON_STALLED, message=message, failure=failure, worker=culprit
        )


def _has_died(stack: wire.RankStack, worker: WorkerState) -> bool:
    """A rank that gave no stack and then reported a broken connection is a victim too."""
    failures = (fault.failure for fault in worker.report.faults if fault.echo)
    return not stack.frames and any(failure.rank == stack.rank for failure in failures)
