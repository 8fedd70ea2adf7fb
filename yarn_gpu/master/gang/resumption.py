"""Tracks whether an attempt makes progress beyond the checkpoint that it resumed from. Pure.

The scheduler decides from this whether to fall back to an older checkpoint, and whether a job
starts over in every time slice.
"""

from collections.abc import Sequence
from typing import NamedTuple

from yarn_gpu.storage.checkpoints.manifests import last_change, step_of, summary
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, Progress
from yarn_gpu.v1.gang_pb2 import Task, Training

# A healthy script may count up to its checkpoint's step, or redo the steps since its own last save.
# Only one that loads nothing spends nearly all of its time there.
_REPEATING_SHARE = 0.8


class _StepAt(NamedTuple):
    step: int
    at_s: float


class Resumption:
    """Compares the steps that an attempt reports with the step of its restored checkpoint."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._restored_step = self._restored_total = self._total = 0
        self._first: _StepAt | None = None
        self._last = _StepAt(0, 0)
        # When the attempt last took a step that its checkpoint had already reached.
        self._repeated_until_s: float | None = None
        self._counts_whole_run = True
        self._restored_library_save = False

    @property
    def logged(self) -> Progress | None:
        """The progress to record in a new checkpoint, or None if the steps count only an epoch."""
        if not self._counts_whole_run:
            return None
        return Progress(step=self._last.step, total_steps=self._total)

    def start(self, history: Sequence[Checkpoint], training: Training) -> None:
        """`history` begins with the checkpoint that was restored, if there is one."""
        choice = self._task.choice
        if choice.note and choice.checkpoint == training.resumed_from:
            training.warnings.append(choice.note)
        if not history:
            return
        self._restored_step = step_of(history[0]) or 0
        self._restored_library_save = history[0].HasField("step")
        self._restored_total = history[0].logged_total_steps
        # After a change of code or settings, that change is the likelier cause of a failure.
        if (change := last_change(history)) and change[0].revision == self._task.revision:
            training.fallback.CopyFrom(summary(change[1]))

    def follow(
        self, reports: Sequence[wire.WorkerReport], training: Training, now_s: float
    ) -> None:
        self._follow_steps([report.library for report in reports], now_s)
        saved = training.checkpoint
        training.wrote_state |= saved.name != training.resumed_from and not saved.only_logs_changed
        went_further = self._last.step > self._restored_step or not self._counts_whole_run
        if training.wrote_state or went_further:
            training.ClearField("fallback")
        training.first_step = self._first.step if self._first else 0
        # A script that uses the library has nothing to load until its first save.
        is_first_save = saved.HasField("step") and not self._restored_library_save
        training.repeats_steps = self._repeats_steps() and not is_first_save

    def _follow_steps(self, libraries: Sequence[wire.LibraryReport], now_s: float) -> None:
        step = first = max((pulse.step for each in libraries for pulse in each.pulses), default=0)
        if step:
            self._counts_whole_run = True
        elif library := next((each for each in libraries if each.logged.first), None):
            step, first = library.logged.last, library.logged.first
            self._total = library.progress.total_steps
            if self._total and self._restored_total not in (0, self._total):
                # A progress bar over the steps that are left starts at 1 in each attempt.
                self._restored_step = 0
            # A progress bar that is full while the job goes on counts one epoch.
            is_full = 0 < self._total <= step
            self._counts_whole_run = not (library.logged.went_back or is_full)
        if step and step != self._last.step:
            self._first = self._first or _StepAt(first, now_s)
            self._last = _StepAt(step, now_s)
            if step <= self._restored_step:
                self._repeated_until_s = now_s

    def _repeats_steps(self) -> bool:
        first, until_s = self._first, self._repeated_until_s
        if first is None or until_s is None or not self._counts_whole_run:
            return False
        mostly = until_s - first.at_s >= _REPEATING_SHARE * (self._last.at_s - first.at_s)
        return mostly and first.step < self._restored_step
