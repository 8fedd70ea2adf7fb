"""Lets each rank of an elastic Trainer emulate several ranks of the job's full size.

The loader gives their batches one after another, and gradient accumulation is multiplied to match.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import transformers
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch.utils.data import BatchSampler, IterableDataset

from yarn_gpu.training._full_size import FullSize, model_obstacle, sampler_obstacle
from yarn_gpu.training._patches import replaced, wrapped
from yarn_gpu.training._world_size_uses import script_mentions

_TOKENS = "average_tokens_across_devices"
# The arguments that scripts derive from the world size. The optimizer's settings are kept too.
_ARGUMENTS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_steps",
    "num_train_epochs",
    "warmup_steps",
    "max_grad_norm",
    "logging_steps",
    "eval_steps",
    "save_steps",
    _TOKENS,
)


class RankEmulator:
    """Changes a Trainer so that each step has the gradient that it would have at the full size."""

    def __init__(self, trainer: Any, size: FullSize, undo: contextlib.ExitStack) -> None:
        """The changes last until `undo` is closed."""
        self._trainer, self._size, self._undo = trainer, size, undo
        values = {name: size.setting(name, getattr(trainer.args, name)) for name in _ARGUMENTS}
        self._accumulated = values["gradient_accumulation_steps"]
        self._item_counts: Iterator[Any] = iter(())
        if size.passes > 1:
            undo.enter_context(replaced(trainer.args, **values))
            undo.enter_context(
                wrapped(trainer, get_batch_samples=self._take_batches, training_step=self._train)
            )

    def build_loader(self, get_train_dataloader: Any) -> Any:
        trainer, size = self._trainer, self._size
        args = trainer.args
        if size.passes > 1:
            trainer._train_batch_size = args.train_batch_size
        loader = get_train_dataloader()
        if self._may_have_dropped_token_averaging():
            size.start_at_full_size(f"transformers 4 turns {_TOKENS} off on one rank")
        obstacle = self._trainer_obstacle() or _loader_obstacle(loader)
        size.check(obstacle or model_obstacle(trainer.model))
        if obstacle:
            return loader
        batches = _unsharded(loader)
        size.require_same("data", (len(batches), batches.batch_size))
        if size.passes > 1:
            # A DataLoader refuses a new batch sampler once it is made.
            vars(loader.base_dataloader)["batch_sampler"] = _Shards(batches, size)
            steps = self._accumulated * size.passes
            self._undo.enter_context(replaced(args, gradient_accumulation_steps=steps))
        return loader

    def _may_have_dropped_token_averaging(self) -> bool:
        args = self._trainer.args
        if args.world_size > 1 or getattr(args, _TOKENS) or transformers.__version__[0] != "4":
            return False
        return bool(getattr(type(args), _TOKENS)) or script_mentions(_TOKENS)

    def _trainer_obstacle(self) -> str:
        trainer = self._trainer
        args, config = trainer.args, trainer.accelerator.dataloader_config
        is_split = getattr(trainer.accelerator, "parallelism_config", None) is not None
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.fsdp or is_split:
            return "its model or optimizer is sharded over the ranks"
        if args.n_gpu > 1:
            return "one of its processes uses several GPUs. Set `launcher: torch`"
        if args.auto_find_batch_size:
            return "it sets auto_find_batch_size"
        if any(word in args.optim.lower() for word in ("lomo", "layerwise")):
            return "its optimizer cannot accumulate gradients"
        if config.split_batches or not (config.even_batches and config.use_seedable_sampler):
            return "its accelerator_config changes how the ranks share the data"
        return ""

    def _take_batches(self, take: Any, batches: Iterator[Any], count: int, device: Any) -> Any:
        """A loss may be divided by the tokens of one rank's batches, or by those of all ranks."""
        passes, taken = self._size.passes, list(itertools.islice(batches, count))
        shares = (taken[first::passes] for first in range(passes))
        counts = [take(iter(share), len(share), device)[1] for share in shares]
        if getattr(self._trainer.args, _TOKENS) and counts[0] is not None:
            counts = [sum(counts)] * passes
        self._item_counts = itertools.cycle(counts)
        return taken, counts[0]

    def _train(self, training_step: Any, model: Any, inputs: Any, _: Any = None) -> Any:
        """Each pass is scaled as at the full size, however the script or the version does that."""
        trainer, passes = self._trainer, self._size.passes
        in_this_step = getattr(trainer, "current_gradient_accumulation_steps", passes) // passes
        with contextlib.ExitStack() as undo:
            for patch in (
                replaced(trainer.args, gradient_accumulation_steps=self._accumulated),
                replaced(trainer, current_gradient_accumulation_steps=in_this_step),
                replaced(trainer.accelerator.state, num_processes=self._size.world_size),
            ):
                undo.enter_context(patch)
            loss = training_step(model, inputs, next(self._item_counts))
        if trainer.accelerator.sync_gradients:
            # DDP has averaged over the ranks that there are.
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(passes)
        return loss / passes


def _loader_obstacle(loader: Any) -> str:
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return "its data set is a stream, which is split by the number of ranks"
    if type(loader) is not DataLoaderShard or loader.use_stateful_dataloader:
        return "it has a data loader of its own"
    batches = _unsharded(loader)
    if type(batches) is not BatchSampler:
        return "it has a batch sampler of its own"
    if type(batches.sampler).__name__ == "LengthGroupedSampler":
        return ""
    return sampler_obstacle(batches.sampler, "accelerate.data_loader")


def _unsharded(loader: Any) -> Any:
    """On one rank, accelerate leaves the batch sampler as it is."""
    sampler = loader.batch_sampler
    return sampler.batch_sampler if type(sampler) is BatchSamplerShard else sampler


class _Shards:
    """A batch sampler that takes turns among the shards of several ranks of the full size."""

    def __init__(self, batch_sampler: Any, size: FullSize) -> None:
        # accelerate looks for the sampler and the batch size under these names.
        self.batch_sampler, self.batch_size = batch_sampler, batch_sampler.batch_size
        self._world_size, self._ranks = size.world_size, size.ranks

    def _shards(self) -> Sequence[Any]:
        return [BatchSamplerShard(self.batch_sampler, self._world_size, r) for r in self._ranks]

    def __len__(self) -> int:
        return sum(map(len, self._shards()))

    def __iter__(self) -> Iterator[list[int]]:
        shards = self._shards()
        # The sampler must shuffle only once. Each shard pads the last batch in place.
        for index, batches in enumerate(itertools.tee(self.batch_sampler, len(shards))):
            shards[index].batch_sampler = map(list, batches)
        for turn in zip(*shards):
            yield from turn
