"""Brings a checkpoint back onto a worker, before the barrier. Calls block."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from yarn_gpu.bundles import snapshot
from yarn_gpu.storage.checkpoints.files import entries_of, merged_entries_of
from yarn_gpu.storage.checkpoints.listings import read_folders
from yarn_gpu.storage.downloads import Reader, TreeWriter, fetch
from yarn_gpu.storage.entries import (
    CHECKPOINT,
    OUTPUT,
    WORK,
    Entry,
    Kind,
    Origin,
    printable,
    top_of,
    tree_for,
)
from yarn_gpu.storage.job_folder import JobFolder, snapshot_folder
from yarn_gpu.storage.listings import Listings
from yarn_gpu.storage.store import Opener
from yarn_gpu.storage.uploads import OnBytes
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.files.folders import Folders, Found, State
from yarn_gpu.worker.files.pointers import update_pointers


@dataclass
class Restored:
    """What an attempt starts with."""

    # By kept path: what is on disk, and the entry that it came from.
    kept: dict[str, tuple[Found, Entry]] = field(default_factory=dict)
    # The files of a save of the library's, which lie in a folder of their own.
    saved: dict[str, Entry] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def state(self) -> State:
        return {path: found for path, (found, _) in self.kept.items()}


def restore(
    checkpoint: Checkpoint,
    task: Task,
    worker: int,
    folders: Folders,
    save_folder: Path | None,
    opener: Opener,
    on_bytes: OnBytes,
    *,
    owns_checkpoint_dir: bool,
) -> Restored:
    """Restore into fresh folders. A library save goes to `save_folder`. Raises DamagedError."""
    restored = Restored()
    own = merged_entries_of(checkpoint)
    kept, files_left = read_folders(checkpoint, Listings(opener(task.folder)), folders.system)
    if files_left and worker == 0:
        restored.warnings.append(
            f"got checkpoint {checkpoint.name} without the last changes to {files_left:,} files "
            "of its working and output folders, whose upload was cut short."
        )
    is_same_size = checkpoint.workers in (0, len(task.nodes))
    if not is_same_size:
        differing = next((entry for entry in (*own, *kept) if entry.worker is not None), None)
        if differing and worker == 0:
            restored.warnings.append(
                f"and the others got worker 0's version of {printable(differing.path)[:300]}, "
                f"since the {checkpoint.workers} workers that saved {checkpoint.name} each had "
                f"their own, and now there are {len(task.nodes)}."
            )
        worker = 0
    if not save_folder:
        kept += (replace(entry, path=f"{CHECKPOINT}/{entry.path}") for entry in own)
    tops = (WORK, OUTPUT, CHECKPOINT) if owns_checkpoint_dir else (WORK, OUTPUT)
    tree = {path: e for path, e in tree_for(kept, worker).items() if top_of(path) in tops}
    if checkpoint.attempt == 0:
        # The checkpoint is another job's, whose files must not replace this job's code.
        tree = {p: e for p, e in tree.items() if not _is_code(e, folders.local(p))}
    elif checkpoint.snapshot_id != task.snapshot_id:
        tree = _without_old_code(tree, checkpoint.snapshot_id, task, folders, opener)

    def lay_out(entries: Iterable[Entry], local: Callable[[str], Path]) -> None:
        writer = TreeWriter(
            entries, local, lambda entry: folders.link_target(entry, local(entry.path))
        )
        fetch(writer, lambda: Reader(opener, task.folder), on_bytes, folders.system)

    lay_out(tree.values(), folders.local)
    if save_folder:
        # The other workers' versions are there too, under the names that a download gives them.
        shown = [*entries_of(checkpoint), *(entry for entry in own if entry.worker is not None)]
        restored.saved = tree_for(shown, worker)
        save_folder.mkdir()
        lay_out(restored.saved.values(), save_folder.joinpath)
    update_pointers(tree, folders)
    folders.expect(tree)
    # Where workers have their own versions of a file, no later write of one replaces another's.
    contested = {entry.path for entry in kept if entry.worker is not None and is_same_size}
    for path, found in folders.scan().items():
        if path in tree:
            origin = Origin.WRITTEN if path in contested else Origin.RESTORED
            restored.kept[path] = (found, replace(tree[path], origin=origin, worker=None))
    return restored


def _without_old_code(
    tree: dict[str, Entry], old_id: str, task: Task, folders: Folders, opener: Opener
) -> dict[str, Entry]:
    """A file of the old snapshot that the job only touched or made executable gets its new text."""
    if not (tree and old_id.isalnum()):
        return tree
    url = snapshot_folder(task, old_id)
    with JobFolder(url, opener(url)).open_snapshot(old_id) as archive:
        old = snapshot.checksums(archive)
    rest = {}
    for path, entry in tree.items():
        file = folders.local(path)
        name = os.path.relpath(file, folders.local(WORK))
        if entry.kind != Kind.FILE or old.get(name) != entry.sha256:
            rest[path] = entry
        elif entry.mode is not None and file.is_file() and not file.is_symlink():
            file.chmod(entry.mode & 0o777)
    return rest


def _is_code(entry: Entry, file: Path) -> bool:
    return os.path.lexists(file) and not (entry.kind == Kind.FOLDER and file.is_dir())
