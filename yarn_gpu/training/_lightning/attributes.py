"""The plain attributes with which a sampler or a data set goes from one epoch to the next."""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any, Dict, Tuple

import torch
from torch.utils.data import DataLoader, IterableDataset

# Pickled values, by the name of their owner and their own.
Values = Dict[Tuple[str, str], bytes]


class Attributes:
    """Follows such state as `self.epoch += 1`, or a list that is shuffled in place.

    Only an attribute that training has changed is saved. The others are settings, which a resumed
    script may give new values.
    """

    def __init__(self, source: Any) -> None:
        self._owners: dict[str, Any] = {}
        self._samples = getattr(source, "dataset", None)
        if isinstance(source, DataLoader):
            self._add("sampler", source.sampler, "sampler")
            self._add("batch_sampler", source.batch_sampler, "sampler")
            self._add("dataset", source.dataset, "dataset")
        else:
            self._add("dataset", source, "dataset")
        self._first = self.read()
        # An unseeded script may choose a sampler's seed by chance, so that is always saved.
        self._changed = {key for key in self._first if "sampler" in key[0] and key[1] == "seed"}

    def _add(self, name: str, owner: Any, inner: str) -> None:
        while hasattr(owner, "__dict__") and all(owner is not o for o in self._owners.values()):
            self._owners[name] = owner
            # Lightning spreads a script's sampler over the ranks by wrapping it in a data set.
            spread = getattr(vars(owner).get("dataset"), "__dict__", {}).get("_sampler")
            name, owner = f"{name}.{inner}", vars(owner).get(inner, spread)

    def read(self) -> Values:
        values = {}
        for name, owner in self._owners.items():
            for key, value in list(vars(owner).items()):
                if self._may_be_position(name, owner, key, value):
                    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                        values[name, key] = pickle.dumps(value)
        return values

    def _may_be_position(self, name: str, owner: Any, key: str, value: Any) -> bool:
        if type(value) in (int, bool):
            return True
        if "sampler" in name:
            collections = (list, dict, set, torch.Tensor, sys.modules["numpy"].ndarray)
            is_data = value is self._samples or key in ("dataset", "data_source")
            return isinstance(value, collections) and not is_data
        # Such as the names of shards. Any other list of a data set is likely to be its samples.
        is_list = isinstance(owner, IterableDataset) and type(value) is list
        return is_list and bool(value) and isinstance(value[0], (int, str))

    def changed(self, *readings: Values) -> list[Values]:
        """The readings, less the attributes that still have their first value in all of them."""
        for values in readings:
            self._changed.update(key for key in values if values[key] != self._first.get(key))
        return [{key: values[key] for key in self._changed & values.keys()} for values in readings]

    def write(self, values: Values) -> None:
        self._changed.update(values)
        now = self.read()
        for (name, key), value in values.items():
            # An equal list is left alone, since a running iterator may hold it.
            if name in self._owners and now.get((name, key)) != value:
                vars(self._owners[name])[key] = pickle.loads(value)
