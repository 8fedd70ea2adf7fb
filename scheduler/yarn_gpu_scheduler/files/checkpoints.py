"""Reads a job's checkpoints, for its owner or for a job that starts from one."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.storage.checkpoints import files
from yarn_gpu.storage.checkpoints.content import CheckpointContent, as_one_folder, read_content
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout, best_of
from yarn_gpu.storage.checkpoints.manifests import lineage, summary
from yarn_gpu.storage.copying import copy_content
from yarn_gpu.storage.downloads import Reader, reading_order
from yarn_gpu.storage.entries import (
    DamagedError,
    Entry,
    Kind,
    Origin,
    checked_path,
    folders_of,
    is_within,
    printable,
)
from yarn_gpu.storage.listings import Header, ListingName, Listings, content_folder
from yarn_gpu.storage.store import Opener, Store
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.stores import Stores

# A download begins with one message that lists its files.
_MAX_MANIFEST_BYTES = 15 << 20
_NewReader = Callable[[], Reader]


class Checkpoints:
    """Finds, downloads and copies checkpoints. Every method but `check_place` blocks."""

    def __init__(self, config: Config, stores: Stores) -> None:
        self._stores = stores
        # A local job has the scheduler's own rights, so it could open any path anyway.
        self._any_path = config.backend == "local"
        self._roots = config.checkpoint_roots

    def check_place(self, place: str, task: Task) -> None:
        """Refuse a path that the operator has not allowed for checkpoints.

        Users write specs and manifests, and must not steer us to the scheduler's own files.
        """
        if self._any_path or "://" in place:
            return
        real = Path(os.path.realpath(place))
        roots = (task.folder, *self._roots)
        if not any("://" not in r and real.is_relative_to(os.path.realpath(r)) for r in roots):
            allowed = ", ".join(self._roots) or "none are set"
            raise YarnGpuError(
                f"{place} is not under the scheduler's checkpoint_roots ({allowed}). "
                "Use an hdfs:// URL for checkpoint.dir, or ask the operator to add the path.",
                reason="PATH_NOT_ALLOWED",
            )

    def kept(self, task: Task) -> dict[int, Checkpoint]:
        return self._stores.folder_of(task).records.kept()

    def best(self, task: Task, kept: Sequence[Checkpoint]) -> Checkpoint | None:
        policy = JobSpec.from_proto(task.spec).checkpoint
        return best_of(lineage(kept), policy.best if policy else None)

    def find(self, task: Task, name: str) -> Checkpoint:
        kept = list(self.kept(task).values())
        found = next((each for each in kept if name in ("", "last", each.name)), None)
        if name == "best":
            found = self.best(task, kept)
        if found is None:
            names = ", ".join(each.name for each in kept[:10])
            advice = f"It has {names}." if kept else "It has saved none."
            if name == "best" and kept:
                advice = "That needs checkpoint.best, and the metric logged before a save."
            message = f"Job {task.job_id} has no checkpoint {name or 'last'!r}. {advice}"
            raise YarnGpuError(message, reason="CHECKPOINT_NOT_FOUND")
        return found

    def open(self, task: Task, name: str) -> CheckpointContent:
        found = self.find(task, name)
        try:
            saved = read_content(found, self._stores.folder_of(task))
            stored = {(e.place, e.stored_path) for e in saved.entries if e.kind == Kind.FILE}
            for place, path in stored:
                self.check_place(f"{place}/{checked_path(path)}", task)
        except DamagedError as error:
            raise damaged(found, error) from None
        return saved

    def as_folder(self, task: Task, name: str) -> list[Entry]:
        """Return the checkpoint's entries under the paths that a download gives them."""
        return as_one_folder(self.open(task, name))

    def download(
        self, task: Task, name: str, paths: Sequence[str] = ()
    ) -> tuple[Checkpoint, Iterator[bytes]]:
        """Return the checkpoint's manifest as one folder, and the content of its files in order.

        With `paths`, both have only those files and folders.
        """
        saved = self.open(task, name)
        manifest = summary(saved.checkpoint)
        entries = sorted(_chosen(as_one_folder(saved), paths, manifest), key=reading_order)
        for entry in entries:
            place = "" if entry.place == manifest.place else entry.place
            files.add_entry(manifest, replace(entry, place=place))
        if manifest.ByteSize() > _MAX_MANIFEST_BYTES:
            # A copy that `--from` made belongs to no attempt.
            advice = "Fetch the outputs of the job that it was copied from."
            if manifest.attempt:
                flags = f"--attempt {manifest.attempt} --download ."
                advice = f"Use `yarn-gpu outputs {task.job_id} {flags}`."
            raise YarnGpuError(
                f"Checkpoint {manifest.name} has too many files for one download. {advice}",
                reason="TOO_MANY_FILES",
            )

        def content() -> Iterator[bytes]:
            # Files are read as the job's owner, who may have written any location into the
            # manifest.
            with contextlib.closing(Reader(self._opener(task), task.folder)) as reader:
                for entry in entries:
                    if entry.kind == Kind.FILE:
                        yield from reader.read(entry)

        return manifest, content()

    def copy_origin(self, task: Task, origin: CheckpointContent) -> None:
        """Copy `origin` into a new job as its first checkpoint, safe from any pruning."""
        folder = self._stores.folder_of(task)
        folder.store.make_folder(0o700)
        reader = functools.partial(Reader, self._opener(task), task.folder)
        places, copy = CheckpointLayout(task, self._opener(task)), summary(origin.checkpoint)
        staged = places.new_staging()
        try:
            if origin.has_only_folders:
                _copy_folders(reader, origin.entries, folder.store, copy)
            else:
                _copy_files(task, reader, origin.entries, places.store, copy, staged)
            copy.name, copy.place = places.move_into_place(staged, copy.name)
        except DamagedError as error:
            raise damaged(copy, error) from None
        finally:
            places.store.remove(staged)
        copy.attempt = 0
        copy.ClearField("metrics")
        folder.records.publish(1, 0, copy, [1])

    def discard_copy(self, task: Task) -> None:
        """Remove the folder that `copy_origin` made for a job that was never queued."""
        self._stores.folder_of(task).store.remove("")

    def _opener(self, task: Task) -> Opener:
        return lambda url: self._stores.store_for(url, task.owner)


