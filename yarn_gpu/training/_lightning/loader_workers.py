"""The random states of a DataLoader's worker processes.

Each batch carries its worker's state to the rank. So after a resume a worker can go on where it
was, without loading again the batches that brought it there.
"""

from __future__ import annotations

import collections
import uuid
import weakref
from typing import Any, Callable, Optional, Tuple

from torch.utils.data import get_worker_info

from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.attributes import Attributes, Values

# None stands for a worker that has just started, or one whose state could not be restored.
WorkerState = Optional[Tuple[generators.States, Values]]
_listening: weakref.WeakValueDictionary[str, WorkerStates] = weakref.WeakValueDictionary()


class WorkerStates:
    """The rank's record of the states that one set of workers has sent."""

    def __init__(self, loader: Any, first: list[WorkerState]) -> None:
        self.latest = first or [None] * loader.num_workers
        self._kept = loader.prefetch_factor + 4
        self.begin_pass(0)
        token = uuid.uuid4().hex
        _listening[token] = self
        self.hooks = _WorkerHooks(
            token, loader.worker_init_fn, loader.collate_fn, list(self.latest)
        )

    def begin_pass(self, batches: int) -> None:
        """`batches` is how many of each worker's are left out, because they were seen before."""
        self._at_start = (batches, list(self.latest))
        self._recent = [collections.deque([(batches, state)], self._kept) for state in self.latest]

    def add(self, worker: int, state: WorkerState) -> None:
        self.latest[worker] = state
        self._recent[worker].append((self._recent[worker][-1][0] + 1, state))

    def after(self, batches: int) -> tuple[int, list[WorkerState]]:
        """The states from when each worker had loaded so many batches of this pass, or if those
        are unknown, from when the pass began. Returns that number of batches too."""
        # The thread that pins memory may be adding to a queue, so it is copied in one step.
        states = [dict(list(recent)).get(batches) for recent in self._recent]
        return self._at_start if None in states else (batches, states)


class _WorkerHooks:
    """Runs in each worker, around the script's `worker_init_fn` and `collate_fn`."""

    def __init__(
        self,
        token: str,
        initialize: Callable[[int], None] | None,
        collate: Callable[[Any], Any],
        first: list[WorkerState],
    ) -> None:
        self._token = token
        self._initialize = initialize
        self._collate = collate
        self._first = first
        self._restorable: bool | None = None

    def initialize(self, worker: int) -> None:
        if self._initialize:
            self._initialize(worker)
        self._worker = worker
        self._generators = self._find_generators()
        self._attributes = Attributes(get_worker_info().dataset)
        if state := self._first[worker]:
            generators.restore(self._generators, state[0])
            self._attributes.write(state[1])

    def collate(self, samples: Any) -> _BatchWithState:
        batch = self._collate(samples)
        if self._restorable is None:
            # A generator that the first sample creates would not be there to be restored.
            self._restorable = self._find_generators().keys() <= self._generators.keys()
        state = None
        if self._restorable:
            (attributes,) = self._attributes.changed(self._attributes.read())
            state = (generators.states_of(self._generators), attributes)
        return _BatchWithState(self._token, self._worker, state, batch)

    def _find_generators(self) -> generators.Generators:
        return generators.find(dataset=get_worker_info().dataset, collate=self._collate)


class _BatchWithState:
    """Carries a worker's state with a batch, and is unpickled as the bare batch."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


def _unpack(token: str, worker: int, state: WorkerState, batch: Any) -> Any:
    if states := _listening.get(token):
        states.add(worker, state)
    return batch
