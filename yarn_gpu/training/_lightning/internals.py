"""How the adapter reaches into Lightning, whose callbacks come too early to save a whole step."""

from __future__ import annotations

import importlib
import operator
import sys
from typing import Any

FINDERS = ("callbacks.LearningRateFinder", "callbacks.BatchSizeFinder")
_NEEDED = (
    "_run",
    "_run_stage",
    "_run_sanity_check",
    "_teardown",
    "_checkpoint_connector.restore",
    "_checkpoint_connector.restore_loops",
    "_logger_connector._callback_metrics",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._restarting",
    "fit_loop.epoch_progress",
    "fit_loop.setup_data",
    "fit_loop.on_run_start",
    "fit_loop.on_advance_start",
    "fit_loop.on_advance_end",
    "fit_loop.on_run_end",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._evaluation_step",
)


def missing_internal(trainer: Any) -> str | None:
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(trainer)
        except AttributeError:
            return name
    return None


def package_of(trainer: Any) -> str:
    """Lightning ships as two packages, and a trainer accepts only the classes of its own."""
    modules = (base.__module__ for base in reversed(type(trainer).__mro__))
    suffix = ".trainer.trainer"
    return next(name[: -len(suffix)] for name in modules if name.endswith(suffix))


def lightning_class(trainer: Any, path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package_of(trainer)}.{module}"), name)


def callbacks_of(trainer: Any, *paths: str) -> list[Any]:
    classes = tuple(lightning_class(trainer, path) for path in paths)
    return [callback for callback in trainer.callbacks if isinstance(callback, classes)]


def say(trainer: Any, message: str) -> None:
    if trainer.is_global_zero:
        print(f"yarn-gpu: {message}", file=sys.stderr, flush=True)
