"""Passes on what a Trainer logs, also between its calls of `train`."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from yarn_gpu import training
from yarn_gpu.training._calls import Call


class Reporter(TrainerCallback):  # type: ignore[misc]
    """A callback that reports the Trainer's logged numbers to the job."""

    def __init__(self) -> None:
        #: The trainer's latest call of `train`.
        self.call: Call | None = None

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self.call:
            self.call.still_working()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, (int, float))}
        if self.call:
            self.call.log(state.global_step, numbers)
        else:
            run = training.attach()
            run._log(numbers, run.step)


def reporter_of(trainer: Any) -> Reporter:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, Reporter):
            return callback
    reporter = Reporter()
    trainer.add_callback(reporter)
    return reporter
