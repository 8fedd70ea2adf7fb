"""Checkpoints for a Lightning trainer, in one line. See docs/frameworks.md."""

from __future__ import annotations

import functools
import importlib
import math
import os
from pathlib import Path
from typing import Any

from yarn_gpu import training
from yarn_gpu.training._adapter import (
    check_world_size,
    log_at,
    save_is_due,
    still_working,
    training_ended,
)

__all__ = ["attach"]

_FILE = "lightning.ckpt"


def attach(trainer: Any) -> None:
    """Make `trainer.fit` resume, report its metrics, save when asked and stop when agreed."""
    check_world_size(
        trainer.world_size,
        "Use `launcher: torch`, and leave `num_nodes` and `devices` out of the Trainer.",
    )
    if not any(isinstance(callback, _Hooks) for callback in trainer.callbacks):
        # The trainer accepts only its own package's classes, of the two that Lightning ships as.
        package = type(trainer.fit_loop).__module__.partition(".loops.")[0]
        trainer.callbacks.append(_callback(package))
        trainer.fit = functools.partial(_fit, trainer)


def _fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The job's checkpoint wins over `ckpt_path`, which says where the first attempt starts."""
    # It is too early for `training.attach`: Lightning may have ranks to start yet.
    if folder := os.environ.get("YARN_GPU_RESUME_FROM"):
        # It is the fifth argument, and those after it only say how to load it.
        args, kwargs["ckpt_path"] = args[:4], str(Path(folder, _FILE))
    return type(trainer).fit(trainer, *args, **kwargs)


def _callback(package: str) -> _Hooks:
    # Lightning calls a Checkpoint last, when the module and other callbacks have had their say.
    base = importlib.import_module(f"{package}.callbacks").Checkpoint
    members = {"__reduce__": lambda _: (_callback, (package,))}
    callback: _Hooks = type("YarnGpu", (_Hooks, base), members)()
    return callback


class _Hooks:
    """A step ends after any validation and end of epoch that follow it, so a stop skips neither."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # With manual optimization, a batch may take any number of steps.
        total = (
            trainer.estimated_stepping_batches
            if module.automatic_optimization
            else trainer.max_steps
        )
        self._run = training.attach(total if 0 < total < math.inf else None)
        self._step = self._saved_step = trainer.global_step
        self._open = self._validated = False
        self._logged: dict[str, Any] = dict(trainer.callback_metrics)
        loop = trainer.fit_loop
        if getattr(loop, "restarted_on_epoch_end", False) and trainer.is_last_batch:
            # Under `max_steps`, Lightning would go back into the epoch that it had just ended.
            loop.epoch_progress.increment_completed()
            loop.epoch_loop.on_iteration_done()
            loop.on_iteration_done()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # While gradients accumulate the step stands still, and a save would drop them.
        self._open, self._step = trainer.global_step != self._step, trainer.global_step
        self._validated = False
        self._log(trainer, ahead=not self._open)
        loop = trainer.fit_loop
        if not _ends_epoch(trainer) and not loop.epoch_loop._should_check_val_fx(
            loop._data_fetcher
        ):
            self._end_step(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            still_working(self._run)

    def on_validation_end(self, trainer: Any, _: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated = True
            self._log(trainer)
            if not _ends_epoch(trainer):
                self._end_step(trainer)

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        self._log(trainer)
        self._end_step(trainer)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        if self._saved_step != trainer.global_step:
            self._save(trainer)
        training_ended(self._run)

    def _log(self, trainer: Any, *, ahead: bool = False) -> None:
        """Lightning keeps old values, but an old score must not be credited to newer weights."""
        metrics = dict(trainer.callback_metrics)
        fresh = {k: v for k, v in metrics.items() if v is not self._logged.get(k)}
        log_at(self._run, trainer.global_step + ahead, fresh)
        self._logged = metrics

    def _end_step(self, trainer: Any) -> None:
        was_open, self._open = self._open, False
        if was_open and save_is_due(self._run, self._step, validated=self._validated):
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        self._saved_step = trainer.global_step
        with self._run.checkpoint() as folder:
            trainer.save_checkpoint(folder / _FILE, weights_only=False)


def _ends_epoch(trainer: Any) -> bool:
    return bool(trainer.is_last_batch or 0 <= trainer.max_steps <= trainer.global_step)
