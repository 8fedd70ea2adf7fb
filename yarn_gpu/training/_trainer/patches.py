"""Changes to a Trainer and its parts that last only for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ContextManager


@contextlib.contextmanager
def changed(target: Any, **values: Any) -> Iterator[None]:
    """Sets attributes on the object itself, where they hide its class's methods."""
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def wrapped(target: Any, **wrappers: Callable[..., Any]) -> ContextManager[None]:
    """Each wrapper is called in place of the method of that name, with that method first."""
    return changed(
        target,
        **{name: functools.partial(each, getattr(target, name)) for name, each in wrappers.items()},
    )
