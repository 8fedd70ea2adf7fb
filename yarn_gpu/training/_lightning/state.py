"""Everything that one call of `fit` saves, and where in a checkpoint it goes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch

from yarn_gpu.training._full_size import FullSize
from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.best_models import BestModels
from yarn_gpu.training._lightning.buckets import Buckets
from yarn_gpu.training._lightning.data import TrainingData
from yarn_gpu.training._lightning.emulation import RankEmulator
from yarn_gpu.training._lightning.folders import saving_into
from yarn_gpu.training._lightning.rank_state import RankState
from yarn_gpu.training._lightning.rates import Rates
from yarn_gpu.training._patches import wrapped

#: Lightning's own checkpoint, with nothing of ours in it.
LIGHTNING_FILE = "lightning.ckpt"
_RANKS = "ranks"


class FitState:
    """Gathers the parts of a fit's state, and writes them beside Lightning's own checkpoint."""

    # These exist once the model has been set up.
    rates: Rates
    rank: RankState
    buckets: Buckets

    def __init__(
        self, trainer: Any, still_working: Callable[[], None], size: FullSize | None
    ) -> None:
        """`size` is given for an elastic job."""
        self._trainer, self._size = trainer, size
        self._emulator = RankEmulator(trainer, size) if size else None
        self.data = TrainingData(trainer, self._emulator)
        self.best_models = BestModels(trainer, still_working)
        #: The random states with which the epoch's first hooks were called.
        self.at_epoch_start: generators.States = {}

    @contextlib.contextmanager
    def following_setup(self) -> Iterator[None]:
        emulating = self._emulator.installed() if self._emulator else contextlib.nullcontext()
        with emulating, self.data.following(), wrapped(self._trainer.strategy, setup=self._set_up):
            yield

    @contextlib.contextmanager
    def following_training(self) -> Iterator[None]:
        self.rank, self.buckets = RankState(self._trainer), Buckets(self._trainer)
        with self.rank.watching(), self.buckets.watching(), self.best_models.watching():
            yield

    def save(self, folder: Path, *, cut_short: bool, stopping: bool) -> None:
        """`cut_short` means that a limit or an early stop has ended the epoch before its data."""
        trainer = self._trainer
        state = {
            "ranks": trainer.world_size,
            "full_size": self._size.record() if self._size else None,
            "seed": torch.initial_seed(),
            "limits": limits_of(trainer),
            "should_stop": trainer.should_stop,
            "cut_short": cut_short,
            "at_epoch_start": self.at_epoch_start,
            "configured": self.rates.configured,
            "buckets": self.buckets.order,
            "best_models": self.best_models.state(),
            "rank": self.rank.state(),
            "data": self.data.state(),
        }
        for logger in trainer.loggers:
            logger.save()
        with saving_into(folder):
            trainer.save_checkpoint(folder / LIGHTNING_FILE, weights_only=False)
        _wait_for_writes(trainer.strategy.checkpoint_io)
        self.best_models.store(folder)
        if stopping:
            self.data.note_ended_passes(state["data"])
        (folder / _RANKS).mkdir(exist_ok=True)
        torch.save(state, folder / _RANKS / f"{trainer.global_rank}.pt")
        # A script's `on_save_checkpoint` may draw numbers, and saves come at no fixed steps.
        generators.restore(generators.find(), state["rank"]["generators"])

    def _set_up(self, setup: Callable[[Any], None], trainer: Any) -> None:
        setup(trainer)
        self.rates = Rates(trainer)
        if self._size and self._emulator:
            self._emulator.check_model()
            self.rates.configured = self._size.setting("optimizer", self.rates.configured)


def _wait_for_writes(plugin: Any) -> None:
    """Lightning's AsyncCheckpointIO writes one file after another, in a thread."""
    if executor := getattr(plugin, "_executor", None):
        executor.submit(lambda: None).result()
        if plugin._error:
            raise plugin._error


def read_rank(folder: Path, rank: int) -> dict[str, Any]:
    """The state that a rank saved, which is empty if the checkpoint has none."""
    file = folder / _RANKS / f"{rank}.pt"
    return dict(torch.load(file, map_location="cpu", weights_only=False)) if file.exists() else {}


def limits_of(trainer: Any) -> tuple[int, int]:
    return trainer.max_epochs, trainer.max_steps
