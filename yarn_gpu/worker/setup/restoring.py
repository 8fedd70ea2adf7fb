"""Brings a checkpoint back onto a worker, before the start barrier. Calls block."""

import bisect
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from yarn_gpu.base.units import counted
from yarn_gpu.bundles import snapshot
from yarn_gpu.storage.checkpoints import torch_shards
from yarn_gpu.storage.checkpoints.fetching import Fetcher
from yarn_gpu.storage.checkpoints.files import entries_of, merged_entries_of, paths_of_others
from yarn_gpu.storage.checkpoints.listings import CheckpointFolders, read_folders
from yarn_gpu.storage.checkpoints.manifests import savers_with_role
from yarn_gpu.storage.checkpoints.shards import find_shards, shape_of
from yarn_gpu.storage.downloads import Reader, TreeWriter
from yarn_gpu.storage.entries import (
    CHECKPOINT,
    OUTPUT,
    WORK,
    Entry,
    Kind,
    Origin,
    is_within,
    printable,
    top_of,
    tree_for,
)
from yarn_gpu.storage.job_folder import JobFolder, snapshot_folder
from yarn_gpu.storage.listings import Listings
from yarn_gpu.storage.records import Records
from yarn_gpu.storage.uploads import Source, sample_of
from yarn_gpu.training._calls import RECORD_FILE
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Folders
from yarn_gpu.worker.setup.preparation import Restored, WorkerContext

# Only such small text files are searched for paths into an earlier container.
_MAX_TEXT_BYTES = 1 << 20
_TEXT_SUFFIXES = ("", ".txt", ".json", ".yaml", ".yml")
# A container's folder is named so by YARN and by the local backend.
_OLD_PATH = re.compile(
    rb"""(?<![^\s"'=\[,])/[^\s"']*/(?:container_\w+|worker-\d+)/(work|outputs)/([^\s"',\]]+)"""
)


def restore(context: WorkerContext, record: int) -> None:
    """Restore the checkpoint of that record, or with 0 none, in place of any earlier one.

    Raises DamagedError.
    """
    context.clear_restored()
    task, folders, opener = context.task, context.folders, context.retries.open_store
    checkpoint = Records(opener(task.folder)).manifest(record) if record else None
    context.restored, context.restored_files = checkpoint, Restored()
    if checkpoint is None:
        return
    restored, worker = Restored(), context.report.worker
    kept = read_folders(checkpoint, Listings(opener(task.folder)), context.system)
    saved = merged_entries_of(checkpoint)
    if kept.files_left and worker == 0:
        restored.warnings.append(
            f"got checkpoint {checkpoint.name} without the last changes to {kept.files_left:,} "
            "files of its working and output folders, whose upload was cut short."
        )
    worker, keeps_own = _saver_for(context, checkpoint, (*saved, *kept.entries), restored.warnings)
    only_own = _restores_only_own(checkpoint, context)
    entries = _own_kept(kept, worker, context) if only_own else kept.entries
    if context.save_folder:
        # The other workers' versions are there too, under the names that a download gives them.
        shown = entries_of(checkpoint)
        if only_own:
            shown = _without(paths_of_others(checkpoint, worker), shown, context)
        restored.saved = tree_for([*shown, *(e for e in saved if e.worker is not None)], worker)
    else:
        entries = [*entries, *(replace(e, path=f"{CHECKPOINT}/{e.path}") for e in saved)]
    tree = _kept_tree(tree_for(entries, worker), checkpoint, context)
    _lay_out(tree, restored, context)
    _update_pointers(tree, folders)
    folders.expect(tree)
    # Where workers have their own versions of a file, no later write of one replaces another's.
    contested = {entry.path for entry in entries if entry.worker is not None and keeps_own}
    for path, found in folders.scan().items():
        if path in tree:
            origin = Origin.WRITTEN if path in contested else Origin.RESTORED
            restored.kept[path] = (found, replace(tree[path], origin=origin, worker=None))
            if sample := sample_of(Source(folders.file(path), tree[path])):
                restored.samples.append((tree[path].sha256, sample))
    context.restored_files = restored


def _saver_for(
    context: WorkerContext, checkpoint: Checkpoint, entries: Iterable[Entry], warnings: list[str]
) -> tuple[int, bool]:
    """The worker whose versions of files this one gets, and whether others may get other versions.

    That is the worker with the same place in the same role. If the role has another number of
    workers now, it is the role's first.
    """
    role, worker = context.slot.role, context.report.worker
    peers = [index for index, slot in enumerate(context.task.slots) if slot.role == role]
    # The first release did not note the number of workers.
    savers = savers_with_role(checkpoint, role) if checkpoint.workers else peers
    if len(savers) == len(peers):
        return savers[peers.index(worker)], True
    saver = savers[0] if savers else 0
    differing = next((entry for entry in entries if entry.worker is not None), None)
    if differing and worker == peers[0]:
        path, name = printable(differing.path)[:300], checkpoint.name
        if role:
            warnings.append(
                f"and the rest of its role got worker {saver}'s version of {path}, since the role "
                f"had {counted(len(savers), 'worker')} at {name}, and now has {len(peers)}."
            )
        else:
            warnings.append(
                f"and the others got worker 0's version of {path}, since the {checkpoint.workers} "
                f"workers that saved {name} each had their own, and now there are {len(peers)}."
            )
    return saver, bool(role)


def _restores_only_own(checkpoint: Checkpoint, context: WorkerContext) -> bool:
    if context.policy.restore != "own" or checkpoint.gang_shape != shape_of(context.task):
        return False
    # The adapters read other ranks' files, and carry them on into later checkpoints.
    return all(file.path != RECORD_FILE for file in checkpoint.files)


