"""The position in the training data, kept so that a resumed epoch gives the very same batches.

The Trainer itself only skips batches. That goes wrong when a sampler, a dataset or a collator draws
random numbers, and when a stream without a length has started over.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, ContextManager

import numpy
import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, IterableDataset

from yarn_gpu.training._patches import replaced


class TrackedLoader:
    """Wraps the Trainer's data loader, counts its batches, and can go back to a position."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.epoch = 0
        #: How many batches of this epoch the Trainer has taken.
        self.taken = 0
        self.at_end = False
        # The random state before the epoch's first batch, and before its latest.
        self._first: list[Any] | None = None
        self._latest: list[Any] | None = None
        self._epoch_shift: int | None = 0
        self._resuming = False
        self._on_batch: Callable[[], None] = lambda: None
        self._on_arrival: Callable[[], None] = lambda: None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` takes it for the loader, as accelerate's own wrappers do."""
        return self.loader.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        """Before a resumed epoch, what is left of it. By that, transformers 4 finds the last batch,
        where it must take a step even if too few gradients have accumulated."""
        return len(self.loader) - (self.taken if self._resuming else 0)

    @property
    def length(self) -> int | None:
        try:
            return len(self.loader)
        except TypeError:
            return None

    def position(self) -> dict[str, Any]:
        if self.at_end:
            return {"epoch": self.epoch + 1, "taken": 0, "first": _own_generators(self.loader)}
        return {
            "epoch": self.epoch,
            "taken": self.taken,
            "first": self._first,
            "latest": self._latest,
        }

    def resume(
        self, position: dict[str, Any], on_batch: Callable[[], None], on_arrival: Callable[[], None]
    ) -> None:
        """The next epoch goes on from `position`. It calls `on_batch` for each batch that it has to
        read again, and `on_arrival` before the first new one."""
        self.epoch, self.taken = position["epoch"], position["taken"]
        self._first, self._latest = position.get("first"), position.get("latest")
        self._on_batch, self._on_arrival = on_batch, on_arrival
        self._epoch_shift, self._resuming = None, True

    def set_epoch(self, epoch: int) -> None:
        if self._epoch_shift is None:
            # The Trainer takes a stream without a length to be in its first epoch.
            self._epoch_shift = self.epoch - epoch
        self.epoch = epoch + self._epoch_shift
        _set_epoch(self.loader, self.epoch)

    def __iter__(self) -> Iterator[Any]:
        resumed, self._resuming, self.at_end = self._resuming, False, False
        if resumed:
            source, batches = self._go_back()
        else:
            self.taken, self._first = 0, _random_state() + _own_generators(self.loader)
            source, batches = self.loader, iter(self.loader)
        length = self.length
        # The Trainer asks a resumed epoch for too many batches, and a sampler that is read past its
        # end draws once more.
        while not (resumed and self.taken == length):
            before = _random_state()
            try:
                batch = next(batches)
            except StopIteration:
                self.at_end = True
                return
            self.taken, self._latest = self.taken + 1, before
            self.at_end = self.taken == length or getattr(source, "end_of_dataloader", False)
            yield batch

    def _go_back(self) -> tuple[Any, Iterator[Any]]:
        """Returns a loader, and an iterator of it that is where the stopped one was."""
        loader = source = self.loader
        persistent = getattr(loader, "persistent_workers", False)
        # Such workers draw their seeds in the first epoch, and do not start again in a later one.
        started = persistent and self.epoch > 0
        # accelerate reads a batch ahead, under the random state of that moment. So the last two
        # batches are read again in any case.
        skipped = self.taken - 2 if self.taken > 2 and self._can_skip(started) else 0
        if started or (persistent and skipped):
            _start_workers(loader)
        _set_epoch(loader, self.epoch)
        _restore(loader, self._first)
        if not self.taken:
            self._first = _random_state() + _own_generators(loader)
            return loader, iter(loader)
        if skipped:
            source = skip_first_batches(loader, skipped)
            _set_epoch(source, self.epoch)
        with _separate_generator(source) if started and skipped else contextlib.nullcontext():
            batches = iter(source)
            for number in range(skipped + 1, self.taken + 1):
                if number == self.taken > 1:
                    _restore(loader, self._latest)
                next(batches, None)
                self._on_batch()
        self._on_arrival()
        return source, batches

    def _can_skip(self, workers_started_earlier: bool) -> bool:
        """Whether the batches that follow are the same if the earlier ones are not loaded."""
        loader = self.loader
        if (
            not isinstance(loader, DataLoader)
            or type(loader) is DataLoaderDispatcher
            or isinstance(loader.dataset, IterableDataset)
            or loader.batch_sampler is None
        ):
            return False
        if not loader.num_workers or self._first is None or workers_started_earlier:
            return True
        return not _workers_draw_random_numbers(loader)


class _Probe:
    """In a loader's worker, wraps the collator and says whether the random state moved."""

    def __init__(self, loader: Any) -> None:
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn

    def start(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        self._before = _random_state()

    def __call__(self, rows: Any) -> bool:
        self._collate(rows)
        return _random_state() != self._before


def _workers_draw_random_numbers(loader: Any) -> bool:
    probe = _Probe(loader)
    trial = DataLoader(
        loader.dataset,
        batch_sampler=[next(iter(loader.batch_sampler))],
        num_workers=1,
        collate_fn=probe,
        worker_init_fn=probe.start,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return any(list(trial))


def _start_workers(loader: Any) -> None:
    before = _random_state() + _own_generators(loader)
    iter(_base_loader(loader))
    _restore(loader, before)


def _separate_generator(loader: Any) -> ContextManager[None]:
    """The loader's workers start without drawing from the script's random numbers."""
    return replaced(_base_loader(loader), generator=torch.Generator())


def _base_loader(loader: Any) -> Any:
    """The PyTorch loader that accelerate has wrapped."""
    return getattr(loader, "base_dataloader", loader)


def _set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def _random_state() -> list[Any]:
    """The states of the global generators, in only the types that `torch.load` accepts."""
    legacy: Any = numpy.random.get_state()
    name, keys, *rest = legacy
    return [
        ("python", random.getstate()),
        ("numpy", (name, keys.tobytes(), *rest)),
        ("torch", torch.get_rng_state().numpy().tobytes()),
    ]


def rank_random_state() -> list[Any]:
    """The Trainer saves this too, but its copy fits only the same number of ranks."""
    if not torch.cuda.is_initialized():
        return _random_state()
    return [*_random_state(), ("cuda", torch.cuda.get_rng_state().numpy().tobytes())]


def restore_rank_random_state(states: list[Any]) -> None:
    _restore(None, states)


def _generators(loader: Any) -> list[Any]:
    """The generators that the loader and its nested samplers have of their own."""
    found, holders = [], [loader]
    for holder in holders:
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            found.append(generator)
        inner = (getattr(holder, name, None) for name in ("batch_sampler", "sampler"))
        holders += [each for each in inner if each is not None and each not in holders]
    return found


def _own_generators(loader: Any) -> list[Any]:
    states = (generator.get_state().numpy().tobytes() for generator in _generators(loader))
    return [("own", list(states))]


def _restore(loader: Any, states: list[Any] | None) -> None:
    for kind, state in states or ():
        if kind == "python":
            random.setstate(state)
        elif kind == "numpy":
            name, keys, *rest = state
            legacy: Any = (name, numpy.frombuffer(keys, numpy.uint32), *rest)
            numpy.random.set_state(legacy)
        elif kind == "torch":
            torch.set_rng_state(_as_tensor(state))
        elif kind == "cuda":
            torch.cuda.set_rng_state(_as_tensor(state))
        elif len(state) == len(generators := _generators(loader)):
            for index, generator in enumerate(generators):
                generator.set_state(_as_tensor(state[index]))


def _as_tensor(state: bytes) -> Any:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
