"""Lets ranks that share no folders use the paths that Lightning takes from rank 0."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

# The script may leave its working folder later.
_WORKING_FOLDER = os.getcwd()
_VARIABLES = ("YARN_GPU_OUTPUT_DIR", "YARN_GPU_CHECKPOINT_DIR", "YARN_GPU_RESUME_FROM")
# The save that is being written.
_saving: dict[str, str] = {}


class Place(NamedTuple):
    """A path within one of the folders that each worker, and each attempt, has for itself."""

    folder: str
    relative: str
    # Whether it was spelled with its links resolved, as ModelCheckpoint does.
    resolved: bool

    def here(self) -> str | None:
        root = _folders().get(self.folder)
        if root is None:
            return None
        return str(Path(os.path.realpath(root) if self.resolved else root, self.relative))


def place_of(path: str | PurePath) -> Place | None:
    for name, root in _folders().items():
        for resolved, spelling in ((False, root), (True, os.path.realpath(root))):
            with contextlib.suppress(ValueError):
                return Place(name, str(PurePath(path).relative_to(spelling)), resolved)
    return None


def _folders() -> dict[str, str]:
    named = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    return {**_saving, **named, "work": _WORKING_FOLDER}


@contextlib.contextmanager
def saving_into(folder: Path) -> Iterator[None]:
    _saving["save"] = str(folder)
    try:
        yield
    finally:
        _saving.clear()


def localize_paths(strategy: Any) -> None:
    """Make a path that is broadcast arrive as the same place in the receiver's own folders.

    Sharded strategies and ModelCheckpoint broadcast their paths. This lasts beyond `fit`, for
    `trainer.test(ckpt_path="best")`.
    """
    if getattr(strategy, "num_nodes", 1) > 1:
        strategy.broadcast = functools.partial(_broadcast, strategy)


def _broadcast(strategy: Any, obj: Any, src: int = 0) -> Any:
    is_path = isinstance(obj, (str, PurePath)) and os.path.isabs(obj)
    place = place_of(obj) if is_path else None
    obj, place = type(strategy).broadcast(strategy, (obj, place), src)
    here = place.here() if place and strategy.global_rank != src else None
    return obj if here is None else type(obj)(here)
