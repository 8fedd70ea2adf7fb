"""The files of a checkpoint's manifest as entries, and their names in the checkpoint's place."""

import contextlib
import hashlib
import itertools
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from urllib.parse import quote

from msgspec.structs import replace

from yarn_gpu.storage.entries import DamagedError, Entry, Kind, Origin, checked_path, printable
from yarn_gpu.storage.store import UNFINISHED
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile, FileKind

# A manifest, and each worker's share of it, has to fit in one message.
MAX_WORKER_FILES = 20_000
MAX_FILES = 30_000
# The start of the names that we give to files in a checkpoint's place.
OUR_PREFIX = ".yarn-gpu-"
_HDFS_RESERVED = {".snapshot", ".reserved"}
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 2000
_MAX_DEPTH = 500


def to_message(entry: Entry) -> CheckpointFile:
    path = printable(entry.path)
    return CheckpointFile(
        path=path,
        raw_path=os.fsencode(entry.path) if path != entry.path else b"",
        kind=FileKind.ValueType(entry.kind.value),
        restored=entry.origin == Origin.RESTORED,
        mode=entry.mode,
        size_bytes=entry.size_bytes,
        modified_ns=entry.modified_ns,
        sha256=entry.sha256,
        stored_place=entry.place,
        stored_path=entry.stored_path if entry.stored_path != path else "",
        offset=entry.offset,
        target=os.fsencode(entry.target),
        kept_target=os.fsencode(entry.kept_target),
    )


def from_message(file: CheckpointFile, place: str = "") -> Entry:
    """`place` is the checkpoint's own."""
    if file.kind not in FileKind.values():
        raise DamagedError(f"its manifest has a file of the unknown kind {file.kind}")
    return Entry(
        checked_path(os.fsdecode(file.raw_path) or file.path),
        Kind(file.kind),
        Origin.RESTORED if file.restored else Origin.WRITTEN,
        file.mode if file.HasField("mode") else None,
        file.size_bytes,
        file.modified_ns,
        file.sha256,
        file.stored_path or file.path,
        file.offset if file.HasField("offset") else None,
        os.fsdecode(file.target),
        os.fsdecode(file.kept_target),
        file.stored_place or place,
    )


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """The entries as a download has them, with a name of its own for each worker's version."""
    if not checkpoint.place:
        raise DamagedError("its manifest cannot be read")
    return [from_message(file, checkpoint.place) for file in _messages(checkpoint)]


def merged_entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """The entries as `entries.merge` gave them, each at the path that its worker saved."""
    merged = [
        replace(entry, path=checked_path(os.fsdecode(file.worker_path)), worker=file.worker)
        if file.HasField("worker")
        else entry
        for file, entry in zip(_messages(checkpoint), entries_of(checkpoint), strict=True)
    ]
    return sorted(merged, key=lambda entry: entry.worker is not None)


def paths_of_others(checkpoint: Checkpoint, worker: int) -> set[str]:
    """The shards that `worker` does not need, and the names that workers' versions were given."""
    return {
        os.fsdecode(file.raw_path) or file.path
        for file in checkpoint.files
        if file.HasField("worker") or (file.shard_of and worker not in file.shard_of)
    }


def _messages(checkpoint: Checkpoint) -> list[CheckpointFile]:
    return [*checkpoint.files, *checkpoint.links_and_folders]


def side_by_side(merged: Sequence[Entry]) -> list[Entry]:
    """The same entries, with a free version of the name for each worker's own one."""
    taken = {entry.path for entry in merged}
    named = []
    for entry in merged:
        if entry.worker is not None:
            free = (name for name in versions(*posixpath.splitext(entry.path)) if name not in taken)
            entry = replace(entry, path=next(free))
            taken.add(entry.path)
        named.append(entry)
    return named


def add_entry(
    checkpoint: Checkpoint, entry: Entry, worker_path: str = "", shard_of: Iterable[int] = ()
) -> None:
    file = to_message(replace(entry, origin=Origin.WRITTEN))
    file.shard_of.extend(sorted(shard_of))
    if entry.worker is not None and worker_path:
        file.worker, file.worker_path = entry.worker, os.fsencode(worker_path)
    (checkpoint.files if entry.kind == Kind.FILE else checkpoint.links_and_folders).append(file)


def versions(name: str, suffix: str = "") -> Iterator[str]:
    """The names to try in turn, so that nothing is overwritten."""
    yield name + suffix
    yield from (f"{name}-v{number}{suffix}" for number in itertools.count(1))


def stored_name(path: str, place: str, others: Collection[str]) -> str:
    """The name to store a file under: its own path if the store allows that.

    `others` are the checkpoint's paths.
    """

    def is_allowed(name: str) -> bool:
        refused_by_hdfs = ":" in name or name in _HDFS_RESERVED
        return (
            name == printable(name)
            and len(name.encode()) <= _MAX_NAME_BYTES
            and not (name.startswith(OUR_PREFIX) or name.endswith(UNFINISHED))
            and not (refused_by_hdfs and "://" in place)
        )

    names = [name if is_allowed(name) else quote(os.fsencode(name)) for name in path.split("/")]
    escaped = "/".join(names)
    fits = len(escaped.encode()) <= _MAX_PATH_BYTES and len(names) <= _MAX_DEPTH
    if fits and all(map(is_allowed, names)) and (escaped == path or escaped not in others):
        return escaped
    return OUR_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()


def locations(checkpoints: Iterable[Checkpoint]) -> set[tuple[str, str]]:
    """The place and the path of each stored file or pack that their manifests name."""
    found = set()
    for checkpoint in checkpoints:
        for place, path in {(f.stored_place, f.stored_path or f.path) for f in checkpoint.files}:
            with contextlib.suppress(DamagedError):
                found.add((place or checkpoint.place, checked_path(path)))
    return found
