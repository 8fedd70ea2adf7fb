"""Follows the position of one training loader, and takes it back there after a resume.

A loader is iterated exactly as it would be without the adapter, and draws the same random numbers.
"""

from __future__ import annotations

import copy
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, IterableDataset

from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.attributes import Attributes
from yarn_gpu.training._lightning.loader_workers import WorkerState, WorkerStates
from yarn_gpu.training._patches import replaced

_END = object()


def follow(loader: Any) -> Follower:
    iterate = getattr(type(loader), "__iter__", None)
    # If its data set has no state, torchdata's loader knows less than a follower: it forgets its
    # workers' random states, and miscounts an iterable data set after a resume.
    is_torchdata = getattr(iterate, "__module__", "").startswith("torchdata.stateful_dataloader")
    if is_torchdata and not _is_stateful(loader.dataset) and loader.next_iter_state is None:
        return DataLoaderFollower(loader)
    if _is_stateful(loader):
        return StatefulFollower(loader)
    return DataLoaderFollower(loader) if iterate is DataLoader.__iter__ else Follower(loader)


def _is_stateful(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


class Follower:
    """Wraps any iterable, and resumes it by reading its pass again from the start.

    A saved state may lack any key but `fetched`, as when another number of ranks saved it.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        #: How many batches this pass has given.
        self.fetched = 0
        #: The lengths of the epoch's earlier passes, if it cycles beside a longer loader.
        self.earlier_passes: list[int] = []
        #: False if a resume could not bring back the pass's order.
        self.in_order = True
        self._generators = generators.find(loader=loader)
        self._attributes = Attributes(loader)
        self._begin_pass()
        self._prepared: list[Iterator[Any]] = []

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._prepared:
            return self._prepared.pop(0)
        if self.fetched:
            self.earlier_passes.append(self.fetched)
        self._begin_pass()
        return self._counted(self._open())

    @property
    def reads_last_batch_again(self) -> bool:
        """Whether a resumed pass gives the last batch that was fetched just as it was."""
        return True

    def begin_epoch(self) -> None:
        if not self._prepared:
            self.fetched, self.earlier_passes = 0, []

    def state(self) -> dict[str, Any]:
        at_start, now = self._attributes.changed(self._at_start, self._attributes.read())
        return {
            "fetched": self.fetched,
            "earlier_passes": self.earlier_passes,
            "draws": self._draws.log,
            "attributes_at_start": at_start,
            "attributes": now,
            "generators": generators.states_of(self._generators),
        }

    def resume_pass(self, saved: dict[str, Any], still_working: Callable[[], None]) -> None:
        """The next iterations give a placeholder for each batch that was seen, then the rest."""
        self._attributes.write(saved.get("attributes_at_start", {}))
        self._begin_pass(saved.get("draws"))
        self._draws.repeating = True
        rest, last = self._skip(saved, still_working) if saved["fetched"] else (self._open(), None)
        self._draws.repeating = False
        self.earlier_passes = list(saved.get("earlier_passes", []))
        seen = itertools.chain(itertools.repeat(None, self.fetched - 1), [last][: self.fetched])
        self._prepared = [itertools.repeat(None, length) for length in self.earlier_passes]
        self._prepared.append(itertools.chain(seen, self._counted(rest)))
        self._restore_present(saved)

    def resume_between_epochs(self, saved: dict[str, Any]) -> None:
        self._restore_present(saved)

    def _restore_present(self, saved: dict[str, Any]) -> None:
        self._attributes.write(saved.get("attributes", {}))
        generators.restore(self._generators, saved.get("generators", {}))

    def _begin_pass(self, log: dict[Any, generators.States] | None = None) -> None:
        self.fetched = 0
        self._at_start = self._attributes.read()
        self._draws = generators.Draws(self._generators, log or {})

    def _open(self) -> Iterator[Any]:
        return self._drawn(self._draws.draw("open", lambda: iter(self.loader)))

    def _skip(
        self, saved: dict[str, Any], still_working: Callable[[], None]
    ) -> tuple[Iterator[Any], Any]:
        """Returns the rest of the pass, and the last batch before it."""
        self.in_order = not self._draws.overflowed
        return self._discard(self._open(), saved["fetched"], still_working)

    def _discard(
        self, batches: Iterator[Any], up_to: int, still_working: Callable[[], None]
    ) -> tuple[Iterator[Any], Any]:
        last = None
        for batch in itertools.islice(batches, up_to - self.fetched):
            last = batch
            self.fetched += 1
            still_working()
        return batches, last

    def _drawn(self, items: Iterator[Any]) -> Iterator[Any]:
        draws, take = self._draws, functools.partial(next, items, _END)
        for number in itertools.count():
            if (item := draws.draw(number, take)) is _END:
                return
            yield item

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.fetched += 1
            yield batch


class StatefulFollower(Follower):
    """Wraps a loader that saves its own position. Each rank keeps its own."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._batches: Iterator[Any] = iter(())

    @property
    def reads_last_batch_again(self) -> bool:
        return False

    def state(self) -> dict[str, Any]:
        return {**super().state(), "own": copy.deepcopy(self.loader.state_dict())}

    def pass_has_ended(self) -> bool:
        """Whether the pass is over. Asking uses up a batch.

        A loader that is restored to its end may begin its next pass, and without a length nothing
        else shows that it is there.
        """
        return not length_of(self.loader) and next(self._batches, _END) is _END

    def resume_between_epochs(self, saved: dict[str, Any]) -> None:
        """The state is from within the last pass, which would otherwise be the next epoch."""
        if "own" in saved:
            self.loader.load_state_dict(copy.deepcopy(saved["own"]))
            batches = iter(self.loader)
            whole = not 0 < saved["fetched"] < length_of(self.loader)
            if whole and next(batches, _END) is not _END:
                # This loader begins its next pass by itself, so that batch must be given back.
                self.loader.load_state_dict(saved["own"])
                iter(self.loader)
        self._restore_present(saved)

    def _restore_present(self, saved: dict[str, Any]) -> None:
        generators.restore(self._generators, saved.get("generators", {}))

    def _open(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        self._batches = batches
        return batches

    def _skip(
        self, saved: dict[str, Any], still_working: Callable[[], None]
    ) -> tuple[Iterator[Any], Any]:
        if "own" not in saved:
            return super()._skip(saved, still_working)
        self.fetched = saved["fetched"]
        if saved.get("ended"):
            self.resume_between_epochs(saved)
            return iter(()), None
        self.loader.load_state_dict(saved["own"])
        return self._open(), None


class DataLoaderFollower(Follower):
    """Wraps torch's DataLoader. Where that has a sampler, seen batches are not loaded."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._has_sampler = not isinstance(loader.dataset, IterableDataset)
        self._workers: WorkerStates | None = None
        # The state from which the workers' seed was drawn.
        self._seed_state: Any = None
        # With `persistent_workers`, only the first pass starts the workers.
        self._starts_workers = True
        # What a resume has in store for the next start of the workers.
        self._worker_states: list[WorkerState] = []
        self._restarts_workers = False
        self._unloaded = self._sampler_starts = 0
        self._checksums = [0]
        self._still_working: Callable[[], None] = lambda: None
        if loader.persistent_workers and loader._iterator is not None:
            # The script has looked at a batch, or the sanity check has. Those workers do not
            # report their states, so they are replaced.
            seed = {"seed_state": torch.default_generator.get_state()}
            self._plan_workers(seed, "workers", restart=True)

    @property
    def reads_last_batch_again(self) -> bool:
        return not self._has_sampler

    def state(self) -> dict[str, Any]:
        state = super().state()
        if self._has_sampler:
            state["checksum"] = self._checksums[self.fetched : self.fetched + 1]
        if workers := self._workers:
            turn = self.loader.num_workers
            turns, state["workers"] = workers.after(self._most_unloaded(self.fetched) // turn)
            state["unloaded"] = turns * turn
            state["workers_now"] = list(workers.latest)
            state["started_workers"] = self._starts_workers
            state["seed_state"] = self._seed_state
        return state

    def resume_between_epochs(self, saved: dict[str, Any]) -> None:
        super().resume_between_epochs(saved)
        if self.loader.persistent_workers:
            self._plan_workers(saved, "workers_now", restart=True)

    def _most_unloaded(self, fetched: int) -> int:
        """Workers take batches in turn, so only whole turns can be left out. The last batch is
        always loaded, which makes the sampler catch up now rather than at the next step."""
        turn = max(1, self.loader.num_workers)
        return max(0, fetched - 1) // turn * turn if self._has_sampler else 0

    def _plan_workers(self, saved: dict[str, Any], key: str, *, restart: bool) -> None:
        self.loader._iterator = None
        if len(saved.get(key, [])) == self.loader.num_workers:
            self._worker_states = list(saved.get(key, []))
        if restart and saved.get("seed_state") is not None:
            self._restarts_workers, self._seed_state = True, saved["seed_state"]

    def _skip(
        self, saved: dict[str, Any], still_working: Callable[[], None]
    ) -> tuple[Iterator[Any], Any]:
        self._plan_workers(saved, "workers", restart=not saved.get("started_workers", True))
        unloaded = saved["unloaded"] if self._worker_states else None
        self._unloaded = self._most_unloaded(saved["fetched"]) if unloaded is None else unloaded
        self._still_working = still_working
        self.fetched = self._unloaded
        result = self._discard(self._open(), saved["fetched"], still_working)
        self._unloaded = 0
        checksum = self._checksums[self.fetched : self.fetched + 1]
        self.in_order = not self._draws.overflowed
        if "checksum" in saved:
            self.in_order = checksum == saved["checksum"]
        return result

    def _open(self) -> Iterator[Any]:
        self._sampler_starts = 0
        reuses_workers = self.loader.persistent_workers and self.loader._iterator is not None
        self._starts_workers = not (reuses_workers or self._restarts_workers)
        with replaced(self.loader, _get_iterator=self._new_iterator):
            batches = self._draws.draw("open", self.loader.__iter__)
        return batches if self._has_sampler or self.loader.num_workers else self._drawn(batches)

    def _new_iterator(self) -> Any:
        """Iterate a copy of the loader, so that the script's own stays unchanged."""
        loader = copy.copy(self.loader)
        settings = vars(loader)
        del settings["_get_iterator"]
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        settings[key] = _Sampler(settings[key], self._indices)
        if self._restarts_workers:
            # The saved pass reused its workers, so it drew no seed for them.
            settings["generator"] = torch.Generator()
            loader.generator.set_state(self._seed_state)
        else:
            self._seed_state = (loader.generator or torch.default_generator).get_state()
        if loader.num_workers:
            self._workers = WorkerStates(loader, self._worker_states)
            self._worker_states = []
            settings["worker_init_fn"] = self._workers.hooks.initialize
            settings["collate_fn"] = self._workers.hooks.collate
        return loader._get_iterator()

    def _indices(self, sampler: Any) -> Iterator[Any]:
        if self._restarts_workers:
            # Starting the workers starts the sampler once more than reusing them does.
            self._restarts_workers = False
            return iter(())
        self._sampler_starts += 1
        indices = self._draws.draw(f"sampler {self._sampler_starts}", lambda: iter(sampler))
        return self._unseen(indices)

    def _unseen(self, indices: Iterator[Any]) -> Iterator[Any]:
        unloaded = self._unloaded
        if self._workers:
            # By now reused workers have sent all that they had loaded for the pass before.
            self._workers.begin_pass(unloaded // self.loader.num_workers)
        if not self._has_sampler:
            yield from indices
            return
        checksums = self._checksums = [0]
        for number, batch in enumerate(self._drawn(indices)):
            first = batch[:1] if isinstance(batch, list) else batch
            checksums.append(zlib.crc32(repr(first).encode(), checksums[-1]))
            if number >= unloaded:
                yield batch
            else:
                self._still_working()


class _Sampler:
    """Wraps a sampler, so that its iteration goes through `iterate`."""

    def __init__(self, sampler: Any, iterate: Callable[[Any], Iterator[Any]]) -> None:
        self._sampler = sampler
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


def length_of(loader: Any) -> int:
    """The loader's length, or 0 if it is unknown."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0
