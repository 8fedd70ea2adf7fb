"""Finds random number generators, and saves and restores their states."""

from __future__ import annotations

import collections
import pickle
import random
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, Callable, Dict, TypeVar

import torch

# Both are by names that are the same in every run of a script.
Generators = Dict[str, Any]
States = Dict[str, bytes]
_Result = TypeVar("_Result")

# These bounds keep the search away from the samples of a data set that is held in memory.
_MAX_DEPTH = 6
_MAX_ITEMS = 32
_MAX_OBJECTS = 5000
# Each draw in a log takes up to about 10 kB.
_MAX_LOGGED_DRAWS = 10_000


def find(**roots: Any) -> Generators:
    """The global generators, and those that the roots or their modules hold."""
    # Lightning needs NumPy, so it has been imported.
    numpy = sys.modules["numpy"].random
    kinds = (torch.Generator, random.Random, numpy.RandomState, numpy.Generator)
    found = {"python": random, "numpy": numpy, "torch": torch.default_generator}
    seen = {id(torch.default_generator)}
    modules = {"__main__": sys.modules["__main__"]}
    queue = collections.deque((name, root, 0) for name, root in roots.items())
    while queue and len(seen) < _MAX_OBJECTS:
        name, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _is_a(value, kinds):
            found[name] = value
        elif depth < _MAX_DEPTH:
            queue.extend((f"{name}.{key}", part, depth + 1) for key, part in _parts(value))
            if module := sys.modules.get(type(value).__module__):
                modules[type(value).__module__] = module
    for name, module in modules.items():
        for key, value in list(vars(module).items()):
            if _is_a(value, kinds) and id(value) not in seen:
                seen.add(id(value))
                found[f"{name}:{key}"] = value
    return found


def _is_a(value: Any, kinds: tuple[type, ...]) -> bool:
    # `isinstance` would wake lazy objects. The system's generator has no state.
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in (list, tuple):
        return enumerate(value[:_MAX_ITEMS])
    if type(value) in (dict, collections.OrderedDict):
        return list(value.items()) if len(value) <= _MAX_ITEMS else ()
    if _is_a(value, (type, ModuleType, FunctionType, torch.Tensor)):
        return ()
    attributes = getattr(value, "__dict__", {})
    return [(key, part) for key, part in attributes.items() if key not in ("trainer", "_trainer")]


def states_of(generators: Generators) -> States:
    return {name: _state_of(generator) for name, generator in generators.items()}


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().numpy())
    if hasattr(generator, "getstate"):
        return pickle.dumps(generator.getstate())
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state())
    return pickle.dumps(generator.bit_generator.state)


def restore(generators: Generators, states: States) -> None:
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif hasattr(generator, "setstate"):
            generator.setstate(pickle.loads(state))
        elif hasattr(generator, "set_state"):
            generator.set_state(pickle.loads(state))
        else:
            generator.bit_generator.state = pickle.loads(state)


class Draws:
    """Notes the random states that a pass over some data finds, so that it can be repeated.

    A sampler or an iterable data set may draw from a generator that dropout uses too. So a state
    is noted whenever the pass uses a generator that something else has moved since its last use.
    """

    def __init__(self, generators: Generators, log: dict[Any, States]) -> None:
        self.log = log
        self.repeating = False
        self._generators = generators
        self._left_at: States = {}

    def draw(self, key: Any, action: Callable[[], _Result]) -> _Result:
        if self.repeating:
            restore(self._generators, self.log.get(key, {}))
            return action()
        if len(self.log) >= _MAX_LOGGED_DRAWS:
            return action()
        before = states_of(self._generators)
        result = action()
        for name, after in states_of(self._generators).items():
            if after != before[name]:
                if before[name] != self._left_at.get(name):
                    self.log.setdefault(key, {})[name] = before[name]
                self._left_at[name] = after
        return result

    @property
    def overflowed(self) -> bool:
        return len(self.log) >= _MAX_LOGGED_DRAWS
