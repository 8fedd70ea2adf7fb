"""Checkpoints for the Hugging Face Trainer. See docs/frameworks.md."""

from __future__ import annotations

import functools
import re
from typing import Any

import transformers

from yarn_gpu.training._adapter import cannot_drive, check_world_size, script_uses_library
from yarn_gpu.training._calls import training_call
from yarn_gpu.training._trainer.output_dir import link_restored_checkpoints

__all__ = ["attach"]

# Before it, the Trainer miscounts the steps of an epoch that gradient accumulation does not divide.
_OLDEST = (4, 52)
# What the adapter wraps or calls, and another version may have dropped.
_METHODS = (
    "_get_output_dir",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "get_train_dataloader",
    "set_initial_training_values",
)
# The trainers, by id, whose `train` is running under the adapter.
_driven: set[int] = set()

link_restored_checkpoints()


def attach(trainer: Any) -> None:
    """Make `trainer.train` resume, report its metrics, save when asked and stop when agreed."""
    if _can_drive(trainer) and getattr(trainer.train, "func", None) is not _train:
        from yarn_gpu.training._trainer.reporter import reporter_of

        _check_world_size(trainer)
        reporter_of(trainer)
        trainer.train = functools.partial(_train, trainer, trainer.train)


def install(module: Any) -> None:
    """Called once a job with `checkpoint.adapter: auto` has imported `transformers.trainer`."""
    original = module.Trainer.train

    @functools.wraps(original)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if script_uses_library() or not _can_drive(self):
            return original(self, *args, **kwargs)
        _check_world_size(self)
        return _train(self, functools.partial(original, self), *args, **kwargs)

    module.Trainer.train = train


def _can_drive(trainer: Any) -> bool:
    version = transformers.__version__
    missing = [name for name in _METHODS if not hasattr(trainer, name)]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        reason = "its adapter needs {}.{} or later".format(*_OLDEST)
    elif missing:
        reason = f"its Trainer has no method {missing[0]}"
    elif getattr(trainer, "is_distributed_loading_by_transformers", False):
        reason = "its Trainer cannot resume a model that was sharded by a `DistributedConfig`"
    else:
        return True
    cannot_drive(f"transformers {version}", reason)
    return False


def _check_world_size(trainer: Any) -> None:
    check_world_size(
        trainer.args.world_size,
        "Use `launcher: torch`. On CPUs the Trainer also needs `use_cpu=True`.",
    )


def _train(
    trainer: Any, train: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    # A hyperparameter search chooses other trials each time, so none of them can be resumed.
    is_trial = kwargs.get("trial", args[0] if args else None) is not None
    if is_trial or id(trainer) in _driven:
        return train(resume_from_checkpoint, *args, **kwargs)
    # This needs a Trainer that can be driven, and must not run while transformers is importing.
    from yarn_gpu.training._trainer.driver import Driver

    _driven.add(id(trainer))
    try:
        with training_call() as call:
            if call is None:
                return train(resume_from_checkpoint, *args, **kwargs)
            return Driver(trainer, call).train(train, resume_from_checkpoint, *args, **kwargs)
    finally:
        _driven.remove(id(trainer))
