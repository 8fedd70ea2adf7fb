"""Gives a resumed DDP model the gradient buckets that it had.

After its first step DDP regroups the gradients in the order in which they became ready. With three
or more ranks the grouping decides the order of the sums, and so the last bits of the weights.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


class Buckets:
    """Notes the order in which gradients became ready, and teaches it to DDP after a resume."""

    def __init__(self, trainer: Any) -> None:
        model = self._model = trainer.strategy.model
        regroups = (
            trainer.world_size > 2
            and isinstance(model, torch.nn.parallel.DistributedDataParallel)
            and not (model.find_unused_parameters or model.static_graph)
        )
        self._parameters = [each for each in model.parameters() if regroups and each.requires_grad]
        #: The parameters' positions, in the order in which their gradients became ready.
        self.order: list[int] = []
        self._hooks: list[Any] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._hooks = [
            parameter.register_hook(functools.partial(self._note, position))
            for position, parameter in enumerate(self._parameters)
        ]
        try:
            yield
        finally:
            for hook in self._hooks:
                hook.remove()

    def regroup(self, order: list[int]) -> None:
        """On every rank. DDP learns the order from a backward pass of zeros."""
        if not order or sorted(order) != list(range(len(self._parameters))):
            return
        self._model.reducer.prepare_for_backward([])
        for position in order:
            parameter = self._parameters[position]
            parameter.backward(torch.zeros_like(parameter))
        self._model.zero_grad()

    def _note(self, position: int, gradient: Any) -> None:
        # DDP would refuse zeros in place of a sparse gradient, so that order stays incomplete.
        if not gradient.is_sparse:
            self.order.append(position)
        self._hooks[position].remove()
