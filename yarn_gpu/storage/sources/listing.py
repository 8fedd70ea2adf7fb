"""Lists a file, a folder or a glob, on HDFS or on a path. Calls block."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from yarn_gpu.errors import BadInputError
from yarn_gpu.storage.entries import Entry, Kind
from yarn_gpu.storage.sources import globs
from yarn_gpu.storage.store import UNFINISHED, Child

_THREADS = 8
_MAX_FILES = 1_000_000

# Lists what is at a URL. A file is listed as itself, with no name.
Lister = Callable[[str], list[Child]]


class NoMatchError(BadInputError):
    """A glob matches nothing."""


class Listing(NamedTuple):
    """All that a source has at one moment."""

    # Each entry has its path in the container's copy, and says where its content is stored.
    entries: list[Entry]
    # By path: a text that changes whenever the content of that file may have.
    versions: dict[str, str]
    # If the source is one file, this is its path.
    only: str = ""

    def digest(self) -> str:
        lines = sorted(
            f"{entry.path}\0{self.versions.get(entry.path, '')}" for entry in self.entries
        )
        return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()


class Match(NamedTuple):
    """A file or a folder that a source names."""

    # The URL of the folder that `path` starts at, with its slash.
    top: str
    path: str
    child: Child


def children_on_disk(path: str) -> list[Child]:
    """A `Lister` for paths. It follows links, of which a model's folder may be made."""

    def child(name: str, status: os.stat_result) -> Child:
        version = f"{status.st_ino} {status.st_ctime_ns}"
        mode, is_folder = stat.S_IMODE(status.st_mode), stat.S_ISDIR(status.st_mode)
        return Child(name, is_folder, status.st_size, status.st_mtime_ns, mode, version)

    if stat.S_ISREG((status := os.stat(path)).st_mode):
        return [child("", status)]
    with os.scandir(path) as found:
        kept = [each for each in found if each.is_file() or each.is_dir()]
    for link in (each for each in kept if each.is_symlink() and each.is_dir()):
        if os.path.realpath(link) in {os.path.realpath(up) for up in _with_parents(path)}:
            raise BadInputError(f"the link {link.path} leads to a folder that it is in")
    return [child(each.name, each.stat()) for each in kept]


def _with_parents(path: str) -> Iterator[str]:
    while path := path.rstrip("/"):
        yield path
        path = os.path.dirname(path)


def find(url: str, children: Lister) -> Iterator[Match]:
    """Yield what the URL names, without looking into the folders among it.

    A URL is a glob only if nothing has that very name.
    """
    try:
        found = children(url)
    except FileNotFoundError:
        if not globs.is_glob(url):
            raise
    else:
        if found and not found[0].name:
            top, _, name = url.rstrip("/").rpartition("/")
            yield Match(f"{top}/", "", found[0]._replace(name=name))
        else:
            yield from (Match(f"{url.rstrip('/')}/", each.name, each) for each in found)
        return
    top, pattern = globs.split(url)
    listed: dict[str, list[Child]] = {}

    def walk(folder: str, parts: list[str]) -> Iterator[Match]:
        if folder not in listed:
            listed[folder] = [each for each in children(top + folder) if each.name]
        part, *rest = parts
        if part == "**" and rest:
            yield from walk(folder, rest)
        for each in listed[folder]:
            if not globs.matches(each.name, part):
                continue
            if not rest:
                yield Match(top, folder + each.name, each)
            elif each.is_folder:
                yield from walk(f"{folder}{each.name}/", parts if part == "**" else rest)

    has_match = False
    for alternative in globs.alternatives(pattern):
        for match in walk("", [part for part in alternative.split("/") if part] or ["*"]):
            if match.child.is_folder or not alternative.endswith("/"):
                has_match = True
                yield match
    if not has_match:
        raise NoMatchError("nothing matches it")


def list_url(url: str, children: Lister) -> Listing:
    """List all the files and folders that the URL stands for. A folder comes whole."""

    def below(folder: Match) -> list[Match]:
        top, path, _ = folder
        # A folder may be removed while we list, as Spark's _temporary is.
        with contextlib.suppress(FileNotFoundError):
            return [Match(top, f"{path}/{c.name}", c) for c in children(top + path) if c.name]
        return []

    entries: dict[str, Entry] = {}
    versions: dict[str, str] = {}
    level, only = list(find(url, children)), ""
    if level and not level[0].path:
        level = [level[0]._replace(path=(only := level[0].child.name))]
    with ThreadPoolExecutor(_THREADS) as pool:
        while level:
            new = {
                m.path: m for m in level if not (m.path in entries or m.path.endswith(UNFINISHED))
            }
            for top, path, child in new.values():
                if child.is_folder:
                    entries[path] = Entry(path, Kind.FOLDER)
                    continue
                entries[path] = Entry(
                    path,
                    # HDFS has no use for the executable bit, so YARN sets it on every file.
                    mode=0o755 if "://" in top else child.mode,
                    size_bytes=child.size_bytes,
                    modified_ns=child.modified_ns,
                    stored_path=path,
                    place=top,
                )
                versions[path] = f"{top}{path} {child[2:]}"
            if len(entries) > _MAX_FILES:
                raise BadInputError(f"it has over {_MAX_FILES:,} files. Read it in place instead")
            folders = [match for match in new.values() if match.child.is_folder]
            level = [match for found in pool.map(below, folders) for match in found]
    return Listing(list(entries.values()), versions, only)
