"""Resumes, saves and stops one call of `Trainer.train`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

from yarn_gpu.training._calls import Call
from yarn_gpu.training._elastic import elastic_job
from yarn_gpu.training._full_size import FullSize
from yarn_gpu.training._patches import replaced, wrapped
from yarn_gpu.training._trainer import rates
from yarn_gpu.training._trainer.best import BestModel
from yarn_gpu.training._trainer.data import (
    TrackedLoader,
    rank_random_state,
    restore_rank_random_state,
)
from yarn_gpu.training._trainer.emulation import RankEmulator
from yarn_gpu.training._trainer.output_dir import (
    record_output_dir,
    remove_link,
    trainers_checkpoint,
)
from yarn_gpu.training._trainer.reporter import reporter_of

# On several CPU ranks, transformers 4 loads its optimizer onto "cpu:0", which PyTorch refuses.
torch.serialization.register_package(
    11, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
)


class Driver(TrainerCallback):  # type: ignore[misc]
    """Resumes, saves and stops a Trainer, as a callback that also wraps some of its methods.

    A callback alone can neither resume, nor act once a step's evaluation is over. The driver saves
    the Trainer's own `checkpoint-STEP`, and beside it `rank-N.pt` with what that lacks.
    """

    def __init__(self, trainer: Any, call: Call) -> None:
        self._trainer = trainer
        self._call = call
        self._best = BestModel(trainer, call)
        self._checkpoint = _find_checkpoint(call.resume_from) if call.resume_from else None
        self._saved = self._read_saved()
        # Only an elastic job has these two.
        self._size: FullSize | None = None
        self._emulator: RankEmulator | None = None
        if job := elastic_job():
            rank, world_size = trainer.args.process_index, trainer.args.world_size
            self._size = FullSize(job, rank, world_size, self._saved.get("full_size"))
        self._passes = self._size.passes if self._size else 1
        self._load_rng_state = trainer._load_rng_state
        self._settings: list[dict[str, Any]] | None = None
        self._validated = self._epoch_ended = self._accumulating = False
        # The step from which the Trainer has summed the loss, and what it had not logged yet.
        self._first_step = self._saved_step = 0
        self._unlogged_loss = 0.0

    def train(self, train: Any, scripts_checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        """The job's checkpoint wins over the script's, which is where the first attempt starts."""
        trainer = self._trainer
        reporter_of(trainer).call = self._call
        with contextlib.ExitStack() as undo:
            trainer.add_callback(self)
            undo.callback(trainer.remove_callback, self)
            for patch in self._patches():
                undo.enter_context(patch)
            if self._size:
                self._emulator = RankEmulator(trainer, self._size, undo)
            start = str(self._checkpoint) if self._checkpoint else scripts_checkpoint
            output = train(start, *args, **kwargs)
        self._call.end()
        if self._saved and hasattr(output, "training_loss"):
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def _patches(self) -> list[Any]:
        trainer = self._trainer
        patches = [
            wrapped(
                trainer,
                get_train_dataloader=self._get_loader,
                set_initial_training_values=self._plan,
                _load_optimizer_and_scheduler=self._load_optimizer,
                _maybe_log_save_evaluate=self._end_step,
                _load_best_model=self._best.load,
            ),
            # DeepSpeed loads its optimizer together with the model.
            wrapped(transformers.trainer, deepspeed_load_checkpoint=self._load_optimizer),
        ]
        if self._checkpoint:
            self._skips_data = not trainer.args.ignore_data_skip
            # The adapter restores the data, the random state and the callbacks itself.
            settings = {"ignore_data_skip": True, "restore_callback_states_from_checkpoint": False}
            patches += [
                replaced(trainer.args, eval_on_start=False, **settings),
                replaced(trainer, _load_rng_state=lambda _: None),
                wrapped(trainer, log=self._log),
                wrapped(trainer.callback_handler, on_step_end=self._correct_epoch),
            ]
        if self._call.superseded:
            # The output folder has moved on, and the Trainer must not tidy it for this call.
            patches.append(replaced(trainer.args, save_total_limit=None))
        return patches

    def _read_saved(self) -> dict[str, Any]:
        """Read this rank's saved state. A new rank reads rank 0's, and uses its shared part."""
        folder = self._call.resume_from
        for rank in (self._trainer.args.process_index, 0):
            if folder and (file := folder / f"rank-{rank}.pt").exists():
                return dict(torch.load(file, weights_only=True))
        return {}

    # Before the first step

    def _get_loader(self, get_train_dataloader: Any) -> TrackedLoader:
        args = self._trainer.args
        if self._checkpoint and not args.auto_find_batch_size:
            # transformers 4 would go on with the checkpoint's batch size, whatever is configured.
            self._trainer._train_batch_size = args.train_batch_size
        if self._emulator:
            return TrackedLoader(self._emulator.build_loader(get_train_dataloader))
        return TrackedLoader(get_train_dataloader())

    def _plan(self, plan: Any, args: Any, loader: TrackedLoader, *rest: Any) -> tuple[Any, ...]:
        values = plan(args, loader, *rest)
        self._loader, self._settings = loader, None
        self._epochs, self._steps_per_epoch, max_steps = values[0], values[1], values[-1]
        if self._checkpoint:
            state = json.loads((self._checkpoint / "trainer_state.json").read_text("utf-8"))
            if not self._call.start(state["global_step"], max_steps):
                # With no epochs, the Trainer loads the checkpoint and goes straight to its end.
                return (0, *values[1:])
        return tuple(values)

    def _load_optimizer(self, load: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_settings()
        return load(*args, **kwargs)

    def _note_settings(self) -> list[dict[str, Any]]:
        if self._settings is None:
            self._settings = rates.configured_settings(self._optimizer)
            if self._size:
                self._size.require_same_schedule([self._trainer.lr_scheduler])
                self._settings = self._size.setting("optimizer", self._settings)
        return self._settings

    @property
    def _optimizer(self) -> Any:
        trainer = self._trainer
        return (trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer).optimizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.callback_handler.train_dataloader = self._loader.loader
        self._first_step = self._saved_step = state.global_step
        self._note_settings()
        if self._checkpoint:
            self._resume(self._checkpoint)
        else:
            self._call.start(state.global_step, state.max_steps)

    def _resume(self, checkpoint: Path) -> None:
        trainer, saved = self._trainer, self._saved
        args, state = trainer.args, trainer.state
        trainer.accelerator.wait_for_everyone()
        remove_link(args.output_dir, checkpoint)
        state.num_train_epochs = self._epochs
        state.compute_steps(args, state.max_steps)
        rates.apply_settings(
            self._optimizer, trainer.lr_scheduler, self._note_settings(), saved.get("settings")
        )
        self._resume_best(checkpoint.parent)
        # The Trainer's own saves expect an entry for each callback, also for a new one.
        state.stateful_callbacks = self._callback_states()
        if saved:
            self._first_step, logged_step, total, self._unlogged_loss = saved["loss"]
            trainer._globalstep_last_logged, trainer._total_loss_scalar = logged_step, total
        restore_random_state = functools.partial(self._load_rng_state, str(checkpoint))
        if saved.get("random") and saved["passes"] != self._passes:
            restore_random_state = functools.partial(restore_rank_random_state, saved["random"])
        self._loader.resume(self._position(), self._call.still_working, restore_random_state)
        restore_random_state()

    def _resume_best(self, folder: Path) -> None:
        args, state = self._trainer.args, self._trainer.state
        # Another job's scores may be of other data, and this job is to end with a model of its own.
        if not self._call.from_another_job:
            if self._best.restore(folder) or self._saved or not args.load_best_model_at_end:
                self._restore_callbacks()
                return
            if state.best_metric is not None:
                print(
                    "yarn-gpu: The checkpoint lacks the best model so far, so "
                    "load_best_model_at_end will choose among the later ones.",
                    file=sys.stderr,
                )
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def _restore_callbacks(self) -> None:
        """Restore them in place, so that the script's references and new arguments hold."""
        saved = self._trainer.state.stateful_callbacks
        for name, states in saved.items():
            states = states if isinstance(states, list) else [states]
            callbacks = [each for each in self._stateful_callbacks() if type(each).__name__ == name]
            for index, callback in enumerate(callbacks[: len(states)]):
                for attribute, value in states[index].get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _callback_states(self) -> Any:
        callbacks = [*self._stateful_callbacks(), self._trainer.control]
        return TrainerState(stateful_callbacks=callbacks).stateful_callbacks

    def _position(self) -> dict[str, Any]:
        if self._skips_data and self._saved.get("batching") == self._batching():
            position = self._saved["place"]
            taken = position["taken"] * self._passes // self._saved.get("passes", 1)
            return {**position, "taken": taken}
        epoch, steps = divmod(self._trainer.state.global_step, self._steps_per_epoch)
        batches = steps * self._trainer.args.gradient_accumulation_steps
        return {"epoch": epoch, "taken": batches if self._skips_data else 0}

    def _batching(self) -> tuple[Any, ...]:
        """A saved position in the data holds only while these, at the full size, stay the same."""
        args, batch_size = self._trainer.args, self._trainer._train_batch_size
        passes, length = self._passes, self._loader.length
        accumulated = args.gradient_accumulation_steps // passes
        return args.world_size * passes, batch_size, accumulated, length and length // passes

    # After a resume, the Trainer counts only what this attempt has done

    def _correct_epoch(self, on_step_end: Any, args: Any, state: Any, control: Any) -> Any:
        loader = self._loader
        length = loader.length or state.max_steps * args.gradient_accumulation_steps
        state.epoch = loader.epoch + loader.taken / length
        return on_step_end(args, state, control)

    def _log(self, log: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._saved and "train_loss" in logs and "train_runtime" in logs:
            total = trainer._total_loss_scalar + self._unlogged_loss
            logs["train_loss"] = total / max(1, trainer.state.global_step - self._first_step)
        return log(logs, *args, **kwargs)

    # Each step

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._accumulating = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._validated = self._epoch_ended = self._accumulating = False

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._epoch_ended = True

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._validated = True

    def _end_step(self, log_and_evaluate: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer comes here after each step, and once more after an epoch's last."""
        if self._unlogged_loss:
            loss += self._unlogged_loss
            self._unlogged_loss = 0.0
        log_and_evaluate(loss, *args, **kwargs)
        state, control = self._trainer.state, self._trainer.control
        ends_epoch = control.should_training_stop or control.should_epoch_stop
        if not self._epoch_ended and (ends_epoch or self._loader.at_end):
            return
        last = control.should_training_stop or (
            self._epoch_ended and self._loader.length and self._loader.epoch + 1 >= self._epochs
        )
        # A save would drop the gradients that have accumulated.
        if not last and (self._accumulating or state.global_step == self._saved_step):
            return
        if self._call.save_is_due(state.global_step, validated=self._validated, last=bool(last)):
            self._save(loss.item(), finished=bool(last))

    def _save(self, unlogged_loss: float, *, finished: bool) -> None:
        trainer = self._trainer
        rank, self._saved_step = trainer.args.process_index, trainer.state.global_step
        logged = (trainer._globalstep_last_logged, trainer._total_loss_scalar)
        own: dict[str, Any] = {
            "batching": self._batching(),
            "place": self._loader.position(),
            "settings": self._settings,
            "loss": (self._first_step, *logged, unlogged_loss),
        }
        if self._size:
            own.update(full_size=self._size.record(), passes=self._passes)
            own["random"] = rank_random_state()
        with self._call.checkpoint(finished=finished) as folder:
            self._save_trainers_checkpoint(folder)
            self._best.save(folder)
            torch.save(own, folder / f"rank-{rank}.pt")
            if rank == 0:
                record_output_dir(trainer.args.output_dir, folder)
            trainer.accelerator.wait_for_everyone()

    def _save_trainers_checkpoint(self, folder: Path) -> None:
        """Whatever the Trainer's own saves do, this one is whole, written once, and stays here."""
        trainer = self._trainer
        (folder / f"checkpoint-{self._saved_step}").mkdir(exist_ok=True)
        off = dict.fromkeys(("save_only_model", "save_on_each_node", "push_to_hub"), False)
        never = type(trainer.args.save_strategy)("no")
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        states = self._callback_states()
        with contextlib.ExitStack() as undo:
            for patch in (
                replaced(trainer.args, save_strategy=never, save_total_limit=None, **off),
                replaced(trainer.state, best_model_checkpoint=None, stateful_callbacks=states),
                replaced(trainer, _get_output_dir=lambda trial: str(folder)),
                replaced(model, **_saving_with_present_names(model)),
            ):
                undo.enter_context(patch)
            trainer._save_checkpoint(trainer.model_wrapped, None)


def _saving_with_present_names(model: Any) -> dict[str, Any]:
    """transformers 5 saves some models' weights under the names that they have on the hub. The
    Trainer does not rename them when it resumes, and would go on without them."""
    save = getattr(model, "save_pretrained", None)
    if save and "save_original_format" in inspect.signature(save).parameters:
        return {"save_pretrained": functools.partial(save, save_original_format=False)}
    return {}


def _find_checkpoint(folder: Path) -> Path:
    if found := trainers_checkpoint(folder):
        return found
    raise FileNotFoundError(
        f"{folder} holds no checkpoint of a Hugging Face Trainer. If the script loads those files "
        "itself, set `checkpoint.adapter: none`."
    )
