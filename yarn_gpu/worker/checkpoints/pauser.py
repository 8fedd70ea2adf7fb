"""Pauses a command that does not use the library between two of its saves.

While a checkpoint or a stop is due, each worker watches its folders. Once all are quiet, all pause
their ranks, so the files of the whole gang are those of one moment. The workers then note that
state for a capture, or signal the ranks, and let them go on.
"""

import asyncio
import signal
from collections.abc import Callable, Mapping

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.worker.checkpoints.job_files import JobFiles
from yarn_gpu.worker.files.save_detector import QUIET_S, UnfinishedError
from yarn_gpu.worker.processes.procfs import OpenFile
from yarn_gpu.worker.processes.shims import Shims
from yarn_gpu.worker.setup.preparation import WorkerContext

_POLL_S = 0.05
# How long a worker tries to pause its ranks between two saves, while the others' are paused.
_TRY_PAUSE_S = 3.0
# How long ranks that are being ended, with no stop to save for, may go on with a save.
_LAST_SAVE_S = QUIET_S + 2
# A periodic checkpoint waits this long for a save to end, but no longer than the checkpoints' own
# interval, before it settles for the state before that save.
_MIN_WAIT_S, _MAX_WAIT_S = 10.0, 120.0


class Pauser:
    """Follows the master's `Pause` orders, and tells the detector how the ranks ended."""

    def __init__(self, context: WorkerContext, files: JobFiles, shims: Shims) -> None:
        policy = context.policy
        # Called with the ranks paused, once the master orders the job's signal.
        self.on_signal: Callable[[], None] = lambda: None
        # Since when the ranks are paused, if they are.
        self.paused_s: float | None = None
        self._files = files
        self._detector = files.detector
        self._now_s = files.clock.now_s
        self._system = context.system
        self._shims = shims
        self._report = context.report
        self._changed = context.changed
        self._on_bytes = context.on_bytes
        self._wait_s = min(_MAX_WAIT_S, max(_MIN_WAIT_S, policy.every_s or 0))
        self._named_signal = signal.Signals[policy.signal] if policy.signal else None
        self._order = wire.WorkerOrder()
        self._ordered = asyncio.Event()
        self._watching_s: float | None = None
        self._crashed_s: float | None = None
        self._killed: tuple[Mapping[str, OpenFile], float] | None = None

    def apply_order(self, order: wire.WorkerOrder) -> None:
        self._order = order
        self._ordered.set()

    async def keep_serving(self) -> None:
        """Follows the master's orders to watch, to pause and to signal, until the ranks end."""
        report = self._report.pause
        while not self._shims.stopping:
            self._ordered.clear()
            pause, wait_s = self._order.pause, None
            if pause.number != report.number:
                self._resume()
                report.CopyFrom(wire.PauseReport(number=pause.number))
                if pause.stops and self._named_signal:
                    self._detector.expects_handler = self._shims.all_handle(self._named_signal)
            if self._order.signal and not self._shims.expects_ranks:
                await in_thread(self._note_signal)
                self.on_signal()
                self._resume()
                return
            if not pause.number:
                self._end_watch()
            elif not pause.hold:
                began_s = self._system.monotonic_s()
                is_quiet, obstacle = await in_thread(self._is_quiet, pause)
                self._report_phase(wire.PAUSE_PHASE_QUIET if is_quiet else 0, obstacle)
                wait_s = self._wait_between_looks_s(began_s, self._watching_s)
            elif report.phase < wire.PAUSE_PHASE_PAUSED:
                try_for_s = 0 if pause.hurry else _TRY_PAUSE_S
                paused = await in_thread(self._pause_between_saves, pause, try_for_s)
                self._report_phase(wire.PAUSE_PHASE_PAUSED if paused else wire.PAUSE_PHASE_MISSED)
                continue
            if self._order.signal:
                # MPI has yet to start some ranks, and may be among the paused.
                self._resume()
                wait_s = _POLL_S
            await wait_for_event(self._ordered, wait_s)

    @property
    def is_paused_for_capture(self) -> bool:
        return self.paused_s is not None and not self._shims.stopping

    def look_again(self) -> None:
        """Check that no save has begun, or raise UnfinishedError. It blocks.

        Another worker of this node shares the checkpoint folder, and may have been paused later.
        """
        is_between_saves = self._is_between_saves(self._order.pause)
        is_still = self._files.paused_at_s or not self._detector.has_seen_writes
        if self._shims.has_ranks and not (is_between_saves and is_still):
            raise UnfinishedError("a save had just begun")

    def _report_phase(self, phase: int, obstacle: str = "") -> None:
        report = self._report.pause
        if (report.phase, report.obstacle) != (phase, obstacle):
            report.phase, report.obstacle = wire.PausePhase.ValueType(phase), obstacle
            self._changed()

    def _end_watch(self) -> None:
        if self._watching_s is not None:
            self._watching_s = None
            self._files.before_next_look.append(self._detector.cadence.end_watch)

    def _is_quiet(self, pause: wire.Pause) -> tuple[bool, str]:
        """Whether a pause is worth trying; and if a file is in the way, which."""
        with self._files.lock:
            if self._is_between_saves(pause):
                return True, ""
            # The pauses of a program that saves all the time are too short to report.
            return self._detector.is_saving_constantly, self._detector.obstacle()

    def _is_between_saves(self, pause: wire.Pause) -> bool:
        with self._files.lock:
            self._watching_s = self._watching_s or self._system.monotonic_s()
            cadence = self._detector.cadence
            self._files.before_next_look.append(lambda: cadence.begin_watch(self._now_s()))
            self._files.look()
            has_waited = self._system.monotonic_s() - (self._watching_s or 0) >= self._wait_s
            may_settle = has_waited and not pause.stops
            is_over = self._report.phase >= wire.WORKER_PHASE_SUCCEEDED
            return is_over or self._detector.is_between_saves(or_before_this_save=may_settle)

    def _pause_between_saves(self, pause: wire.Pause, for_s: float) -> bool:
        """Pause the ranks between two saves. With `pause.hurry` they are paused in any case."""
        give_up_s = self._system.monotonic_s() + for_s
        while self._shims.has_ranks:
            began_s = self._system.monotonic_s()
            is_last = began_s >= give_up_s
            # Pausing the ranks for each look would slow them, unless nothing else can succeed.
            with self._files.lock:
                cadence = self._detector.cadence
                must_pause_to_look = self._detector.is_saving_constantly and (
                    cadence.never_rests or cadence.longest_pause_s < 0.2
                )
            if (is_last and pause.hurry) or must_pause_to_look or self._is_between_saves(pause):
                # If it has written nothing, the look for the capture shows that this still holds.
                self._pause(really=pause.stops or self._detector.has_seen_writes)
                if self._is_between_saves(pause) or (is_last and pause.hurry):
                    return True
                self._resume()
            if is_last:
                return False
            # The wait is random, or the looks could keep step with the program's saves.
            share = self._system.rng.uniform(0.2, 1)
            self._system.sleep(share * self._wait_between_looks_s(began_s, None))
        self._pause()
        return True

    def _pause(self, *, really: bool = True) -> None:
        self.paused_s = self.paused_s or self._system.monotonic_s()
        if really and not self._files.paused_at_s:
            # Pausing takes a while, which must not pass for a pause of the program's own.
            self._files.paused_at_s = self._now_s()
            self._shims.pause()

    def _resume(self) -> None:
        self.paused_s, since_s, self._files.paused_at_s = None, self._files.paused_at_s, None
        if since_s:
            self._shims.resume()
            seconds = self._now_s() - since_s
            self._files.before_next_look.append(lambda: self._detector.was_paused(seconds))

    def _note_signal(self) -> None:
        """Note what the program is writing, since nothing shows that once it has been killed."""
        # The look that followed a pause still holds for our ranks. Another look could show the
        # handler of another worker's ranks at work in the checkpoint folder, which they share.
        needs_look = not self._files.paused_at_s
        self._pause()
        with self._files.lock:
            if needs_look:
                self._files.look()
            if self._shims.has_ranks:
                self._detector.signalled()

    async def before_terminating(self) -> None:
        """The ranks are about to get SIGTERM, after a fault or a cancel. They stay paused."""
        if self._may_be_saving():
            self._resume()
            pause = wire.Pause(stops=True, hurry=True)
            await in_thread(self._pause_between_saves, pause, _LAST_SAVE_S)
            await in_thread(self._note_signal)

    def before_killing(self) -> None:
        """The paused ranks are about to get SIGKILL, which must not wait for a look."""
        if self._may_be_saving():
            self._killed = self._files.open_files(), self._now_s()

    def _may_be_saving(self) -> bool:
        is_running = self._shims.has_ranks and self._report.phase < wire.WORKER_PHASE_SUCCEEDED
        return is_running and not self._files.saves_by_library

    def rank_crashed(self, ago_s: float) -> None:
        """A rank died of a signal that was not ours. If it was paused, its work ended earlier."""
        times_s = (self._crashed_s, self._files.paused_at_s, self._now_s() - ago_s)
        self._crashed_s = min(filter(None, times_s))
        self._files.before_next_look.append(self._detector.writer_died)

    async def ranks_ended(self) -> None:
        """Take the last look at the folders."""

        def look() -> None:
            with self._files.lock:
                if self._killed:
                    self._files.look(*self._killed)
                    self._detector.signalled()
                self._files.look({})
                if self._crashed_s:
                    self._detector.crashed(self._crashed_s)

        self.paused_s = self._files.paused_at_s = None
        looking = asyncio.ensure_future(in_thread(look))
        # A long scan moves no bytes, and the master must not take it for a stall.
        while not (await asyncio.wait([looking], timeout=1))[0]:
            self._on_bytes(1)
        looking.result()

    def _wait_between_looks_s(self, look_began_s: float, watching_since_s: float | None) -> float:
        """Looks take at most half of a core, and become rare if a save never seems to end."""
        now_s = self._system.monotonic_s()
        watched_s = 0 if watching_since_s is None else now_s - watching_since_s
        return max(_POLL_S, now_s - look_began_s, min(5, watched_s / 200))
