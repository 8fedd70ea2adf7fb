"""The items of each step's batch, worked out from the step alone.

Stored jobs resume into this order, so it must never change. That is why it does not use `random`,
whose shuffle may differ between versions of Python, and needs memory for every item.
"""

from __future__ import annotations

import hashlib
import math
import operator
import struct
import sys
from typing import Any

from yarn_gpu.training._elastic import ElasticJob
from yarn_gpu.training._origin import is_from_another_job
from yarn_gpu.training._world_size_uses import world_size_uses

_ROUNDS = 8
_64_BITS = 2**64 - 1
# Below this, the rounds mix too few bits to make all orders about equally likely.
_MIN_SIDE = 8


class BatchOrder:
    """Shuffles `size` items anew for each epoch, and cuts each epoch into full batches.

    An epoch's last batch is filled up from the start of that epoch. A short batch would give its
    items more weight, and could leave a rank with nothing while the others wait for its gradient.
    """

    def __init__(self, size: int, global_batch: int, seed: int) -> None:
        self._size = whole_number("The number of items", size, least=1)
        self._batch = whole_number("global_batch", global_batch, least=1)
        self._seed = whole_number("seed", seed)
        self._side = max(_MIN_SIDE, math.isqrt(self._size - 1) + 1)
        self.steps_per_epoch = -(-self._size // self._batch)

    @property
    def settings(self) -> dict[str, int]:
        """What decides the order, by the names of the arguments of `run.batches`."""
        return {"size": self._size, "global_batch": self._batch, "seed": self._seed}

    def check_same(self, saved: dict[str, int], step: int) -> None:
        """`saved` are the `settings` in the checkpoint that the run resumes from, at `step`."""
        now = self.settings
        changed = [name for name in now if saved[name] != now[name]]
        if not changed:
            return
        changes = " and ".join(
            f"{name} was {saved[name]} and is now {now[name]}" for name in changed
        )
        problem = f"In run.batches, {changes}, so step {step} means another place in the data."
        if changed != ["seed"] and not is_from_another_job():
            raise ValueError(
                f"{problem} Give it the values that the checkpoint had. To go on with the new "
                "ones, submit a new job with --from this one."
            )
        print(
            f"yarn-gpu: {problem} In this epoch, items may be repeated or missed.", file=sys.stderr
        )

    def report_sizes(self, job: ElasticJob, world_size: int) -> None:
        """Tell an elastic job on which numbers of workers each step has the same gradient."""
        batch, per_worker, uses = self._batch, max(1, world_size // job.workers), world_size_uses()
        if uses.in_global_batch:
            place = uses.in_global_batch
            job.use_only_full_size(f"its global_batch depends on the world size ({place})")
            return
        sizes = [size for size in job.sizes if size * per_worker <= batch]
        why = f"each rank needs at least one of the {batch} items of a batch"
        even = [size for size in sizes if batch % (size * per_worker) == 0]
        # A script that weights its loss has to multiply it by the world size.
        if even != sizes and not uses.anywhere:
            sizes = even if sizes[-1] in even else sizes[-1:]
            why = (
                f"other numbers of ranks would weight the {batch} items of a batch differently. "
                f"Multiply each rank's mean loss by len(indices) * run.world_size / {batch}"
            )
        # With no size left, `share_of` raises the error.
        if sizes:
            job.use_only(sizes, why)

    def share_of(self, rank: int, world_size: int) -> range:
        """The places in each batch that belong to this rank."""
        batch = self._batch
        if batch < world_size:
            raise ValueError(
                f"global_batch is {batch}, so some of the {world_size} ranks would get no item. "
                "Raise it, or run on fewer ranks."
            )
        if batch % world_size and rank == 0:
            print(
                f"yarn-gpu: a batch of {batch} does not divide evenly among {world_size} ranks, so "
                f"each gets {batch // world_size} or {batch // world_size + 1} items. If the ranks "
                "average their gradients, as DDP does, multiply each rank's mean loss by "
                f"len(indices) * run.world_size / {batch}, so that all items count the same.",
                file=sys.stderr,
            )
        return range(batch * rank // world_size, batch * (rank + 1) // world_size)

    def items(self, step: int, share: range) -> list[int]:
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        digest = hashlib.sha512(f"{self._seed} {epoch}".encode()).digest()
        keys, start = struct.unpack(f"<{_ROUNDS}Q", digest), number * self._batch
        return [self._shuffled((start + place) % self._size, keys) for place in share]

    def _shuffled(self, position: int, keys: tuple[int, ...]) -> int:
        """A Feistel network permutes a square of numbers, and is repeated until it hits an item."""
        side = self._side
        left, right = divmod(position, side)
        while True:
            for key in keys:
                mixed = (right + key) * 0xBF58476D1CE4E5B9 & _64_BITS
                mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _64_BITS
                left, right = right, (left + (mixed >> 24)) % side
            if (item := left * side + right) < self._size:
                return item


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not a {type(value).__name__}.") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