def _copy_files(
    task: Task, reader: _NewReader, merged: list[Entry], store: Store, copy: Checkpoint, staged: str
) -> None:
    shown = files.side_by_side(merged)
    paths = {entry.path for entry in shown}
    copied = copy_content(
        shown,
        reader,
        store,
        staged,
        lambda path: files.stored_name(path, store.url, paths),
        pack=not task.spec.checkpoint.dir,
    )
    for saved, entry in zip(merged, copied, strict=True):
        files.add_entry(copy, entry, saved.path)
    copy.size_bytes = sum(entry.size_bytes for entry in copied)


def _copy_folders(reader: _NewReader, merged: list[Entry], store: Store, copy: Checkpoint) -> None:
    """Copy kept folders as listings of attempt 0.

    Worker 0's listing has what all workers share. Another gets one only for files that differ.
    """
    # An earlier copy may have been cut short.
    store.remove("files")
    top = content_folder(0, 0)
    numbers = iter(range(len(merged)))
    entries = [
        replace(entry, origin=Origin.WRITTEN, stored_path=f"{top}/{entry.stored_path}")
        for entry in copy_content(merged, reader, store, top, lambda _: str(next(numbers)))
    ]
    for worker in sorted({entry.worker or 0 for entry in entries}):
        own = [entry for entry in entries if (entry.worker or 0) == worker]
        Listings(store).write(ListingName(0, worker, 1, 1), Header(), own)
        copy.listings.add(worker=worker, number=1)


def _chosen(entries: list[Entry], paths: Sequence[str], checkpoint: Checkpoint) -> list[Entry]:
    if not (wanted := {path.rstrip("/") for path in paths}):
        return entries
    chosen = [entry for entry in entries if is_within(printable(entry.path), wanted)]
    shown = [printable(entry.path) for entry in chosen]
    if missing := wanted.difference(shown, *map(folders_of, shown)):
        message = f"Checkpoint {checkpoint.name} has no file {min(missing)[:200]!r}."
        raise YarnGpuError(message, reason="CHECKPOINT_NOT_FOUND")
    return chosen


def damaged(checkpoint: Checkpoint, error: DamagedError) -> YarnGpuError:
    return YarnGpuError(
        f"Checkpoint {checkpoint.name} is damaged, or was just pruned: {error}. Name another.",
        reason="CHECKPOINT_DAMAGED",
    )
