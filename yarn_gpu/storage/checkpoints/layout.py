"""Where one job's checkpoints lie. Other jobs, and unrelated files, may share the folder.

A checkpoint's place is the URL of its own folder.
"""

import contextlib
import functools
import math
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator

from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import BestCheckpoint
from yarn_gpu.storage.checkpoints.files import OUR_PREFIX, locations, versions
from yarn_gpu.storage.entries import checked_path
from yarn_gpu.storage.store import Opener, OutageError, Store, cause_of, open_store
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import SaveId


def move_to_free_name(
    store: Store,
    staged: str,
    name: str,
    taken: Collection[str] = (),
    on_doubt: Callable[[str], None] = lambda _version: None,
) -> str:
    """Move `staged` to the first free version of `name`, and return that.

    If the move fails it may have been made all the same, so `on_doubt` is given its target.
    """
    for version in versions(name):
        if version not in taken:
            try:
                store.move(staged, version)
                break
            except FileExistsError:
                continue
            except OSError:
                on_doubt(version)
                raise
    return version


def best_of(checkpoints: Iterable[Checkpoint], best: BestCheckpoint | None) -> Checkpoint | None:
    """The checkpoint with the best finite value. Given newest first, the oldest wins a tie."""
    if best is None:
        return None
    sign = 1 if best.direction == "min" else -1
    scored = [c for c in checkpoints if math.isfinite(c.metrics.get(best.metric, math.nan))]
    return min(reversed(scored), key=lambda c: sign * c.metrics[best.metric], default=None)


class CheckpointLayout:
    """Names, stages and removes the folders of one job's checkpoints."""

    def __init__(self, task: Task, opener: Opener = open_store) -> None:
        self._open = opener
        self._root = task.spec.checkpoint.dir.rstrip("/") or f"{task.folder}/checkpoints"
        self.store = opener(self._root)
        self._partial = f".partial-{task.job_id}-"
        self._allocation = task.allocation
        self._is_chosen = bool(task.spec.checkpoint.dir)
        self._probes = f"{self._partial}{self._allocation}-probes"
        # An empty file in each of our places. A folder without it is never removed.
        self._mark = f"{OUR_PREFIX}{task.job_id}"
        # By staged folder, the name that a failed move may have given it.
        self._in_doubt: dict[str, str] = {}

    def check_writable(self) -> None:
        """The master tries the job's `checkpoint.dir`, so that no work is done in vain."""
        if self._is_chosen:
            with self._explained():
                self.store.create(f"{self._probes}/master", b"\n")

    def check_shared(self, worker: int) -> None:
        """Each worker tries a `checkpoint.dir` that is a path, since nodes may not share it."""
        if not self._is_chosen or "://" in self._root:
            return
        with self._explained():
            try:
                self.store.read(f"{self._probes}/master")
            except FileNotFoundError:
                raise OSError("this node and the master's node do not share it") from None
            self.store.create(f"{self._probes}/worker-{worker}", b"\n")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OutageError:
            raise
        except OSError as error:
            raise BadInputError(
                f"checkpoint.dir: {self._root} cannot be written: {cause_of(error)}. Name a folder "
                "that the job can write from every node, or leave `dir` out."
            ) from error

    def staging(self, save: SaveId) -> str:
        """Where a save's files gather, in a folder for each worker, until it is published."""
        kind = "capture" if save.capture else "step"
        return f"{self._partial}{self._allocation}-{kind}-{save.step}-{save.repeat}"

    def new_staging(self) -> str:
        return f"{self._partial}{self._allocation}-{uuid.uuid4().hex}"

    def move_into_place(
        self, staged: str, name: str, taken: Collection[str] = ()
    ) -> tuple[str, str]:
        """Give a staged folder the first free version of `name`. Returns that and its place."""
        self.store.create(f"{staged}/{self._mark}", b"")
        on_doubt = functools.partial(self._in_doubt.__setitem__, staged)
        version = move_to_free_name(self.store, staged, checked_path(name), taken, on_doubt)
        return version, f"{self._root}/{version}"

    def remove_failed_moves(self, is_superseded: Callable[[], bool]) -> None:
        """Remove what a failed move has moved after all. Call it before removing its source."""
        for staged, version in list(self._in_doubt.items()):
            # The order matters: a later master may have removed one, and saved as the other.
            moved = not self.store.names(staged) and self._mark in self.store.names(version)
            if moved and not is_superseded():
                self.store.remove(version)
            self._in_doubt.pop(staged, None)

    def remove_partial(self) -> None:
        """Remove what this allocation and earlier ones left unfinished, but not a later one's."""
        for name in self.store.names(""):
            if name.startswith(self._partial):
                allocation = name.removeprefix(self._partial).partition("-")[0]
                if allocation.isdecimal() and int(allocation) <= self._allocation:
                    self.store.remove(name)

    def prune(self, dropped: Collection[Checkpoint], kept: Collection[Checkpoint]) -> None:
        """Remove the data of `dropped`, except content that a kept checkpoint refers to."""
        if not dropped:
            return
        needed = locations(kept)
        unneeded = locations(dropped) - needed
        for place in sorted({c.place for c in dropped} | {place for place, _ in unneeded}):
            store = self._open(place)
            if not place or self._mark not in store.names(""):
                continue
            if any(place == other for other, _ in needed):
                for path in (path for other, path in unneeded if other == place):
                    store.remove(path)
            elif all(place != checkpoint.place for checkpoint in kept):
                store.remove("")
