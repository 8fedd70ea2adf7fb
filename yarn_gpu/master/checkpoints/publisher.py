"""Turns the workers' uploads into a checkpoint, and prunes. Calls block, and come one at a time."""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from yarn_gpu.base.system import REAL_SYSTEM, System
from yarn_gpu.master.checkpoints.retention import Retention
from yarn_gpu.spec import CheckpointPolicy
from yarn_gpu.storage.checkpoints import files
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.checkpoints.shards import find_shards, shape_of
from yarn_gpu.storage.entries import (
    CHECKPOINT,
    DamagedError,
    Entry,
    Kind,
    is_within,
    merge,
    printable,
)
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.listings import Listings
from yarn_gpu.storage.records import SPARE_CLAIMS, Records, SupersededError
from yarn_gpu.storage.store import Opener, open_store
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, Progress
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import SaveId, SavePart

_log = logging.getLogger(__name__)
# Each move costs several round trips, and a large gang uploads thousands of files.
_MOVE_THREADS = 8


class UncertainError(Exception):
    """A manifest may or may not have been written, so this master can publish no more."""


class Publisher:
    """Merges the workers' uploads into a checkpoint, records its manifest, and prunes old ones."""

    def __init__(
        self,
        task: Task,
        policy: CheckpointPolicy,
        opener: Opener,
        open_once: Opener = open_store,
        system: System = REAL_SYSTEM,
    ) -> None:
        """The stores of `opener` retry during an outage. Those of `open_once` do not."""
        self._open_once = open_once
        self._system = system
        self._task = task
        self._policy = policy
        self._records = Records(opener(task.folder))
        self._layout = CheckpointLayout(task, opener)
        self._listings = Listings(opener(task.folder))
        self._number = 0
        self._kept: dict[int, Checkpoint] = {}

    def claim(self) -> list[Checkpoint]:
        """Shut out earlier masters. Returns the checkpoints to resume from, newest first."""
        self._number, self._kept = self._records.claim(self._task.allocation, self._task.silence_s)
        if self._number > SPARE_CLAIMS:
            # Neither the start nor a store's outage should make the gang wait for this.
            folder = JobFolder(self._task.folder, self._open_once(self._task.folder))
            prune = functools.partial(folder.prune_claims, self._number, set(self._kept))
            self._system.start_thread(prune)
        self._retention = Retention(self._task, self._policy, self._kept.values())
        history = self.reopen()
        self._layout.check_writable()
        return history

    @property
    def record_numbers(self) -> dict[str, int]:
        return {checkpoint.name: number for number, checkpoint in self._kept.items()}

    def reopen(self) -> list[Checkpoint]:
        """Prepare for another attempt. The allocation's claim still holds for it."""
        self.tidy()
        return self._retention.history(self._kept.values())

    def tidy(self) -> None:
        try:
            self._layout.remove_failed_moves(self._is_superseded)
            self._layout.remove_partial()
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
        """Returns None if the save has no file. With no parts, it only removes a failed save."""
        # A damaged checkpoint does not count toward `keep`. Its data stays for its owner to see.
        self._kept = {n: kept for n, kept in self._kept.items() if kept.name not in damaged}
        staging = self._layout.staging(save)
        try:
            if not parts:
                return None
            self._layout.remove_failed_moves(self._is_superseded)
            checkpoint = self._describe(save, parts, attempt)
            self._retention.label(checkpoint, logged)
            self._gather(staging, parts, checkpoint)
            has_files = bool(checkpoint.files or checkpoint.links_and_folders)
            if not (has_files or (save.capture and checkpoint.listings)):
                return None
            self._check_present(f"{staging}/0", checkpoint)
            name = f"save-{self._number + 1}" if save.capture else f"step-{save.step}"
            taken = {*damaged, *(kept.name for kept in self._kept.values())}
            self._records.check_claim(self._task.allocation)
            checkpoint.name, checkpoint.place = self._layout.move_into_place(
                f"{staging}/0", name, taken
            )
            # A retried move assumes that a folder of that name is its own. That is certain only if
            # no later master has run, and only then may `_commit` remove the folder.
            self._records.check_claim(self._task.allocation)
            self._commit(checkpoint)
            return checkpoint
        finally:
            try:
                self._layout.remove_failed_moves(self._is_superseded)
                # A job with nothing to store must not wait for a store that takes no writes.
                if parts or self._layout.store.names(staging):
                    self._layout.store.remove(staging)
            except OSError as error:
                _log.warning("A save's uploads are left for later: %s", error)

    def _is_superseded(self) -> bool:
        try:
            self._records.check_claim(self._task.allocation)
        except SupersededError:
            return True
        return False

    def _describe(self, save: SaveId, parts: Sequence[SavePart], attempt: int) -> Checkpoint:
        """The checkpoint's manifest, as yet without its files."""
        checkpoint = Checkpoint(
            attempt=attempt,
            step=None if save.capture else save.step,
            workers=len(parts),
            worker_roles=[slot.role for slot in self._task.slots if slot.role],
            gang_shape=shape_of(self._task),
            snapshot_id=self._task.snapshot_id,
            only_logs_changed=save.capture and not any(part.state_changed for part in parts),
            listings=[part.listing for part in parts if part.HasField("listing")],
            left_out=sorted({path for part in parts for path in part.left_out}),
            size_bytes=sum(part.listing_bytes for part in parts),
        )
        checkpoint.create_time.GetCurrentTime()
        for part in reversed(parts):
            checkpoint.metrics.update(part.metrics)
            checkpoint.batch_orders = part.batch_orders or checkpoint.batch_orders
        return checkpoint

    def _gather(self, staging: str, parts: Sequence[SavePart], checkpoint: Checkpoint) -> None:
        """Add the workers' files to the checkpoint, and move their uploads into one folder."""
        left_out = set(map(os.fsdecode, checkpoint.left_out))
        # Until it is moved, an upload's path begins with its worker's folder.
        by_worker = {
            worker: [
                replace(entry, stored_path=f"{worker}/{entry.stored_path}")
                for entry in map(files.from_message, part.files)
                if not is_within(f"{CHECKPOINT}/{entry.path}", left_out)
            ]
            for worker, part in enumerate(parts)
        }
        merged = [entry for entry in merge(by_worker) if entry.kind != Kind.REMOVED]
        if len(merged) > files.MAX_FILES:
            raise OSError(f"a checkpoint may have {files.MAX_FILES:,} files and folders")
        shown = files.side_by_side(merged)
        shards = find_shards(by_worker, merged, len(self._task.slots))
        earlier = self._earlier_content({entry.sha256 for entry in merged if entry.place})
        paths, moves, digest = {entry.path for entry in shown}, {}, hashlib.sha256()
        for saved, entry in zip(merged, shown, strict=True):
            if entry.kind != Kind.FILE:
                entry = replace(entry, stored_path="", place="")
            elif not entry.place:
                name = entry.stored_path.partition("/")[2]
                if entry.offset is None:
                    name = files.stored_name(entry.path, self._layout.store.url, paths)
                moves[entry.stored_path] = f"0/{name}"
                entry = replace(entry, stored_path=name)
            elif same := earlier.get(entry.sha256):
                entry = replace(
                    entry, place=same.place, stored_path=same.stored_path, offset=same.offset
                )
            else:
                raise OSError(f"{printable(entry.path)} was not uploaded")
            files.add_entry(checkpoint, entry, saved.path, shards.get(saved.path, ()))
            checkpoint.size_bytes += entry.size_bytes
            if entry.kind == Kind.FILE:
                digest.update(os.fsencode(f"{entry.sha256}  {entry.path}\n"))
        digest.update("".join(part.listing_sha256 for part in parts).encode())
        checkpoint.sha256 = digest.hexdigest()
        self._move_uploads(staging, parts, moves)

    def _move_uploads(self, staging: str, parts: Sequence[SavePart], moves: dict[str, str]) -> None:
        # Worker 0 may have uploaded a file of a save that another worker had not finished.
        for entry in map(files.from_message, parts[0].files):
            was_uploaded = entry.kind == Kind.FILE and not entry.place
            if was_uploaded and f"0/{entry.stored_path}" not in moves:
                self._layout.store.remove(f"{staging}/0/{entry.stored_path}")
        paths = [
            (f"{staging}/{old}", f"{staging}/{new}") for old, new in moves.items() if old != new
        ]
        with self._system.thread_pool(_MOVE_THREADS) as pool:
            list(pool.map(lambda each: self._layout.store.move(*each), paths))

    def _earlier_content(self, checksums: set[str]) -> dict[str, Entry]:
        """Where the kept checkpoints have this content, which workers did not upload again."""
        content: dict[str, Entry] = {}
        for checkpoint in self._kept.values():
            if checksums <= content.keys():
                break
            with contextlib.suppress(DamagedError):
                content = {entry.sha256: entry for entry in files.entries_of(checkpoint)} | content
        return content

    def _check_present(self, staged: str, checkpoint: Checkpoint) -> None:
        """Check that the uploads are here, since a worker's path may be local to its node."""
        listed = functools.cache(lambda folder: set(self._layout.store.names(f"{staged}/{folder}")))
        for file in checkpoint.files:
            folder, _, name = (file.stored_path or file.path).rpartition("/")
            if not file.stored_place and name not in listed(folder):
                where = self._layout.store.url
                raise OSError(f"{file.path} is not in {where}. Do all nodes share that folder?")

    def _commit(self, checkpoint: Checkpoint) -> None:
        number = self._number + 1
        candidates = {number: checkpoint, **self._kept}
        kept = self._retention.to_keep(candidates)
        try:
            self._write_manifest(number, checkpoint, kept)
            # If this fails the files stay, since a later checkpoint may refer to them by now.
            self._records.check_published(number)
        except OSError as error:
            raise UncertainError(f"a manifest could not be written: {error}") from error
        self._number, self._kept = number, kept
        dropped = {key: candidate for key, candidate in candidates.items() if key not in kept}
        try:
            self._layout.prune(dropped.values(), kept.values())
            self._listings.prune(dropped.values(), kept.values())
            self._records.prune(dropped)
        except OSError as error:
            _log.warning("Old checkpoints could not be removed: %s", error)

    def _write_manifest(self, number: int, checkpoint: Checkpoint, kept: Collection[int]) -> None:
        try:
            self._records.publish(number, self._task.allocation, checkpoint, kept)
        except SupersededError:
            with contextlib.suppress(OSError):
                # Otherwise a first try may have counted, and later checkpoints may use its files.
                if self._records.is_last(number):
                    # This is not retried, since by then the later master could have taken the name.
                    self._open_once(checkpoint.place).remove("")
            raise
