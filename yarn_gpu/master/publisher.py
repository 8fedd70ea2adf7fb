"""Turns the workers' uploads into a checkpoint, and prunes. Calls block, and come one at a time."""

import functools
import hashlib
import logging
import time
from collections.abc import Collection, Sequence

from yarn_gpu.master.merging import Merged, merge
from yarn_gpu.master.retention import Retention
from yarn_gpu.spec import CheckpointPolicy
from yarn_gpu.storage.checkpoint_files import location
from yarn_gpu.storage.checkpoint_places import Places
from yarn_gpu.storage.records import Records, SupersededError
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, Progress
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import SaveId, SavePart

_log = logging.getLogger(__name__)
_MANIFEST_TRIES = 5
# A manifest has to fit in one message.
_MAX_FILES = 30_000


class UncertainError(Exception):
    """A manifest may or may not have been written, so this master can publish no more."""


class Publisher:
    def __init__(self, task: Task, policy: CheckpointPolicy, records: Records) -> None:
        self._task = task
        self._allocation = task.allocation
        self._policy = policy
        self._records = records
        self._places = Places(task)
        self._number = 0
        self._kept: dict[int, Checkpoint] = {}

    def claim(self) -> list[Checkpoint]:
        """The checkpoints to resume from, newest first."""
        self._number, self._kept = self._records.claim(self._allocation)
        self._retention = Retention(self._task, self._policy, self._kept.values())
        return self.reopen()

    def reopen(self) -> list[Checkpoint]:
        """The claim holds for every attempt of the allocation."""
        self.tidy()
        return self._retention.history(self._kept.values())

    def tidy(self) -> None:
        try:
            self._places.remove_unsettled(self._is_superseded)
            self._places.remove_partial()
        except OSError as error:
            _log.warning("Partial checkpoints could not be removed: %s", error)

    def publish(
        self,
        save: SaveId,
        parts: Sequence[SavePart],
        attempt: int,
        damaged: Collection[str],
        logged: Progress | None = None,
    ) -> Checkpoint | None:
        """None if there is nothing new. With no parts, it only clears away a save that failed."""
        # A damaged checkpoint takes no kept one's turn. Its data stays, for its owner to look at.
        self._kept = {n: kept for n, kept in self._kept.items() if kept.name not in damaged}
        staging = self._places.staging(save)
        try:
            self._places.remove_unsettled(self._is_superseded)
            merged = merge(parts)
            checkpoint = self._describe(save, parts, merged, attempt)
            self._retention.label(checkpoint, logged)
            last = next(iter(self._retention.history(self._kept.values())), Checkpoint())
            if not merged or (save.capture and checkpoint.sha256 == last.sha256):
                return None
            if len(merged) > _MAX_FILES:
                raise OSError(f"a checkpoint may have {_MAX_FILES} files. Pack them first")
            self._gather(staging, merged, checkpoint, last)
            self._check_present(f"{staging}/0", checkpoint)
            name = f"save-{self._number + 1}" if save.capture else f"step-{save.step}"
            taken = {*damaged, *(kept.name for kept in self._kept.values())}
            checkpoint.name, checkpoint.place = self._places.settle(f"{staging}/0", name, taken)
            self._commit(checkpoint)
            return checkpoint
        finally:
            self._places.remove_unsettled(self._is_superseded)
            self._places.store.remove(staging)

    def _is_superseded(self) -> bool:
        try:
            self._records.check_claim(self._allocation)
        except SupersededError:
            return True
        return False

    def _describe(
        self, save: SaveId, parts: Sequence[SavePart], merged: dict[str, Merged], attempt: int
    ) -> Checkpoint:
        checkpoint = Checkpoint(attempt=attempt, step=None if save.capture else save.step)
        checkpoint.create_time.GetCurrentTime()
        for part in reversed(parts):
            checkpoint.metrics.update(part.metrics)
        digest = hashlib.sha256()
        for path, (_, file) in merged.items():
            checkpoint.files.append(file)
            checkpoint.files[-1].path = path
            checkpoint.size_bytes += file.size_bytes
            digest.update(f"{file.sha256}  {path}\n".encode())
        checkpoint.sha256 = digest.hexdigest()
        return checkpoint

    def _gather(
        self, staging: str, merged: dict[str, Merged], checkpoint: Checkpoint, last: Checkpoint
    ) -> None:
        """Into worker 0's folder. A capture uploads no content that the last checkpoint has."""
        stored = {file.sha256: location(last, file) for file in last.files}
        for file in checkpoint.files:
            worker, source = merged[file.path]
            if source.stored_place:
                if file.sha256 not in stored:
                    raise OSError(f"{file.path} was not uploaded")
                file.stored_place, file.stored_path = stored[file.sha256]
            elif (worker, source.path) != (0, file.path):
                self._places.store.move(
                    f"{staging}/{worker}/{source.path}", f"{staging}/0/{file.path}"
                )

    def _check_present(self, staged: str, checkpoint: Checkpoint) -> None:
        """A worker's upload also succeeds into a path that only its own node can see."""
        listed = functools.cache(lambda folder: set(self._places.store.names(f"{staged}/{folder}")))
        for file in checkpoint.files:
            folder, _, name = file.path.rpartition("/")
            if not file.stored_place and name not in listed(folder):
                where = self._places.store.url
                raise OSError(f"{file.path} is not in {where}. Do all nodes share that folder?")

    def _commit(self, checkpoint: Checkpoint) -> None:
        number = self._number + 1
        candidates = {number: checkpoint, **self._kept}
        kept = self._retention.to_keep(candidates)
        for tries_left in reversed(range(_MANIFEST_TRIES)):
            try:
                self._records.publish(number, self._allocation, checkpoint, kept)
                break
            except SupersededError:
                self._places.store.remove(checkpoint.name)
                raise
            except OSError as error:
                if not tries_left:
                    raise UncertainError(f"a manifest could not be written: {error}") from error
                time.sleep(1)
        self._number, self._kept = number, kept
        dropped = [candidate for key, candidate in candidates.items() if key not in kept]
        try:
            self._places.prune(dropped, list(kept.values()))
        except OSError as error:
            _log.warning("Old checkpoints could not be removed: %s", error)
