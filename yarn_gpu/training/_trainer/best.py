"""Keeps the Trainer's best checkpoint across attempts, and across workers that share no folders."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as distributed

from yarn_gpu.training._calls import Call, link_tree
from yarn_gpu.training._patches import replaced

_FOLDER = "best"
# Loading the best model reads none of these, and the optimizer is twice the model's size.
_UNNEEDED = ("optimizer", "rng_state")
_CHUNK_BYTES = 64 << 20


class _FolderView(NamedTuple):
    """What one rank finds in its copy of a folder."""

    # The same for ranks that share the adapter's folder.
    location: tuple[str, str]
    # From a relative path to its time and size.
    files: dict[str, tuple[int, int]]


class BestModel:
    """Saves and loads the Trainer's best model. Every rank must call each method together."""

    def __init__(self, trainer: Any, call: Call) -> None:
        self._trainer = trainer
        self._call = call
        self._rank: int = trainer.args.process_index
        self._root = call.scratch
        # The best checkpoint's name, and this rank's share of its files.
        self._kept: tuple[str, Path | None] = ("", None)

    def restore(self, folder: Path) -> bool:
        """Point the Trainer at the best checkpoint that was saved in `folder`, if there is one."""
        saved = next((folder / _FOLDER).glob("*"), None)
        if saved is None:
            return False
        self._kept = (saved.name, saved if self._rank == 0 else None)
        # A later call may have saved other weights under that name in the output folder.
        best = saved if self._call.superseded else Path(self._trainer.args.output_dir, saved.name)
        if best != saved and self._trainer.args.local_process_index == 0:
            for name in _files(saved):
                if not (best / name).is_file() or not filecmp.cmp(saved / name, best / name):
                    _copy(saved / name, best / name)
        self._trainer.accelerator.wait_for_everyone()
        self._trainer.state.best_model_checkpoint = str(best)
        return True

    def save(self, folder: Path) -> None:
        best = self.agree()
        if best is None:
            return
        if best.name != self._kept[0]:
            # A copy, since the Trainer may write over its own files while they are being stored.
            copy = self._root / f"best-{self._rank}"
            shutil.rmtree(copy, ignore_errors=True)
            copy.mkdir(parents=True)
            for name, owner in _owners(self._views(best)).items():
                if owner == self._rank:
                    _copy(best / name, copy / name)
            self._kept = (best.name, copy)
        if self._kept[1]:
            link_tree(self._kept[1], folder / _FOLDER / best.name)

    def agree(self) -> Path | None:
        """Give every rank the best checkpoint of rank 0, since others may not see its folder."""
        state = self._trainer.state
        own = state.best_model_checkpoint
        name = self._gather(Path(own).name if own else None)[0]
        if name and (own is None or Path(own).name != name):
            state.best_model_checkpoint = os.path.join(self._trainer.args.output_dir, name)
        return Path(state.best_model_checkpoint) if name else None

    def load(self, load_best_model: Callable[[], None]) -> None:
        """Load the best model on every rank. The Trainer skips ranks that cannot see its files."""
        best = Path(self._trainer.state.best_model_checkpoint)
        views = self._views(best)
        if all(each.files == views[0].files for each in views):
            load_best_model()
            return
        locations = [each.location for each in views]
        writes = locations.index(locations[self._rank]) == self._rank
        whole = self._root / "whole" / best.name
        for name, owner in _owners(views).items():
            if writes:
                (whole / name).parent.mkdir(parents=True, exist_ok=True)
            self._send(best / name, owner, whole / name if writes else None)
        self._trainer.accelerator.wait_for_everyone()
        with replaced(self._trainer.state, best_model_checkpoint=str(whole)):
            load_best_model()
        self._trainer.accelerator.wait_for_everyone()
        if writes:
            shutil.rmtree(whole)

    def _send(self, source: Path, owner: int, target: Path | None) -> None:
        with contextlib.ExitStack() as files:
            reading = files.enter_context(source.open("rb")) if owner == self._rank else None
            writing = files.enter_context(target.open("wb")) if target else None
            while True:
                chunk = [reading.read(_CHUNK_BYTES) if reading else b""]
                distributed.broadcast_object_list(chunk, src=owner)
                if not chunk[0]:
                    return
                if writing:
                    writing.write(chunk[0])

    def _views(self, folder: Path) -> list[_FolderView]:
        # Rank 0 may still be writing.
        self._trainer.accelerator.wait_for_everyone()
        stats = {name: (folder / name).stat() for name in _files(folder)}
        files = {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}
        return self._gather(_FolderView((socket.gethostname(), str(self._root)), files))

    def _gather(self, own: Any) -> list[Any]:
        if not (distributed.is_available() and distributed.is_initialized()):
            return [own]
        everyone = [None] * distributed.get_world_size()
        distributed.all_gather_object(everyone, own)
        return everyone


def _owners(views: list[_FolderView]) -> dict[str, int]:
    """Which rank has the newest copy of each file. An older one is from an earlier attempt."""
    owners: dict[str, int] = {}
    for rank, view in enumerate(views):
        for name, facts in view.files.items():
            if name not in owners or facts > views[owners[name]].files[name]:
                owners[name] = rank
    return dict(sorted(owners.items()))


def _files(folder: Path) -> list[str]:
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return [name for name in names if not name.startswith(_UNNEEDED)]


def _copy(source: Path, target: Path) -> None:
    """Copy the file in one step, since workers that share the folder all copy into it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}-{socket.gethostname()}-{os.getpid()}")
    shutil.copy2(source, draft)
    draft.replace(target)
