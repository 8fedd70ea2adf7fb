"""Which of a node's GPUs each worker gets."""

from collections.abc import Sequence, Set
from dataclasses import replace

from yarn_gpu_scheduler.core.model.jobs import Gpu


def choose_gpus(
    counts: Sequence[int], visible: Sequence[Sequence[Gpu]], taken: Set[str]
) -> list[tuple[Gpu, ...]]:
    """Chooses up to `counts` GPUs for each worker, from those that it sees and nobody has taken.

    Where YARN isolates GPUs, a worker sees exactly its own, so the same rule works there.
    """
    given: set[str] = set()
    chosen = []
    for count, gpus in zip(counts, visible, strict=True):
        indexes = {gpu.uuid: index for index, gpu in enumerate(gpus)}
        free = [index for uuid, index in indexes.items() if uuid not in taken and uuid not in given]
        if 0 < count < len(free) and all(len(gpu.near) == len(gpus) for gpu in gpus):
            free = _closest(count, free, [gpu.near for gpu in gpus])
        picked = [gpus[index] for index in free[:count]]
        chosen.append(
            tuple([_without_context(gpu) if gpu.near or gpu.occupied else gpu for gpu in picked])
        )
        given.update([gpu.uuid for gpu in picked])
    return chosen


def _without_context(gpu: Gpu) -> Gpu:
    """Drops the fields that are true only for the report that the GPU came in."""
    return replace(gpu, near=(), occupied="")


def _closest(count: int, free: list[int], near: list[tuple[int, ...]]) -> list[int]:
    """Returns the group of GPUs that are closest to each other.

    Among equal groups it takes the farthest from the other GPUs, so that those stay close together.
    """

    def grown_from(seed: int) -> list[int]:
        group = [seed]
        while len(group) < count:
            others = (index for index in free if index not in group)
            group.append(min(others, key=lambda index: sum(near[index][g] for g in group)))
        return sorted(group)

    def spread(group: list[int]) -> tuple[int, int]:
        inside = sum(near[a][b] for a in group for b in group if a != b)
        return inside, -sum(near[a][b] for a in group for b in free if b not in group)

    return min(map(grown_from, free), key=spread)