def _own_kept(kept: CheckpointFolders, worker: int, context: WorkerContext) -> list[Entry]:
    """The checkpoint folder stays whole, since one worker restores it for all those on its node."""
    shards = find_shards(kept.by_worker, kept.entries, len(context.task.slots))
    others = {path for path in shards if worker not in shards[path] and top_of(path) != CHECKPOINT}
    return _without(others, kept.entries, context)


def _without(others: set[str], entries: list[Entry], context: WorkerContext) -> list[Entry]:
    """Leave out other workers' shards, except those that a rank is known to read all the same."""
    with contextlib.closing(Reader(context.retries.open_store, context.task.folder)) as reader:
        unneeded = others - torch_shards.read_by_all(entries, reader)
    return [entry for entry in entries if entry.path not in unneeded]


def _kept_tree(
    tree: dict[str, Entry], checkpoint: Checkpoint, context: WorkerContext
) -> dict[str, Entry]:
    """The part of `tree` that this worker lays over its snapshot."""
    task, folders = context.task, context.folders
    tops = (WORK, OUTPUT, CHECKPOINT) if context.checkpoint_dir.is_owner else (WORK, OUTPUT)
    tree = {path: entry for path, entry in tree.items() if top_of(path) in tops}
    if checkpoint.attempt == 0:
        # The checkpoint is another job's, whose files must not replace this job's code or data.
        runtime = task.spec.runtime
        data = {f"{WORK}/{name}" for name in (*runtime.files, *runtime.archives)}
        tree = {p: e for p, e in tree.items() if not is_within(p, data)}
        return {p: e for p, e in tree.items() if not _is_code(e, folders.local(p))}
    if checkpoint.snapshot_id != task.snapshot_id:
        return _without_old_code(tree, checkpoint.snapshot_id, context)
    return tree


def _lay_out(tree: Mapping[str, Entry], restored: Restored, context: WorkerContext) -> None:
    task, folders, copies = context.task, context.folders, context.local_copies
    opener = context.retries.open_store
    copies.begin_restore(sum(e.size_bytes for e in (*tree.values(), *restored.saved.values())))
    fetcher = Fetcher(opener, task.folder, copies, context.on_bytes, context.system)

    def writer(entries: Iterable[Entry], local: Callable[[str], Path]) -> TreeWriter:
        return TreeWriter(entries, local, lambda each: folders.link_target(each, local(each.path)))

    has_neighbour = sum(slot.node == context.slot.node for slot in task.slots) > 1
    restored.is_shared = bool(tree) and has_neighbour
    fetcher.lay_out(writer(tree.values(), folders.local), share=restored.is_shared)
    if save_folder := context.save_folder:
        save_folder.mkdir()
        # These stay the node's copies, for a restart that comes before the next save.
        fetcher.lay_out(writer(restored.saved.values(), save_folder.joinpath), share=True)


def stop_sharing(context: WorkerContext) -> None:
    """Take the kept files out of the node's cache, once the start barrier has opened.

    A link that went later would look like a write of the job's, since it changes a file's status.
    """
    kept, folders = context.restored_files.kept, context.folders
    files = {path: each for path, each in kept.items() if each[0].is_file}
    for path, (_, entry) in files.items():
        context.local_copies.unshare(entry, folders.file(path))
    for path, (found, entry) in files.items():
        # Another worker's ranks may be at work in the checkpoint folder already.
        with contextlib.suppress(OSError):
            changed_ns = context.system.changed_ns(os.stat(folders.file(path)))
            kept[path] = (replace(found, changed_ns=changed_ns), entry)


def _without_old_code(
    tree: dict[str, Entry], old_id: str, context: WorkerContext
) -> dict[str, Entry]:
    """A file of the old snapshot that the job only touched or made executable gets its new text."""
    if not (tree and old_id.isalnum()):
        return tree
    folders, url = context.folders, snapshot_folder(context.task, old_id)
    with JobFolder(url, context.retries.open_store(url)).open_snapshot(old_id) as archive:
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


def _update_pointers(tree: Mapping[str, Entry], folders: Folders) -> None:
    """Update the absolute paths that a job has written into small text files.

    Many programs note their newest save in a file such as `last_checkpoint`. The working and output
    folders lie in the container, so those paths lead nowhere in the next attempt. Only a path that
    leads to one of the restored files or folders is changed.
    """
    paths = sorted(tree)

    def moved(match: re.Match[bytes]) -> bytes:
        top = WORK if match[1] == b"work" else OUTPUT
        file = folders.file(f"{top}/{os.fsdecode(match[2])}")
        # TensorFlow notes only the start of its files' names.
        kept = folders.kept_path(file)
        index = bisect.bisect_left(paths, kept)
        return os.fsencode(file) if paths[index:] and paths[index].startswith(kept) else match[0]

    for path, entry in tree.items():
        is_text = os.path.splitext(path)[1] in _TEXT_SUFFIXES and not names.is_log(path)
        if entry.kind == Kind.FILE and is_text and entry.size_bytes <= _MAX_TEXT_BYTES:
            file = folders.local(path)
            if file.is_symlink() or not os.access(file, os.R_OK | os.W_OK):
                continue
            text = file.read_bytes()
            may_have_one = b"\0" not in text and (b"/work/" in text or b"/outputs/" in text)
            if may_have_one and (updated := _OLD_PATH.sub(moved, text)) != text:
                file.write_bytes(updated)
                os.utime(file, ns=(entry.modified_ns, entry.modified_ns))
