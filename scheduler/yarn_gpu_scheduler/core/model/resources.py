"""GPUs, CPUs and memory as one vector."""

from typing import NamedTuple

from yarn_gpu.base.units import counted, format_size


class Resources(NamedTuple):
    """An amount of GPUs, CPUs and memory."""

    gpus: int = 0
    cpus: int = 0
    memory_mib: int = 0

    def plus(self, other: "Resources") -> "Resources":
        return Resources(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Resources") -> "Resources":
        """Returns what is left. It is never negative, so an overbooked node reads as full."""
        return Resources(
            max(0, self[0] - other[0]), max(0, self[1] - other[1]), max(0, self[2] - other[2])
        )

    def times(self, count: int) -> "Resources":
        return Resources(self[0] * count, self[1] * count, self[2] * count)

    def holds(self, other: "Resources") -> bool:
        return self[0] >= other[0] and self[1] >= other[1] and self[2] >= other[2]

    def count_of(self, part: "Resources") -> int:
        """Returns how many times `part` fits. `part` must not be empty."""
        return min(have // need for have, need in zip(self, part, strict=True) if need)

    def describe(self) -> str:
        return f"{amount(0, self[0])}, {amount(1, self[1])} and {amount(2, self[2])}"


NOTHING = Resources()
# The job file's name for each position in the vector.
KEYS = ("gpus", "cpus", "memory")


def amount(position: int, value: int) -> str:
    """Puts one resource in words, such as "1 GPU" or "32GiB of memory"."""
    if KEYS[position] == "memory":
        return f"{format_size(value)} of memory"
    return counted(value, ("GPU", "CPU")[position])
