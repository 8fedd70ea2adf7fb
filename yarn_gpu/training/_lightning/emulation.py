"""Lets each rank of an elastic Lightning job emulate several ranks of the job's full size.

A loader gives the batches of all those ranks at once, and Lightning's loop sees only the rank's
own. The others go through `training_step` just before it. So `batch_idx`, the length of an epoch
and every interval that counts batches stay as they are at the full size.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dis
import functools
import importlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, Callable

from torch.utils._pytree import tree_unflatten
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from yarn_gpu.training._full_size import FullSize, model_obstacle, sampler_obstacle
from yarn_gpu.training._lightning.internals import FINDERS, callbacks_of, package_of
from yarn_gpu.training._lightning.rates import suggested_rates
from yarn_gpu.training._patches import replaced, wrapped


class RankEmulator:
    """Changes a trainer so that each step has the gradient that it would have at the full size."""

    def __init__(self, trainer: Any, size: FullSize) -> None:
        self._trainer, self._size = trainer, size
        self.world_size = size.world_size
        self._loaders_built = 0
        self._own_batches: list[_OwnBatches] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer, size, loop = self._trainer, self._size, self._trainer.fit_loop
        if suggested_rates:
            size.start_at_full_size("the Tuner chooses its learning rate")
        size.check(self._trainer_obstacle())
        with contextlib.ExitStack() as undo:
            for owner, name in (
                (trainer, "accumulate_grad_batches"),
                (trainer, "limit_train_batches"),
                (trainer, "val_check_interval"),
                (loop, "max_epochs"),
                (loop.epoch_loop, "max_steps"),
            ):
                value = size.setting(name, getattr(owner, name))
                if value != getattr(owner, name):
                    undo.enter_context(replaced(owner, **{name: value}))
            undo.enter_context(wrapped(loop, setup_data=self._build_loaders))
            undo.enter_context(wrapped(trainer._data_connector, _prepare_dataloader=self._prepare))
            if size.passes > 1:
                optimization = loop.epoch_loop.automatic_optimization
                undo.enter_context(wrapped(optimization, _make_closure=self._make_closure))
            yield

    def check_model(self) -> None:
        """Call it once the model and its optimizers are set up."""
        self._size.check(model_obstacle(self._trainer.lightning_module))
        self._size.require_same_schedule(self._trainer.lr_scheduler_configs)

    def own_batches(self, followers: list[Any]) -> list[Any]:
        """What Lightning iterates in place of the loaders' followers."""
        if self._size.passes == 1:
            return followers
        self._own_batches = [_OwnBatches(follower) for follower in followers]
        return self._own_batches

    def _trainer_obstacle(self) -> str:
        trainer, module = self._trainer, self._trainer.lightning_module
        strategy = trainer.strategy
        if type(strategy).__name__ not in ("SingleDeviceStrategy", "DDPStrategy"):
            return f"its strategy is a {type(strategy).__name__}, and not plain DDP"
        if getattr(strategy, "_ddp_kwargs", {}).get("static_graph"):
            return "DDP cannot accumulate gradients with static_graph"
        if not module.automatic_optimization:
            return "it uses manual optimization"
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            return "its training_step takes its batches by itself"
        if trainer._accelerator_connector._layer_sync:
            return "sync_batchnorm needs the batches of all ranks at once"
        if callbacks_of(trainer, *FINDERS):
            return "a callback of the Tuner's chooses its settings"
        if trainer.reload_dataloaders_every_n_epochs and (use := self._size.world_size_use()):
            return f"it reloads its data loaders, and computes with the world size ({use})"
        hooks = [(each.on_train_batch_start, 2) for each in trainer.callbacks]
        for hook, position in [(module.on_train_batch_start, 0), *hooks]:
            if not hook.__module__.startswith(f"{package_of(trainer)}.") and _reads(hook, position):
                name = getattr(hook, "__qualname__", "on_train_batch_start")
                return f"{name} may change the batch"
        return ""

    def _build_loaders(self, setup_data: Callable[[], None]) -> None:
        self._loaders_built = 0
        setup_data()
        combined = self._trainer.fit_loop._combined_loader
        if combined is not None and combined._mode == "max_size":
            self._size.check("some of its data loaders end before the others")

    def _prepare(self, prepare: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        """Replaces the method that gives a loader its distributed sampler."""
        trainer, size = self._trainer, self._size
        if mode != "train":
            return prepare(loader, shuffle=shuffle, mode=mode)
        self._loaders_built += 1
        if obstacle := self._loader_obstacle(loader):
            size.check(obstacle)
            return prepare(loader, shuffle=shuffle, mode=mode)
        place, sampler = {"num_replicas": size.world_size, "rank": size.ranks[0]}, loader.sampler
        if isinstance(sampler, DistributedSampler):
            order = {name: getattr(sampler, name) for name in ("shuffle", "seed", "drop_last")}
            sampler = DistributedSampler(sampler.dataset, **place, **order)
        else:
            connector = self._lightning("trainer.connectors.data_connector")
            sampler = connector._get_distributed_sampler(
                loader, shuffle, overfit_batches=trainer.overfit_batches, mode=mode, **place
            )
        name = f"data loader {self._loaders_built}"
        batch_size = loader.batch_size
        # A loader that is made again for each epoch may change with the epoch.
        if not trainer.reload_dataloaders_every_n_epochs:
            batch_size = size.setting(f"batch size of {name}", batch_size)
            size.require_same(name, (len(sampler), sampler.shuffle, loader.drop_last))
        if size.passes == 1:
            return prepare(loader, shuffle=shuffle, mode=mode)
        loader = self._lightning("utilities.data")._update_dataloader(loader, sampler, mode=mode)
        # A DataLoader refuses these settings once it is made.
        batches = _JoinedBatches(sampler, batch_size, loader.drop_last, size.ranks)
        vars(loader).update(batch_size=batch_size, batch_sampler=batches)
        loader.collate_fn = functools.partial(_collate_apart, loader.collate_fn, size.passes)
        return loader

    def _loader_obstacle(self, loader: Any) -> str:
        is_plain = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        if not is_plain or hasattr(loader, "state_dict"):
            return "it has a data loader of its own"
        if isinstance(loader.dataset, IterableDataset):
            return "its data set is a stream, which is split by the number of ranks"
        if loader.batch_size is None:
            return "it forms its batches by itself"
        sampler = loader.sampler
        if type(sampler) is DistributedSampler and sampler.num_replicas == self._trainer.world_size:
            return ""
        if not self._trainer._accelerator_connector.use_distributed_sampler:
            return "it sets use_distributed_sampler=False"
        return sampler_obstacle(sampler)

    def _lightning(self, module: str) -> Any:
        return importlib.import_module(f"{package_of(self._trainer)}.{module}")

    def _make_closure(self, make: Any, kwargs: Any, *args: Any) -> Any:
        """Make Lightning's closure run `training_step` and backward for each emulated rank."""
        trainer, passes = self._trainer, self._size.passes
        spec = trainer.fit_loop._combined_loader._spec
        others = zip(*(loader.others for loader in self._own_batches))
        batches = [tree_unflatten(list(parts), spec) for parts in others]
        unsynchronized = self._lightning("loops.utilities")._block_parallel_sync_behavior

        def make_pass(arguments: Any, *, first: bool) -> Any:
            closure = make(arguments, *args)
            closure._step_fn = functools.partial(_scaled_down, closure._step_fn, passes)
            if not first:
                closure._zero_grad_fn = None
            return closure.closure()

        def all_passes() -> Any:
            losses: list[Any] = []
            for batch in batches:
                arguments = collections.OrderedDict(kwargs, batch=self._on_device(batch))
                with unsynchronized(trainer.strategy):
                    losses.append(make_pass(arguments, first=not losses).loss)
            # The rank's own batch comes last, so that what is logged for this step is its own.
            result = make_pass(kwargs, first=False)
            losses = [loss for loss in (*losses, result.loss) if loss is not None]
            result.loss = sum(losses) / passes if losses else None
            return result

        whole = make(kwargs, *args)
        whole.closure = all_passes
        return whole

    def _on_device(self, batch: Any) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def _scaled_down(step: Callable[[], Any], passes: int) -> Any:
    result = step()
    if result.closure_loss is not None:
        result.closure_loss = result.closure_loss / passes
    return result


def _reads(method: Any, position: int) -> bool:
    """Whether a method uses the argument at this position, where `self` is not counted."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    names = list(inspect.signature(method).parameters)
    if not inspect.isfunction(function):
        return True
    name = names[min(position, len(names) - 1)]
    used = (each.argval for each in dis.get_instructions(function) if "LOAD_" in each.opname)
    # Newer Pythons load two variables in one instruction.
    return any(name == each or (isinstance(each, tuple) and name in each) for each in used)


class _JoinedBatches:
    """A batch sampler that joins the batches of several ranks, which have the same length."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool, ranks: range) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last
        self._ranks = ranks

    def __len__(self) -> int:
        return len(BatchSampler(self.sampler, self.batch_size, self.drop_last))

    def __iter__(self) -> Iterator[list[int]]:
        source = self.sampler.dataset
        # Lightning spreads a script's sampler over the ranks by wrapping it in a data set.
        is_wrapper = type(self.sampler) is not DistributedSampler
        if is_wrapper:
            source.reset()
        shares = []
        for rank in self._ranks:
            sampler = copy.copy(self.sampler)
            sampler.rank = rank
            places = DistributedSampler.__iter__(sampler)
            indices = map(source.__getitem__, places) if is_wrapper else places
            shares.append(BatchSampler(indices, self.batch_size, self.drop_last))
        for batches in zip(*shares):
            yield list(itertools.chain(*batches))


def _collate_apart(collate: Callable[[Any], Any], parts: int, samples: Any) -> list[Any]:
    size = len(samples) // parts
    return [collate(samples[start : start + size]) for start in range(0, len(samples), size)]


class _OwnBatches:
    """Gives the rank's own part of each joined batch, and keeps the other parts of the latest."""

    def __init__(self, joined: Any) -> None:
        self._joined = joined
        self.others: list[Any] = []

    def __len__(self) -> int:
        return len(self._joined)

    def __iter__(self) -> Iterator[Any]:
        return map(self._split, self._joined)

    def _split(self, parts: list[Any] | None) -> Any:
        # A resume gives None for each batch that was seen before.
        own, *self.others = parts or [None]
        return own
