"""Lets a changed learning rate, or another setting of the optimizer, apply after a resume.

Loading the optimizer brings back the settings that it was saved with. So the adapter notes what the
script configured, and after loading sets again whatever differs from the checkpoint's note.
"""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import LambdaLR


def configured_settings(optimizer: Any) -> list[dict[str, Any]]:
    """For each parameter group, before a checkpoint is loaded. `lr` is the schedule's base rate."""
    settings = []
    for group in optimizer.param_groups:
        values = {name: value for name, value in group.items() if _is_setting(value)}
        if "initial_lr" in values:
            values["lr"] = values.pop("initial_lr")
        settings.append(values)
    return settings


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return type(value) in (int, float)


def apply_settings(
    optimizer: Any, scheduler: Any, new: list[dict[str, Any]], old: list[dict[str, Any]] | None
) -> None:
    """After a checkpoint is loaded. `old` is what was configured then, if it was noted."""
    groups = optimizer.param_groups
    if old is None:
        old = [{"lr": group["initial_lr"]} if "initial_lr" in group else {} for group in groups]
    if not len(groups) == len(old) == len(new):
        return
    # accelerate may have wrapped it.
    scheduler = getattr(scheduler, "scheduler", scheduler)
    for index, group in enumerate(groups):
        for name, value in new[index].items():
            before = old[index].get(name, value)
            if before == value:
                continue
            if name == "lr":
                _change_rate(group, index, scheduler, before, value)
            else:
                group[name] = value
    if isinstance(scheduler, LambdaLR):
        # The saved rate is the old schedule's. A finished run that is extended has saved 0.
        for index, group in enumerate(groups):
            factor = scheduler.lr_lambdas[index](scheduler.last_epoch)
            group["lr"] = scheduler.base_lrs[index] * factor
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [group["lr"] for group in groups]


def _change_rate(group: dict[str, Any], index: int, scheduler: Any, old: float, new: float) -> None:
    """The rate keeps its place in the schedule."""
    group["lr"] = group["lr"] * new / old if old else new
    if "initial_lr" in group:
        group["initial_lr"] = new
    schedulers = [scheduler]
    for each in schedulers:
        if hasattr(each, "base_lrs"):
            each.base_lrs[index] = new
        schedulers += getattr(each, "_schedulers", [])
