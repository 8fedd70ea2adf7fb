"""Takes a trainer from a loaded checkpoint to exactly where the saved run was.

Lightning's own restart skips or repeats parts of a step, differently in each version. So its loops
are told that they are not restarting. They begin the saved epoch as usual, and just before its
first batch the counters, the data and the random states are moved to the saved step.
"""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch

from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.internals import package_of, say
from yarn_gpu.training._lightning.state import LIGHTNING_FILE, FitState, limits_of, read_rank
from yarn_gpu.training._origin import is_from_another_job
from yarn_gpu.training._patches import replaced, wrapped

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
# Of Lightning's own callbacks, only these change the model or the optimizer in those hooks.
_CHANGING_CALLBACKS = (".finetuning", ".stochastic_weight_avg")
_NO_WEIGHTS_ONLY = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class Resume:
    """Loads one checkpoint into a trainer, in stages that `Steps` calls from Lightning's loop."""

    def __init__(self, trainer: Any, state: FitState, folder: Path) -> None:
        self.path = str(folder / LIGHTNING_FILE)
        if not os.path.exists(self.path):
            raise FileNotFoundError(
                f"The job's checkpoint has no {LIGHTNING_FILE}, so Lightning did not save it. "
                "To load it in the script, from $YARN_GPU_RESUME_FROM, set "
                "`checkpoint.adapter: none` and do not call `attach(trainer)`."
            )
        self._trainer, self._state, self._folder = trainer, state, folder
        self._loop = trainer.fit_loop
        self._same_job = not is_from_another_job()
        # Rank 0's state has what all ranks must agree on. A checkpoint of 0.1.0 has none.
        self._common = read_rank(folder, 0)
        self._own: dict[str, Any] = {}
        self._data: dict[str, Any] = {}
        self._loader_states: list[Any] = []
        self._trains_on = False
        #: How many epochs, and how many batches of the next, have been trained.
        self.epochs = self.batches = 0

    @property
    def stopped_early(self) -> bool:
        """Whether a callback had asked to stop. That holds until the job gets other limits."""
        same_limits = self._common.get("limits") == limits_of(self._trainer)
        return self._same_job and same_limits and bool(self._common["should_stop"])

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """Lightning loads the checkpoint within this block."""
        return wrapped(
            self._trainer._checkpoint_connector,
            resume_start=self._read_file,
            restore_callbacks=self._restore_callbacks,
            restore_loops=self._restore_loops,
        )

    def prepare(self) -> None:
        """Work out the saved position, and build the loaders."""
        loop, data, common = self._loop, self._state.data, self._common
        self._own = self._read_own()
        self._counters = [progress.state_dict() for progress in self._progress()]
        self._epoch_counter = loop.epoch_progress.state_dict()
        epochs = loop.epoch_progress.current
        self.epochs = epochs.processed
        self.batches = loop.epoch_loop.batch_progress.current.ready
        if common.get("cut_short"):
            self.epochs -= 1
        elif epochs.ready <= epochs.processed:
            self.batches = 0
        self._trainer.should_stop = self.stopped_early
        data.on_hold = True
        if common:
            epoch, states = (self._own or common)["data"]["built"]
            self._set_epoch(epoch)
            data.build_again(epoch, states if self._own else {})
        else:
            loop.setup_data()
        loop.epoch_progress.load_state_dict(self._epoch_counter)
        has_same_layout = bool(common) and common["data"]["layout"] == data.layout()
        if has_same_layout and self._is_new_rank():
            self._data = _for_another_rank(common["data"])
        elif has_same_layout and self._own:
            self._data = self._own["data"]
        else:
            self._estimate_position()

    def train_on(self) -> None:
        """Call it if steps are left, before the loop starts."""
        self._trains_on = True
        self._set_epoch(self.epochs)
        if self.batches and not self._common:
            # 0.1.0 saved a checkpoint before this count had included its step.
            self._loop.epoch_loop._batches_that_stepped += 1
        self._state.rates.apply_changes(self._common.get("configured"))
        self._state.buckets.regroup(self._common.get("buckets", []))
        if self._common:
            self._state.rank.restore_model(self._common["rank"])
        if not self._data.get("layout"):
            say(self._trainer, self._inexact_notice())

    def before_epoch(self) -> None:
        """Before the hooks that begin the first epoch of this attempt."""
        if self.batches:
            generators.restore(generators.find(), self._own.get("at_epoch_start", {}))
        else:
            self.between_epochs()

    def between_epochs(self) -> None:
        self._undo_start_hooks(_START_HOOKS[:2])
        self._state.data.resume_between_epochs(self._data)
        self._restore_rank()

    def before_batch(self, still_working: Callable[[], None]) -> None:
        """After the hooks that begin the first epoch of this attempt."""
        if not self.batches:
            return
        self._undo_start_hooks(_START_HOOKS)
        for progress, counters in zip(self._progress(), self._counters):
            progress.load_state_dict(counters)
        batches = self._loop.epoch_loop.batch_progress
        _set_counts(batches.total, batches.total.ready)
        _set_counts(batches.current, self.batches)
        batches.is_last_batch = False
        if not self._state.data.resume_in_epoch(self._data, still_working):
            say(
                self._trainer,
                "The data loader did not repeat the order that it had in this epoch, so in this "
                "epoch some samples may come twice and others not at all. Seed what shuffles them.",
            )
        self._restore_rank()

    def _read_own(self) -> dict[str, Any]:
        """This rank's saved state. It is empty if the rank keeps its script's random states."""
        own = read_rank(self._folder, self._trainer.global_rank)
        # An unseeded script has another seed each time. But for a new job, that may be the point.
        if own and self._same_job:
            return own
        # A new rank with rank 0's seed may rely on shuffling as rank 0 does.
        nearest = own or self._common
        return nearest if nearest.get("seed") == torch.initial_seed() else {}

    def _is_new_rank(self) -> bool:
        return bool(self._trainer.global_rank >= self._common["ranks"])

    def _restore_rank(self) -> None:
        rank = self._state.rank
        if self._common:
            rank.restore_model((self._own or self._common)["rank"])
            rank.restore_validation(self._common["rank"])
        if self._own:
            rank.restore_sums(self._own["rank"])
            rank.restore_generators(self._own["rank"])

    def _estimate_position(self) -> None:
        """The saved batches do not match today's, so keep the number of samples that were seen."""
        trainer, layout = self._trainer, self._state.data.layout()
        own_states = self._loader_states
        if self._common:
            saved = self._common["data"]
            own_states = [each["own"] for each in saved["loaders"] if "own" in each]
            old = saved["layout"]
            share = (old["batch_size"] or 1) / (layout["batch_size"] or 1)
            # Loaders whose known length has not changed are not divided among the ranks.
            if old["lengths"] != layout["lengths"] or not all(layout["lengths"]):
                share *= old["ranks"] / layout["ranks"]
            self.batches = math.floor(round(self.batches * share, 6))
        self.batches = min(self.batches, max(0, trainer.num_training_batches - 1))
        if self._common:
            self.batches -= self.batches % trainer.accumulate_grad_batches
        loaders = self._own["data"]["loaders"] if self._own else []
        self._data = self._state.data.position_after(self.batches, own_states, loaders)

    def _inexact_notice(self) -> str:
        ranks = self._trainer.world_size
        if not self._common:
            cause = "An older yarn-gpu saved this checkpoint, without its random states."
        elif self._common["ranks"] != ranks:
            cause = f"The world size was {self._common['ranks']}, and is now {ranks}."
        elif not self._own:
            cause = "This job has another seed than the one that saved the checkpoint."
        else:
            cause = "The training data or the batch size has changed."
        return (
            f"{cause} Training goes on after batch {self.batches} of epoch {self.epochs}, but not "
            "exactly as if it had never stopped. In this epoch, samples may be repeated or missed."
        )

    def _undo_start_hooks(self, hooks: tuple[str, ...]) -> None:
        """The hooks have run again, since they may set up what no checkpoint holds. What they
        changed that it does hold, such as a rate that they lower, must not change twice."""
        trainer, package = self._trainer, package_of(self._trainer)
        owners = (trainer.lightning_module, *trainer.callbacks)
        modules = {
            str(getattr(getattr(o, hook), "__module__", "")) for o in owners for hook in hooks
        }
        if all(
            m.startswith(f"{package}.") and not m.endswith(_CHANGING_CALLBACKS) for m in modules
        ):
            return
        connector = trainer._checkpoint_connector
        with replaced(connector, restore_loops=lambda: None):
            connector.restore(self.path)
        if self._trains_on:
            self._state.rates.apply_changes(self._common.get("configured"), quietly=True)

    def _read_file(
        self, resume_start: Callable[..., None], path: Any = None, **options: Any
    ) -> None:
        if path != self.path:
            resume_start(path, **options)
            return
        # The job saved this file itself, and its hyperparameters may be any objects.
        with warnings.catch_warnings(), _variable_set(_NO_WEIGHTS_ONLY):
            warnings.filterwarnings("ignore", f".*{_NO_WEIGHTS_ONLY}")
            resume_start(path)

    def _restore_callbacks(self, restore: Callable[[], None]) -> None:
        if self._trainer.ckpt_path != self.path:
            restore()
            return
        saved = self._common.get("best_models", {})
        with self._state.best_models.loading(self._folder, saved, same_job=self._same_job):
            restore()

    def _restore_loops(self, restore: Callable[[], None]) -> None:
        loop = self._loop
        if self._trainer.ckpt_path != self.path:
            restore()
            return
        # Lightning would refuse a checkpoint that is past `max_epochs`, with no useful advice.
        with replaced(loop, max_epochs=-1):
            restore()
        self._loader_states = getattr(loop, "_combined_loader_states_to_load", [])
        loop._combined_loader_states_to_load = []
        _clear_restart(loop)

    def _set_epoch(self, epochs: int) -> None:
        _set_counts(self._loop.epoch_progress.total, epochs)
        _set_counts(self._loop.epoch_progress.current, epochs)

    def _progress(self) -> list[Any]:
        """The counters that the start of an epoch resets."""
        loop = self._loop.epoch_loop
        optimizer = loop.automatic_optimization.optim_progress
        return [loop.batch_progress, loop.scheduler_progress, optimizer]


def _for_another_rank(data: dict[str, Any]) -> dict[str, Any]:
    """An elastic job has grown. A new rank is at rank 0's place, but has samples of its own."""
    own = ("checksum", "workers", "workers_now")
    loaders = [{k: v for k, v in each.items() if k not in own} for each in data["loaders"]]
    return {**data, "loaders": loaders}


def _set_counts(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def _clear_restart(loop: Any) -> None:
    for flag in ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"):
        setattr(loop, flag, False)
    for part in vars(loop).values():
        if hasattr(part, "_restarting"):
            _clear_restart(part)


@contextlib.contextmanager
def _variable_set(name: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
