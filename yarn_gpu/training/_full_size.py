"""What the adapters share to train an elastic job as if it had all its workers.

On fewer workers, each rank emulates several ranks of the full size. It makes one forward and
backward pass for each of them, with exactly the batch that that rank would have had. So the number
of workers must divide the full number, and no batch is larger than the script asked for.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

from yarn_gpu.training._elastic import ElasticJob
from yarn_gpu.training._world_size_uses import world_size_uses

_Value = TypeVar("_Value")
# The steps at which two schedules are compared.
_SAMPLED_STEPS = [3**power for power in range(14)]


class FullSize:
    """The ranks and settings that one call of `train` or `fit` would have at the job's full size.

    A script may derive its settings from the world size. So a checkpoint records them, and while
    the job's code and settings stay the same, a smaller gang goes by that record.
    """

    def __init__(
        self, job: ElasticJob, rank: int, world_size: int, saved: dict[str, Any] | None
    ) -> None:
        """`saved` is the `record()` in the checkpoint that the call resumes from."""
        self._job = job
        #: How many ranks of the full size each rank emulates.
        self.passes = job.full_workers // job.workers
        self.world_size = world_size * self.passes
        #: Which those are. The rank's own number comes first.
        self.ranks = range(rank, self.world_size, world_size)
        is_valid = saved and (saved["version"], saved["ranks"]) == (job.version, self.world_size)
        self._recorded: dict[str, Any] = saved["settings"] if saved and is_valid else {}
        self._settings: dict[str, Any] = {}

    def record(self) -> dict[str, Any]:
        return {"version": self._job.version, "ranks": self.world_size, "settings": self._settings}

    def check(self, obstacle: str) -> None:
        """Report the usable sizes. `obstacle` is why only the full size is usable, or ""."""
        job, uses = self._job, world_size_uses()
        if uses.in_loss:
            obstacle = obstacle or f"its loss depends on the number of ranks ({uses.in_loss})"
        if obstacle:
            job.use_only_full_size(obstacle)
            return
        if use := self.world_size_use():
            self.start_at_full_size(f"it computes with the world size ({use})")
        divisors = [size for size in job.sizes if job.full_workers % size == 0]
        job.use_only(divisors, "each rank must do the work of a whole number of ranks")
        if use and self.passes > 1:
            job.warn(
                f"It computes with the world size ({use}). It keeps the batch, the limits and the "
                "optimizer settings of its full size, but any other such value changes."
            )

    def world_size_use(self) -> str:
        """Where the job computes with the world size, or "" if it was not seen to."""
        return world_size_uses().anywhere or (
            "its command" if self._job.command_has_world_size else ""
        )

    def start_at_full_size(self, why: str) -> None:
        """The settings cannot be trusted at this size, unless there is a record of them."""
        if self.passes > 1 and not self._recorded:
            self._job.use_only_full_size(f"{why}. It can shrink once it has saved at that size")

    def setting(self, name: str, value: _Value) -> _Value:
        """Returns the value to train with, in place of the one that the script has now."""
        recorded = self._recorded.get(name, value)
        if self.passes > 1:
            value = recorded
        elif recorded != value:
            self._job.warn(
                f"Its {name} has changed since the checkpoint. If that depends on the world size, "
                "the steps that it took on fewer workers had another value."
            )
        self._settings[name] = value
        return value

    def require_same(self, name: str, value: Any) -> None:
        """For a setting that the adapter cannot put back."""
        if self.setting(name, value) != value:
            self._job.use_only_full_size(f"its {name} depends on the world size")

    def require_same_schedule(self, schedulers: Iterable[Any]) -> None:
        """A checkpoint has a schedule's numbers, but not those inside the script's functions."""
        parts = [getattr(each, "scheduler", each) for each in schedulers]
        for part in parts:
            parts += getattr(part, "_schedulers", [])
        functions = [function for part in parts for function in getattr(part, "lr_lambdas", [])]
        factors = []
        for function, step in itertools.product(functions, _SAMPLED_STEPS):
            # A function need not be defined past the last step.
            with contextlib.suppress(Exception):
                factors.append(f"{float(function(step)):.9g}")
        self.require_same("learning-rate schedule", factors)


def sampler_obstacle(sampler: Any, *packages: str) -> str:
    """The script's own sampler may split the data by rank, in a way that nobody else can repeat."""
    if type(sampler).__module__.startswith(("torch.utils.data.sampler", *packages)):
        return ""
    return f"it has a sampler of its own, a {type(sampler).__name__}"


def model_obstacle(model: Any) -> str:
    if any(type(part).__name__ == "SyncBatchNorm" for part in model.modules()):
        return "its SyncBatchNorm needs the batches of all ranks at once"
    return ""
