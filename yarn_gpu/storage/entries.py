"""One stored file, folder or link, and how several workers' entries make one tree. Pure."""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum

import msgspec

# The first part of a kept file's path says which of the job's three folders it is in.
WORK, OUTPUT, CHECKPOINT = "work", "output", "checkpoint"


class DamagedError(Exception):
    """Stored files are not as their manifest or listing says. Trying again would not help."""


class Kind(IntEnum):
    """The numbers are those of the protocol's FileKind, and are stored in listings."""

    FILE = 0
    FOLDER = 1
    LINK = 2
    # The job deleted something that its snapshot or its checkpoint had.
    REMOVED = 3


class Origin(IntEnum):
    """Where a file came from, which decides whose copy wins when workers' files are merged."""

    WRITTEN = 0
    # It came back with a checkpoint, and this attempt has left it alone.
    RESTORED = 1
    # A file of the snapshot in `output_dir`. It is listed as an output, but never restored.
    SNAPSHOT = 2


class Entry(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One stored file, folder or link.

    Listings store these fields in this order. A name that is not UTF-8 has surrogate escapes.
    """

    path: str
    kind: Kind = Kind.FILE
    origin: Origin = Origin.WRITTEN
    mode: int | None = None
    size_bytes: int = 0
    modified_ns: int = 0
    sha256: str = ""
    # Where the content lies in its store. With an offset, that file is a pack of several.
    stored_path: str = ""
    offset: int | None = None
    # What a link points to. A file has this if it was a link out of its folder.
    target: str = ""
    # The target as a kept path, if it is in one of the job's folders, whose local paths change.
    kept_target: str = ""
    # The URL of the store. Empty: the job folder.
    place: str = ""
    # Set if the entry is for this worker alone.
    worker: int | None = None

    @property
    def content(self) -> tuple[Kind, str, str]:
        """Equal for two entries that a program could not tell apart by reading them."""
        is_link = self.kind == Kind.LINK
        return self.kind, self.sha256, (self.kept_target or self.target) if is_link else ""


def merge(by_worker: Mapping[int, Iterable[Entry]]) -> list[Entry]:
    """One entry for each path, followed by one for each worker that has other content there.

    The lowest worker's entry is the common one. A write takes the place of every copy that other
    workers only restored, so what one rank saves reaches all of them.
    """
    common: dict[str, Entry] = {}
    own: dict[str, list[Entry]] = {}
    for worker in sorted(by_worker):
        for entry in by_worker[worker]:
            first = common.get(entry.path)
            if first is None or entry.origin < first.origin:
                common[entry.path] = entry
                own.pop(entry.path, None)
            elif entry.origin == first.origin and entry.content != first.content:
                own.setdefault(entry.path, []).append(msgspec.structs.replace(entry, worker=worker))
    return [entry for path in sorted(common) for entry in (common[path], *own.get(path, ()))]


def tree_for(entries: Iterable[Entry], worker: int) -> dict[str, Entry]:
    """What one worker gets of merged entries, by path."""
    tree = {entry.path: entry for entry in entries if entry.worker in (None, worker)}
    # One worker may have a file where another has a folder. The file wins.
    in_the_way = {path for path, entry in tree.items() if entry.kind in (Kind.FILE, Kind.LINK)}
    blocked = {
        folder
        for folder in {posixpath.dirname(path) for path in tree}
        if folder in in_the_way or not in_the_way.isdisjoint(folders_of(folder))
    }
    return {path: entry for path, entry in tree.items() if posixpath.dirname(path) not in blocked}


def is_within(path: str, tops: Collection[str]) -> bool:
    """Whether `path` is one of `tops`, or lies below one."""
    return bool(tops) and (path in tops or any(folder in tops for folder in folders_of(path)))


def folders_of(path: str) -> Iterator[str]:
    """The folders above `path`, outermost first."""
    end = path.find("/")
    while end >= 0:
        yield path[:end]
        end = path.find("/", end + 1)


def top_of(path: str) -> str:
    return path.partition("/")[0]


def checked_path(path: str) -> str:
    """Refuse a stored path that leads out of its folder, since a job's owner can write any."""
    if "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise DamagedError(f"its manifest has the path {path!r}")
    return path


def printable(name: str) -> str:
    """The name as UTF-8 text, with escapes such as \\xff for other bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")
