"""Keeps the files of Lightning's own ModelCheckpoint callbacks across attempts and workers.

They go into each of the job's checkpoints as hard links, since the working folder's copy may not
be stored in time. A sharded strategy's "file" is a folder, of which each worker has a part.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch

from yarn_gpu.training._lightning.folders import Place, place_of
from yarn_gpu.training._lightning.internals import callbacks_of
from yarn_gpu.training._patches import wrapped

_FOLDER = "model-checkpoints"
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_CHUNK_BYTES = 64 << 20


class BestModels:
    """Saves, restores and shares the files and the states of the ModelCheckpoint callbacks."""

    def __init__(self, trainer: Any, still_working: Callable[[], None]) -> None:
        self._trainer = trainer
        self._still_working = still_working

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks():
                stack.enter_context(wrapped(callback, _save_checkpoint=self._write))
                stack.enter_context(wrapped(callback, _remove_checkpoint=self._delete))
            yield

    @contextlib.contextmanager
    def loading(self, folder: Path, saved: dict[str, Any], *, same_job: bool) -> Iterator[None]:
        """Within the block, the callbacks' states and files move to their present folders."""
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks():
                key = _key(callback)
                load = functools.partial(
                    self._load, callback, folder / _FOLDER / key, saved.get(key), same_job
                )
                stack.enter_context(wrapped(callback, load_state_dict=load))
            yield

    def state(self) -> dict[str, Any]:
        return {
            _key(callback): {
                "place": tuple(place_of(callback.dirpath) or ()),
                "step": callback._last_global_step_saved,
                "has_saved": bool(getattr(callback, "_last_checkpoint_saved", "")),
            }
            for callback in self._callbacks()
        }

    def store(self, folder: Path) -> None:
        if self._trainer.local_rank == 0:
            for callback in self._callbacks():
                for path in _kept(callback):
                    if path.is_dir() or (path.exists() and self._trainer.is_global_zero):
                        relative = path.relative_to(callback.dirpath)
                        _link(path, folder / _FOLDER / _key(callback) / relative)

    def share(self) -> None:
        """Give every worker the files, so that each rank can load the best model after `fit`."""
        trainer = self._trainer
        if trainer.num_nodes == 1:
            return
        sending = [
            file
            for callback in self._callbacks()
            for path in _kept(callback)
            if place_of(path) and trainer.local_rank == 0
            for file in ([path] if not path.is_dir() else sorted(path.rglob("*")))
            if file.is_file() and (path.is_dir() or trainer.is_global_zero)
        ]
        lists: list[Any] = [None] * trainer.world_size
        torch.distributed.all_gather_object(lists, [place_of(file) for file in sending])
        senders: dict[Place, int] = {}
        for rank, places in enumerate(lists):
            senders.update({place: rank for place in places if place not in senders})
        for place, rank in senders.items():
            self._send(Path(place.here() or ""), rank)
        trainer.strategy.barrier()

    def _send(self, file: Path, sender: int) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        sends = trainer.global_rank == sender
        size, changed_ns = stamp = strategy.broadcast(_stamp(file), sender)
        receives = trainer.local_rank == 0 and _stamp(file) != stamp
        if not strategy.reduce_boolean_decision(receives, all=False):
            return
        draft = _draft(file) if receives else Path(os.devnull)
        with (file if sends else draft).open("rb" if sends else "wb") as stream:
            for _ in range(0, size, _CHUNK_BYTES):
                chunk = strategy.broadcast(stream.read(_CHUNK_BYTES) if sends else None, sender)
                if receives:
                    stream.write(chunk)
                self._still_working()
        if receives:
            os.utime(draft, ns=(changed_ns, changed_ns))
            draft.replace(file)

    def _callbacks(self) -> list[Any]:
        callbacks = callbacks_of(self._trainer, "callbacks.ModelCheckpoint")
        return [callback for callback in callbacks if "://" not in str(callback.dirpath)]

    def _write(self, save: Callable[..., None], trainer: Any, filepath: str, **more: Any) -> None:
        """Remove the old file before a callback writes its new one.

        Writing in place would change a checkpoint that is linked to the old file, and would leave
        other workers with an old copy.
        """
        if trainer.local_rank == 0 and (place_of(filepath) or _is_linked(Path(filepath))):
            _remove(Path(filepath))
        trainer.strategy.barrier()
        save(trainer, filepath, **more)

    def _delete(
        self, remove: Callable[..., None], trainer: Any, filepath: str, **more: Any
    ) -> None:
        remove(trainer, filepath, **more)
        if trainer.local_rank == 0 and not trainer.is_global_zero and place_of(filepath):
            _remove(Path(filepath))

    def _load(
        self,
        callback: Any,
        stored: Path,
        saved: dict[str, Any] | None,
        same_job: bool,
        load: Callable[[dict[str, Any]], None],
        state: dict[str, Any],
    ) -> None:
        old, new = Path(state.get("dirpath") or ""), Path(callback.dirpath)
        if not same_job or (saved is None and old != new):
            # The files are not here, and a score without its file would keep any from being saved.
            return

        def moved(path: str) -> str:
            return str(new / Path(path).relative_to(old)) if old in Path(path).parents else path

        state = {**state, **{key: moved(state[key]) for key in _PATHS if key in state}}
        state["best_k_models"] = {moved(k): v for k, v in state["best_k_models"].items()}
        load({**state, "dirpath": callback.dirpath})
        if saved is None:
            return
        callback.current_score = state.get("current_score")
        callback._last_global_step_saved = saved["step"]
        if saved["has_saved"]:
            callback._last_checkpoint_saved = callback.last_model_path or callback.best_model_path
        if self._trainer.local_rank == 0:
            restored = Place(*saved["place"]).here() if saved["place"] else None
            _put_back(callback, stored, Path(restored or new))


def _put_back(callback: Any, stored: Path, restored: Path) -> None:
    """`restored` is the callback's old folder, as it came back with the working folder."""
    folder = Path(callback.dirpath)
    for path in _known(callback):
        relative = path.relative_to(folder)
        if restored != folder and (restored / relative).exists() and place_of(path):
            _link(restored / relative, path)
            _remove(restored / relative)
        # A folder that outlives the attempt may be shared, so nothing in it is replaced.
        if (stored / relative).exists() and (place_of(path) or not path.exists()):
            _link(stored / relative, path)


def _key(callback: Any) -> str:
    return f"{zlib.crc32(callback.state_key.encode()):08x}"


def _known(callback: Any) -> list[Path]:
    paths = {callback.best_model_path, callback.last_model_path, *callback.best_k_models}
    return [Path(path) for path in sorted(paths) if Path(callback.dirpath) in Path(path).parents]


def _kept(callback: Any) -> list[Path]:
    """A callback that keeps all its files would make each checkpoint larger than the last."""
    needed = (Path(callback.best_model_path), Path(callback.last_model_path))
    return [path for path in _known(callback) if callback.save_top_k > 0 or path in needed]


def _link(source: Path, target: Path) -> None:
    if source.is_dir():
        for part in source.iterdir():
            _link(part, target / part.name)
    elif not (target.exists() and target.samefile(source)):
        draft = _draft(target)
        try:
            os.link(source.resolve(), draft)
        except OSError:
            # The two are on different file systems.
            shutil.copy2(source, draft)
        draft.replace(target)


def _draft(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file.with_name(f".{uuid.uuid4().hex}")


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None


def _is_linked(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    with contextlib.suppress(FileNotFoundError):
        return any(file.is_file() and file.stat().st_nlink > 1 for file in files)
    return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
