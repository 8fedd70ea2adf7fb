"""The shape of a gang: the groups that a job asks for, and the slots that it is given.

The journal stores these classes as they are, so their fields are part of its format.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu.gpu.memory_sizes import nominal_mib
from yarn_gpu_scheduler.core.model.resources import Resources, total_of


@dataclass(frozen=True, slots=True)
class Constraints:
    """Which nodes a group accepts."""

    # A part of the model's name, in upper or lower case.
    gpu_model: str = ""
    min_gpu_memory_mib: int = 0
    label: str = ""
    avoid: tuple[str, ...] = ()
    # The job has several GPUs, so a node that gives out MIG instances does not suit it.
    whole_gpus: bool = False

    @property
    def names_gpus(self) -> bool:
        return bool(self.gpu_model or self.min_gpu_memory_mib)

    def accepts(self, model: str, memory_mib: int) -> bool:
        is_large_enough = nominal_mib(memory_mib) >= self.min_gpu_memory_mib
        return is_large_enough and self.gpu_model.casefold() in model.casefold()


ANYWHERE = Constraints()


@dataclass(frozen=True, slots=True)
class Group:
    """Workers that are all alike: those of one role, or all workers of a job without roles."""

    workers: int
    # The resources of one worker.
    size: Resources
    ranks_per_worker: int = 1
    constraints: Constraints = ANYWHERE
    # The group may run with as few workers as this. Only a job's sole group can have it.
    min_workers: int | None = None
    role: str = ""
    helper: bool = False


class Slot(NamedTuple):
    """One worker's place in an allocation. Its position among the slots is the worker's number."""

    role: str
    node: str
    size: Resources
    ranks: int
    first_rank: int
    helper: bool


def group_of_each_worker(groups: Sequence[Group], workers: int) -> list[Group]:
    return [group for group in groups for _ in range(group.workers)][:workers]


def slots_on(groups: Sequence[Group], nodes: Sequence[str]) -> tuple[Slot, ...]:
    """Gives each worker its node and its ranks. A smaller gang has fewer nodes."""
    slots, rank = [], 0
    for group, node in zip(group_of_each_worker(groups, len(nodes)), nodes, strict=True):
        slots.append(Slot(group.role, node, group.size, group.ranks_per_worker, rank, group.helper))
        rank += group.ranks_per_worker
    return tuple(slots)


def gang_total(groups: Sequence[Group], workers: int) -> Resources:
    if len(groups) == 1:
        return groups[0].size.times(workers)
    return total_of(group.size.times(group.workers) for group in groups)


def largest_within(counts: Sequence[int], limit: int) -> int:
    """Returns the largest of the ascending `counts` up to `limit`, or the smallest if none is."""
    return counts[max(0, bisect_right(counts, limit) - 1)]
