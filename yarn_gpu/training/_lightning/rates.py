"""Applies the optimizer and scheduler settings that a script has changed since its checkpoint.

Loading a checkpoint brings back the old settings. To tell a changed one from one that a schedule
has moved, the checkpoint also records each as `configure_optimizers` had made it.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import Any

import torch

from yarn_gpu.training._lightning.internals import say

# What torch's and timm's schedulers derive from the configured rate.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr", "base_values")
#: The rates that Lightning's finder has suggested. They vary by chance, and are not settings.
suggested_rates: list[float] = []


class Rates:
    """Notes the configured settings of the optimizers, and applies changed ones after a resume.

    Make it after `configure_optimizers`, and before a checkpoint is loaded.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._first_states = [copy.deepcopy(_state(each)) for each in self._schedulers]
        #: For each optimizer, the settings of its groups and of its schedulers.
        self.configured = [
            {
                "groups": [_settings(group) for group in optimizer.param_groups],
                "schedulers": [_settings(vars(part)) for part in self._parts_of(optimizer)],
            }
            for optimizer in trainer.optimizers
        ]

    def apply_changes(self, saved: list[dict[str, Any]] | None, *, quietly: bool = False) -> None:
        """`saved` is the `configured` of the script that saved, if the checkpoint has it."""
        for index, (optimizer, new) in enumerate(zip(self._trainer.optimizers, self.configured)):
            old = saved[index] if saved else self._guess_configured(optimizer, new)
            rates = [(_rate(a), _rate(b)) for a, b in zip(old["groups"], new["groups"])]
            if old == new or any(rate in suggested_rates for _, rate in rates):
                continue
            if not self._repeat_schedule(optimizer, new["groups"]):
                self._scale(optimizer, old["groups"], new["groups"])
            for before, after in dict.fromkeys(rates):
                if before != after and not quietly:
                    change = f"The configured learning rate was {before:g}, and is now {after:g}."
                    say(self._trainer, change)

    def _guess_configured(self, optimizer: Any, new: dict[str, Any]) -> dict[str, Any]:
        """Most schedulers note the first rate. Without a scheduler, it is the present one."""
        keys = ("initial_lr", "max_lr") if new["schedulers"] else ("lr",)
        groups = [
            {**group, **{key: loaded[key] for key in keys if key in loaded}}
            for group, loaded in zip(new["groups"], optimizer.param_groups)
        ]
        return {**new, "groups": groups}

    def _repeat_schedule(self, optimizer: Any, groups: list[dict[str, Any]]) -> bool:
        """Take the new schedule from its start to the saved step, if only the step decides it."""
        own = [index for index, each in enumerate(self._schedulers) if self._sets(each, optimizer)]
        if len(own) != 1 or len(groups) != len(optimizer.param_groups):
            return False
        scheduler = self._schedulers[own[0]]
        parts = _parts(scheduler)
        steps = next((part.last_epoch for part in parts if hasattr(part, "last_epoch")), None)
        if type(steps) is not int or not all(map(_goes_by_steps, parts)):
            return False
        scheduler.load_state_dict(copy.deepcopy(self._first_states[own[0]]))
        for group, settings in zip(optimizer.param_groups, groups):
            group.update(settings)
        first = next(part.last_epoch for part in parts if hasattr(part, "last_epoch"))
        with warnings.catch_warnings():
            # torch warns of a scheduler that steps before its optimizer.
            warnings.simplefilter("ignore")
            for _ in range(min(steps, getattr(scheduler, "total_steps", steps)) - first):
                scheduler.step()
        return True

    def _scale(self, optimizer: Any, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
        for index, (group, before, after) in enumerate(zip(optimizer.param_groups, old, new)):
            changed = {key: value for key, value in after.items() if before.get(key) != value}
            group.update({key: value for key, value in changed.items() if key not in _GROUP_RATES})
            rates = _rate(before), _rate(after)
            if rates[0] == rates[1]:
                continue
            for key in group.keys() & _GROUP_RATES:
                group[key] = _scaled(group[key], *rates)
            for part in self._parts_of(optimizer):
                for key in vars(part).keys() & _SCHEDULER_RATES:
                    values = vars(part)[key] = list(vars(part)[key])
                    values[index] = _scaled(values[index], *rates)

    def _parts_of(self, optimizer: Any) -> list[Any]:
        own = [each for each in self._schedulers if self._sets(each, optimizer)]
        return [part for scheduler in own for part in _parts(scheduler)]

    def _sets(self, scheduler: Any, optimizer: Any) -> bool:
        # DeepSpeed wraps its one optimizer.
        return scheduler.optimizer is optimizer or len(self._trainer.optimizers) == 1


def _parts(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(part for each in inner for part in _parts(each))]


def _goes_by_steps(scheduler: Any) -> bool:
    # One that needs an argument, as ReduceLROnPlateau needs a score, cannot be repeated.
    arguments = inspect.signature(scheduler.step).parameters.values()
    needs_more = any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments)
    return isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler) and not needs_more


def _state(scheduler: Any) -> Any:
    return scheduler.state_dict() if _goes_by_steps(scheduler) else None


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.copy(value) for key, value in values.items() if _is_numbers(value)}


def _is_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_numbers, value))
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _rate(group: dict[str, Any]) -> float:
    """A schedule with a warm-up has lowered `lr` before the first step."""
    return float(next((group[key] for key in ("max_lr", "initial_lr", "lr") if key in group), 0))


def _scaled(value: float, old: float, new: float) -> float:
    return new if value == old or not old else value / old * new
