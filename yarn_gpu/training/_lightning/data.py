"""Follows a rank's place in its training data, over all the loaders that Lightning combines."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.emulation import RankEmulator
from yarn_gpu.training._lightning.internals import lightning_class
from yarn_gpu.training._lightning.loaders import Follower, StatefulFollower, follow, length_of
from yarn_gpu.training._patches import replaced, wrapped


class TrainingData:
    """Saves and restores the position of all training loaders, through one Follower for each."""

    def __init__(self, trainer: Any, emulator: RankEmulator | None) -> None:
        #: While this is set, the loaders seem empty. Lightning starts them before a resume has
        #: put them in their place, which would start workers and use up batches.
        self.on_hold = False
        self._trainer = trainer
        self._emulator = emulator
        self._loop = trainer.fit_loop
        self._followed: Any = None
        self._followers: list[Follower] = []
        self._built_with: generators.States = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # Lightning creates the combined loader and starts it in one call, so its class is changed.
        combined_class = lightning_class(self._trainer, "utilities.combined_loader.CombinedLoader")
        original = combined_class.__iter__

        def start(combined: Any) -> Any:
            if combined is not self._loop._combined_loader:
                return original(combined)
            followers = self._current_followers()
            for follower in followers:
                follower.begin_epoch()
            sources: list[Any] = followers
            if self.on_hold:
                sources = [_Held(follower.loader) for follower in followers]
            elif self._emulator:
                sources = self._emulator.own_batches(followers)
            with replaced(combined, _flattened=sources):
                return original(combined)

        building = wrapped(self._loop, setup_data=self._build_loaders)
        with building, replaced(combined_class, __iter__=start):
            yield

    def state(self) -> dict[str, Any]:
        followers, fetcher = self._current_followers(), self._loop._data_fetcher
        can_read_again = all(follower.reads_last_batch_again for follower in followers)
        return {
            "layout": self.layout(),
            "built": (self._loop._last_train_dl_reload_epoch, self._built_with),
            "loaders": [follower.state() for follower in followers],
            "fetched": fetcher.fetched,
            # It is less if the script itself had resumed in this epoch, which restarts the loaders.
            "taken": max(sum(each.earlier_passes) + each.fetched for each in followers),
            # Lightning reads one batch ahead in data of unknown length.
            "ahead": [] if can_read_again else list(getattr(fetcher, "batches", [])),
        }

    def note_ended_passes(self, state: dict[str, Any]) -> None:
        """Add to `state` what only one more read can tell. Training cannot go on after this."""
        for follower, saved in zip(self._current_followers(), state["loaders"]):
            if isinstance(follower, StatefulFollower):
                saved["ended"] = follower.pass_has_ended()

    def layout(self) -> dict[str, Any]:
        """What must be unchanged for a saved position to mean the same."""
        loaders = self._loop._combined_loader.flattened
        return {
            "ranks": (self._emulator or self._trainer).world_size,
            "lengths": [length_of(loader) for loader in loaders],
            "batch_size": getattr(loaders[0], "batch_size", None),
        }

    def build_again(self, epoch: int, states: generators.States) -> None:
        """`train_dataloader` may depend on the epoch in which it is called, and on chance."""
        if self._loop._last_train_dl_reload_epoch != epoch:
            self._loop._combined_loader = None
        generators.restore(generators.find(), states)
        self._loop.setup_data()

    def position_after(
        self, batches: int, own_states: list[Any], saved: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """A state for when the `saved` loaders do not match today's, or there are none.

        `own_states` are those of the loaders that keep their own.
        """
        fetched = batches + (not all(self.layout()["lengths"]))
        cycles = self._loop._combined_loader._mode == "max_size_cycle"
        loaders, own_states = [], list(own_states)
        for index, follower in enumerate(self._current_followers()):
            length = length_of(follower.loader)
            passes = max(0, fetched - 1) // length if cycles and length else 0
            state = {"fetched": fetched - passes * length, "earlier_passes": [length] * passes}
            if isinstance(follower, StatefulFollower) and own_states:
                state = {"fetched": batches, "own": own_states.pop(0)}
            if index < len(saved):
                # With these a sampler shuffles as it did, whatever the size of a batch.
                state.update({key: saved[index][key] for key in ("draws", "generators")})
            loaders.append(state)
        return {"loaders": loaders, "fetched": fetched, "taken": fetched, "ahead": []}

    def resume_in_epoch(self, saved: dict[str, Any], still_working: Callable[[], None]) -> bool:
        """Returns False if the loaders did not repeat the order of the saved epoch."""
        self.on_hold = False
        followers, fetcher = self._current_followers(), self._loop._data_fetcher
        for follower, state in zip(followers, saved["loaders"]):
            follower.resume_pass(state, still_working)
        iter(fetcher)
        ahead = getattr(fetcher, "batches", [])
        try:
            for _ in range(saved["taken"] - len(ahead)):
                ahead[:] = [next(self._loop._combined_loader)] * len(ahead)
        except StopIteration:
            # The data has become shorter, so the epoch is over.
            ahead.clear()
        ahead[:] = saved["ahead"] or ahead
        fetcher.fetched = saved["fetched"]
        return all(follower.in_order for follower in followers)

    def resume_between_epochs(self, saved: dict[str, Any]) -> None:
        self.on_hold = False
        for follower, state in zip(self._current_followers(), saved["loaders"]):
            follower.resume_between_epochs(state)

    def _build_loaders(self, setup_data: Callable[[], None]) -> None:
        before, states = self._loop._combined_loader, generators.states_of(generators.find())
        setup_data()
        if self._loop._combined_loader is not before:
            self._built_with = states

    def _current_followers(self) -> list[Follower]:
        combined = self._loop._combined_loader
        if combined is not self._followed:
            # A loader that is handed over again keeps its workers, and so its follower.
            known = {id(follower.loader): follower for follower in self._followers}
            self._followed = combined
            self._followers = [
                known.pop(id(loader)) if id(loader) in known else follow(loader)
                for loader in combined.flattened
            ]
        return self._followers


class _Held:
    """Has a loader's length, and none of its batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())
