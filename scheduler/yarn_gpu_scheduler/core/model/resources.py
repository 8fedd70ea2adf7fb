"""Named amounts of GPUs, CPUs and memory, and all arithmetic on them."""

from collections.abc import Iterable
from typing import NamedTuple

from yarn_gpu.base.units import counted, format_size

# The job file's name for each resource.
NAMES = ("gpus", "cpus", "memory")
# A free GPU is stranded when less than this much of its share of CPUs or memory is left for it.
_USABLE_SHARE = 0.25
# Planning makes millions of these, and this is twice as fast as a named tuple's constructor.
_new = tuple.__new__


class Resources(NamedTuple):
    """An amount of each resource. Only a balance, which `less` gives, can be negative."""

    gpus: int = 0
    cpus: int = 0
    memory_mib: int = 0

    def of(self, name: str) -> int:
        return self[NAMES.index(name)]

    def names(self) -> list[str]:
        """Returns the resources of which there is any."""
        return [name for name, value in zip(NAMES, self, strict=True) if value > 0]

    def plus(self, other: "Resources") -> "Resources":
        return _new(Resources, (self[0] + other[0], self[1] + other[1], self[2] + other[2]))

    def less(self, other: "Resources") -> "Resources":
        """Returns the balance, which is negative where `other` is larger."""
        return _new(Resources, (self[0] - other[0], self[1] - other[1], self[2] - other[2]))

    def minus(self, other: "Resources") -> "Resources":
        """Returns what is left. It is never negative, so an overbooked node reads as full."""
        gpus, cpus, memory_mib = self[0] - other[0], self[1] - other[1], self[2] - other[2]
        return _new(Resources, (max(0, gpus), max(0, cpus), max(0, memory_mib)))

    def times(self, count: int) -> "Resources":
        return _new(Resources, (self[0] * count, self[1] * count, self[2] * count))

    def holds(self, other: "Resources") -> bool:
        return self[0] >= other[0] and self[1] >= other[1] and self[2] >= other[2]

    def count_of(self, part: "Resources") -> int:
        """Returns how many times `part` fits. `part` must not be empty."""
        return min(have // need for have, need in zip(self, part, strict=True) if need)

    def only_in(self, other: "Resources") -> "Resources":
        """Leaves out the resources of which `other` has none."""
        return Resources(*(own if its else 0 for own, its in zip(self, other, strict=True)))

    def rounded_up(self, steps: "Resources") -> "Resources":
        """Rounds up to multiples of `steps`, as YARN rounds a request."""
        return Resources(
            *(
                max(step, -(-value // step) * step) if step else value
                for value, step in zip(self, steps, strict=True)
            )
        )

    def describe(self) -> str:
        *first, last = map(self.describe_one, NAMES)
        return f"{', '.join(first)} and {last}"

    def describe_one(self, name: str) -> str:
        return amount(name, self.of(name))


NOTHING = Resources()


def total_of(parts: Iterable[Resources]) -> Resources:
    return Resources(*map(sum, zip(*parts, strict=True)))


def least_of(parts: Iterable[Resources]) -> Resources:
    """Returns the smallest amount of each resource."""
    return Resources(*map(min, zip(*parts, strict=True)))


def capacity(free: Resources, size: Resources, master: Resources) -> int:
    """Returns how many workers fit on a node.

    Room is left for a master, which may land anywhere.
    """
    gpus, cpus, memory_mib = free[0] - master[0], free[1] - master[1], free[2] - master[2]
    if gpus < size[0] or cpus < size[1] or memory_mib < size[2]:
        return 0
    plenty = gpus + cpus + memory_mib
    return min(
        gpus // size[0] if size[0] else plenty,
        cpus // size[1] if size[1] else plenty,
        memory_mib // size[2] if size[2] else plenty,
    )


def stranded_gpus(free: Resources, total: Resources) -> int:
    """Returns how many of a node's free GPUs have too few CPUs or too little memory left."""
    usable = free.gpus
    for left, whole in zip(free[1:], total[1:], strict=True) if usable else ():
        if whole:
            usable = min(usable, int(left * total.gpus / whole / _USABLE_SHARE))
    return free.gpus - usable


def amount(name: str, value: int) -> str:
    """Puts one resource in words, such as "1 GPU" or "32GiB of memory"."""
    if name == "memory":
        return f"{format_size(value)} of memory"
    return counted(value, {"gpus": "GPU", "cpus": "CPU"}[name])
