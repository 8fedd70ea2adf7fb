"""Reports each step of Lightning's loop to the job, and saves or stops where one ends."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Any, Callable

import torch

from yarn_gpu.training._calls import Call
from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.resume import Resume
from yarn_gpu.training._lightning.state import FitState
from yarn_gpu.training._patches import wrapped


class Steps:
    """Wraps Lightning's fit loop, to report each step and to save where one ends.

    A step ends after any validation and end of epoch that follow it, so a stop skips neither.
    """

    def __init__(self, trainer: Any, call: Call, state: FitState, resume: Resume | None) -> None:
        self._trainer, self._call, self._state = trainer, call, state
        self._loop = trainer.fit_loop
        self._reload_data = self._loop.setup_data
        # This becomes None once the loop is back at the saved step.
        self._resume = resume
        self._step = 0
        self._stepped = self._validated = self._finished = self._running = False
        self._logged: dict[str, Any] = {}

    def run(self, run_loop: Callable[[], None]) -> None:
        """Replaces `run` of the fit loop."""
        if self._running:
            # A callback of the Tuner's is trying something out.
            run_loop()
            return
        self._running = True
        with self._state.following_training():
            if self._start():
                with self._hooks():
                    run_loop()
            elif self._resume:
                # The last save comes before these hooks, so what they do is in no checkpoint.
                self._loop.on_run_start()
                self._resume.between_epochs()
                self._loop.on_run_end()
        self._state.best_models.share()
        self._call.end()

    def _start(self) -> bool:
        """Returns False if a resumed call has nothing left to train."""
        trainer, resume = self._trainer, self._resume
        if resume:
            resume.prepare()
        else:
            self._loop.setup_data()
        self._step = trainer.global_step
        if resume is None:
            self._call.start(self._step, self._total(trainer.current_epoch, 0))
            return True
        stays_stopped = resume.stopped_early and self._loop._can_stop_early
        if self._call.superseded or stays_stopped or self._at_limit(resume.epochs):
            planned = trainer.estimated_stepping_batches
            self._call.start(self._step, planned if 0 <= planned < self._step else self._step)
            return False
        # The call may have been given more epochs, which its total does not show if it has none.
        self._call.mark_unfinished()
        self._call.start(self._step, self._total(resume.epochs, resume.batches))
        resume.train_on()
        return True

    def _total(self, epochs: int, batches: int) -> int | None:
        """The last step, counted on from this one, since earlier epochs may have differed."""
        trainer = self._trainer
        total = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        length, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
        # With manual optimization, a batch may take any number of steps.
        countable = trainer.lightning_module.automatic_optimization and length < math.inf
        if countable and trainer.max_epochs >= 0:
            left = (trainer.max_epochs - epochs) * math.ceil(length / accumulated)
            total = min(total, self._step + left - batches // accumulated)
        return None if total == math.inf else int(total)

    def _at_limit(self, epochs: int) -> bool:
        trainer = self._trainer
        return bool(0 <= trainer.max_steps <= self._step or 0 <= trainer.max_epochs <= epochs)

    def _hooks(self) -> contextlib.ExitStack:
        epoch_loop, stack = self._loop.epoch_loop, contextlib.ExitStack()
        for owner, name, hook in (
            (self._loop, "on_advance_start", self._begin_epoch),
            # `_begin_epoch` calls it instead, once a resume has restored the random states.
            (self._loop, "setup_data", lambda _: None),
            (epoch_loop, "on_run_start", self._begin_batches),
            (epoch_loop, "advance", self._train_batch),
            (epoch_loop.val_loop, "run", self._validate),
            (epoch_loop.val_loop, "_evaluation_step", self._validate_batch),
            (epoch_loop, "on_advance_end", self._end_batch),
            (self._loop, "on_advance_end", self._end_epoch),
            (self._loop, "on_run_end", self._end_training),
        ):
            stack.enter_context(wrapped(owner, **{name: hook}))
        return stack

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        if self._resume:
            self._resume.before_epoch()
        self._reload_data()
        self._state.at_epoch_start = generators.states_of(generators.find())
        begin()

    def _begin_batches(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        begin(fetcher)
        if resume := self._resume:
            self._resume = None
            resume.before_batch(self._call.still_working)
            self._logged = dict(self._trainer._logger_connector._callback_metrics)

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._stepped = self._validated = False
        advance(fetcher)
        # While gradients accumulate the step stands still, and a save would drop them.
        self._stepped = self._trainer.global_step != self._step
        self._step = self._trainer.global_step
        self._log(self._step + (not self._stepped))

    def _validate(self, run: Callable[[], Any]) -> Any:
        results = run()
        self._validated = True
        self._log(self._step)
        return results

    def _validate_batch(self, evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        evaluate(*args, **kwargs)
        self._call.still_working()

    def _end_batch(self, end: Callable[..., None], *args: Any) -> None:
        end(*args)
        if self._stepped and not self._loop.epoch_loop.done:
            self._end_step(last=False)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._state.rank.forget_sums()
        self._step = self._trainer.global_step
        self._log(self._step)
        stops = self._trainer.should_stop and self._loop._can_stop_early
        last = stops or self._at_limit(self._loop.epoch_progress.current.processed)
        if self._stepped or last:
            self._end_step(last=last)

    def _end_training(self, end: Callable[[], None]) -> None:
        if not self._finished:
            self._end_step(last=True)
        self._call.end()
        end()

    def _end_step(self, *, last: bool) -> None:
        self._stepped, self._finished = False, last
        if self._call.save_is_due(self._step, validated=self._validated, last=last):
            limited = self._trainer.should_stop or 0 <= self._trainer.max_steps <= self._step
            has_data = not self._loop.epoch_loop._num_ready_batches_reached()
            with self._call.checkpoint(finished=last) as folder:
                cut_short = last and limited and has_data
                self._state.save(folder, cut_short=cut_short, stopping=self._call.is_stopping)

    def _log(self, step: int) -> None:
        """Log only the new values, so that an old score is not credited to newer weights."""
        metrics = dict(self._trainer.callback_metrics)
        fresh = {
            name: value
            for name, value in metrics.items()
            if value is not self._logged.get(name) and _is_number(value)
        }
        self._call.log(step, fresh)
        self._logged = metrics


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
