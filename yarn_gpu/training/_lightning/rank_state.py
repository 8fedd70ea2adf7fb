"""The state of a rank's model and metrics that Lightning's own checkpoint leaves out."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable

import torch

from yarn_gpu.training._lightning import generators
from yarn_gpu.training._lightning.internals import lightning_class
from yarn_gpu.training._patches import wrapped

# What a logged value has added up over the epoch.
_SUMS = ("value", "cumulated_batch_size")


class RankState:
    """Saves and restores a rank's random states, frozen parts and running sums of metrics.

    Make it before training starts, when the model is as the script has set it up.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._results = trainer.fit_loop.epoch_loop._results
        self._validation = trainer.fit_loop.epoch_loop.val_loop
        self._first_flags = self._flags()
        # Saved sums of values that have not been logged again yet.
        self._sums: dict[str, dict[str, Any]] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(self._results, update_metrics=self._add_to_saved_sum)

    def state(self) -> dict[str, Any]:
        device, flags = self._trainer.strategy.root_device, self._flags()
        sums = {
            key: {name: getattr(result, name) for name in _SUMS if hasattr(result, name)}
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        return {
            "generators": generators.states_of(self._generators()),
            "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
            "flags": {key: on for key, on in flags.items() if on != self._first_flags.get(key)},
            "sums": {**self._sums, **sums},
            "metrics": {
                name: {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
                for name, metric in self._metrics()
            },
            "monitored": dict(self._trainer._logger_connector._callback_metrics),
            "validation_workers": [
                getattr(loader, "_iterator", None) is not None
                for loader in self._validation_loaders()
            ],
        }

    def restore_model(self, saved: dict[str, Any]) -> None:
        for (kind, name), owner in self._flag_owners().items():
            if (kind, name) in saved["flags"]:
                setattr(owner, kind, saved["flags"][kind, name])
        self._trainer._logger_connector._callback_metrics.update(saved["monitored"])

    def restore_sums(self, saved: dict[str, Any]) -> None:
        """A scheduler or a callback may monitor a mean over the whole epoch."""
        self._sums = dict(saved["sums"])
        for name, metric in self._metrics():
            for key, value in saved["metrics"].get(name, {}).items():
                setattr(metric, key, self._on_device(value, metric.device))

    def forget_sums(self) -> None:
        self._sums.clear()

    def restore_validation(self, saved: dict[str, Any]) -> None:
        """On every rank, since building the loaders is collective."""
        if saved["validation_workers"]:
            self._trainer.validating = True
            self._validation.setup_data()
            self._trainer.training = True
        training = self._trainer.fit_loop._combined_loader.flattened
        for loader, started in zip(self._validation_loaders(), saved["validation_workers"]):
            trains_too = any(loader is each for each in training)
            if started and not trains_too and getattr(loader, "_iterator", True) is None:
                # Starting persistent workers draws a seed, which the next validation must not do.
                iter(loader)

    def restore_generators(self, saved: dict[str, Any]) -> None:
        """Call it last, since all else that a resume does may draw random numbers."""
        generators.restore(self._generators(), saved["generators"])
        device = self._trainer.strategy.root_device
        if device.type == "cuda" and saved["cuda"] is not None:
            torch.cuda.set_rng_state(saved["cuda"], device)

    def _add_to_saved_sum(self, update: Callable[..., None], key: str, *args: Any) -> None:
        for name, value in self._sums.pop(key, {}).items():
            setattr(self._results[key], name, value.to(args[0].device))
        update(key, *args)

    def _on_device(self, value: Any, device: Any) -> Any:
        return lightning_class(self._trainer, "utilities.move_data_to_device")(value, device)

    def _generators(self) -> generators.Generators:
        return generators.find(
            module=self._module,
            datamodule=self._trainer.datamodule,
            validation=self._validation_loaders(),
        )

    def _validation_loaders(self) -> list[Any]:
        combined = self._validation._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _metrics(self) -> list[tuple[str, Any]]:
        # Lightning needs torchmetrics, so it has been imported.
        kind = sys.modules["torchmetrics"].Metric
        return [each for each in self._module.named_modules() if isinstance(each[1], kind)]

    def _flags(self) -> dict[tuple[str, str], bool]:
        """A script may freeze or unfreeze a part once, in a hook of a certain epoch."""
        return {key: getattr(owner, key[0]) for key, owner in self._flag_owners().items()}

    def _flag_owners(self) -> dict[tuple[str, str], Any]:
        return {
            **{("training", name): part for name, part in self._module.named_modules()},
            **{("requires_grad", name): part for name, part in self._module.named_parameters()},
        }
