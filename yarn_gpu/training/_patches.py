"""Changes to a framework's objects that last only within a block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ContextManager


@contextlib.contextmanager
def replaced(owner: Any, /, **values: Any) -> Iterator[None]:
    """Set attributes on the object itself, where they hide its class's methods."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


def wrapped(owner: Any, /, **wrappers: Callable[..., Any]) -> ContextManager[None]:
    """Each wrapper is called in place of the method of that name, with that method first."""
    return replaced(
        owner,
        **{name: functools.partial(each, getattr(owner, name)) for name, each in wrappers.items()},
    )
