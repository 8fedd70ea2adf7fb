"""Exact stops and resumes for a Lightning trainer. See docs/frameworks.md."""

from __future__ import annotations

import functools
import importlib
import os
import re
from types import ModuleType
from typing import Any, Callable

from yarn_gpu.training._adapter import cannot_drive, check_world_size, script_uses_library
from yarn_gpu.training._lightning import fit
from yarn_gpu.training._lightning.internals import missing_internal, package_of

__all__ = ["attach"]


def attach(trainer: Any) -> None:
    """Make `trainer.fit` resume, report its metrics, save when asked and stop when agreed."""
    if _can_drive(trainer):
        check_world_size(trainer.world_size, fit.WORLD_SIZE_REMEDY)
        trainer.fit = functools.partial(_attached_fit, trainer)


def install(module: ModuleType) -> None:
    """Attach to every trainer of `module`, which defines Lightning's `Trainer`."""
    original = module.Trainer.fit

    @functools.wraps(original)
    def automatic_fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        train = functools.partial(original, trainer, *args, **kwargs)
        if script_uses_library() or not _can_drive(trainer):
            return train()
        return fit.drive(trainer, train)

    module.Trainer.fit = automatic_fit
    if connector := getattr(module, "_AcceleratorConnector", None):
        connector.__init__ = _spanning_the_job(connector.__init__)


def _attached_fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    return fit.drive(trainer, functools.partial(type(trainer).fit, trainer, *args, **kwargs))


def _spanning_the_job(initialize: Callable[..., None]) -> Callable[..., None]:
    """LightningCLI passes the Trainer's defaults as arguments, which hides the launcher's."""

    @functools.wraps(initialize)
    def initialize_for_job(connector: Any, *args: Any, **kwargs: Any) -> None:
        devices = kwargs.get("devices")
        # One device on one node is how a script asks for a trainer that evaluates by itself.
        if kwargs.get("num_nodes") == 1 and devices not in (1, "1", [0]):
            kwargs["num_nodes"] = int(os.environ.get("PL_TRAINER_NUM_NODES", 1))
        if devices == "auto" and os.environ.get("PL_TRAINER_DEVICES", "").isdecimal():
            kwargs["devices"] = int(os.environ["PL_TRAINER_DEVICES"])
        initialize(connector, *args, **kwargs)

    return initialize_for_job


def _can_drive(trainer: Any) -> bool:
    version = importlib.import_module(package_of(trainer)).__version__
    if not re.match(r"2\.", version):
        reason = "the adapter needs a version from 2.0 on, and before 3"
    elif missing := missing_internal(trainer):
        reason = f"its trainer has no `{missing}`"
    else:
        return True
    cannot_drive(f"Lightning {version}", reason)
    return False
