"""Checkpoints for the Hugging Face Trainer, in one line. See docs/frameworks.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from yarn_gpu import training
from yarn_gpu.training._adapter import (
    check_world_size,
    log_at,
    save_is_due,
    script_uses_library,
    still_working,
    training_ended,
)

__all__ = ["attach"]


def attach(trainer: Any) -> None:
    """Make `trainer.train` resume, report its metrics, save when asked and stop when agreed."""
    check_world_size(
        trainer.args.world_size,
        "Use `launcher: torch`. On CPUs the Trainer also needs `use_cpu=True`.",
    )
    if not any(isinstance(each, YarnGpu) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(YarnGpu(trainer))


class YarnGpu(TrainerCallback):  # type: ignore[misc]
    """A callback alone can neither resume, nor act once a step's evaluation is over."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._run = training.attach()
        self._validated = self._epoch_ended = False
        self._saved_step = 0
        trainer.train = functools.partial(self._train, trainer.train)
        trainer._maybe_log_save_evaluate = functools.partial(
            self._end_step, trainer._maybe_log_save_evaluate
        )
        if hasattr(trainer, "_run_epoch"):
            trainer._run_epoch = functools.partial(self._run_epoch, trainer._run_epoch)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training.attach(state.max_steps)
        self._saved_step = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._validated = self._epoch_ended = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_ended = True

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        still_working(self._run)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training_ended(self._run)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._validated = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        numbers = {k: v for k, v in logs.items() if isinstance(v, (int, float))}
        log_at(self._run, state.global_step, numbers)

    def _train(
        self, train: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """The job's checkpoint wins over the caller's, which is where the first attempt starts."""
        if folder := self._run.resume_from:
            found = next(folder.glob("checkpoint-*"), None)
            if found is None:
                raise FileNotFoundError(f"{folder} holds no checkpoint of a Hugging Face Trainer.")
            resume_from_checkpoint = str(found)
        return train(resume_from_checkpoint, *args, **kwargs)

    def _run_epoch(self, run_epoch: Any, *args: Any, **kwargs: Any) -> None:
        """Resumed from its last step, the Trainer would take one more before it noticed."""
        if self._trainer.state.global_step < self._trainer.state.max_steps:
            run_epoch(*args, **kwargs)

    def _end_step(self, log_and_evaluate: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer comes here after each step, and once more after an epoch's last."""
        log_and_evaluate(*args, **kwargs)
        state, control = self._trainer.state, self._trainer.control
        last = control.should_training_stop
        comes_again = not self._epoch_ended and (last or float(state.epoch).is_integer())
        if comes_again or state.global_step == self._saved_step:
            return
        if save_is_due(self._run, state.global_step, validated=self._validated) or last:
            self._save()

    def _save(self) -> None:
        trainer = self._trainer
        self._saved_step = trainer.state.global_step
        # Whatever the Trainer's own saves do, this one is whole, written once, and stays here.
        plain = {"save_only_model": False, "save_on_each_node": False, "push_to_hub": False}
        with self._run.checkpoint() as folder, _changed(trainer.args, **plain):
            (folder / f"checkpoint-{self._saved_step}").mkdir(exist_ok=True)
            # `load_best_model_at_end` must not be left pointing at a folder that is about to go.
            best = _changed(trainer.state, best_model_checkpoint=None)
            with best, _changed(trainer, _get_output_dir=lambda trial: str(folder)):
                trainer._save_checkpoint(trainer.model_wrapped, None)


@contextlib.contextmanager
def _changed(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


def install(module: Any) -> None:
    """Called once a job with `checkpoint.adapter: auto` has imported `transformers.trainer`."""
    train = module.Trainer.train

    @functools.wraps(train)
    def attach_and_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if script_uses_library() or "train" in vars(trainer):
            return train(trainer, *args, **kwargs)
        attach(trainer)
        return trainer.train(*args, **kwargs)

    module.Trainer.train = attach_and_train
