"""Gives a container its own copy of what a node has cached for all of a user's jobs.

A job runs as the owner of the cache, so permissions cannot protect it, and a link would carry any
edit into it. Most of an environment's bytes are in a few large libraries, though. Only those stay
shared, and `is_changed` keeps later jobs away from a cache in which one was overwritten.
"""

import io
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from yarn_gpu.bundles.environment.interpreter import BROUGHT_ARCHIVE

# Files up to this size are always copied.
SMALL_BYTES = 1 << 20
# Larger ones are copied too, the smallest first, up to this total.
LARGE_TOTAL_BYTES = 256 << 20
# A data set with more files than this is shared whole.
MAX_DATA_FILES = 10_000

_Found = tuple[str, os.stat_result]


def is_changed(path: Path, cached_ns: int) -> bool:
    """Return whether anything in `path` was written, added, removed or given another mode."""
    if path.stat().st_ctime_ns > cached_ns:
        return True
    return path.is_dir() and any(status.st_ctime_ns > cached_ns for _, status in _walk(path))


def copy_environment(source: Path, target: Path) -> None:
    """Copy an environment. The copied files are writable."""
    found = [(name, status) for name, status in _walk(source) if name != BROUGHT_ARCHIVE]
    _copy(source, target, found, stat.S_IWUSR, _must_be_real)


def _must_be_real(name: str) -> bool:
    """Return whether a file must be copied: programs and modules find files by their real path."""
    return name.startswith(("bin/", "libexec/")) or name.endswith(".py")


def copy_data(source: Path, target: Path) -> None:
    """Copy a file or a folder as read-only, because a job's changes to it are not kept."""
    if source.is_dir():
        found = list(itertools.islice(_walk(source), MAX_DATA_FILES + 1))
        if len(found) <= MAX_DATA_FILES:
            _copy(source, target, found, 0, lambda _: False)
            return
    elif (status := source.stat()).st_size <= LARGE_TOTAL_BYTES and source.is_file():
        _copy_file(str(source), str(target), status, 0)
        return
    target.symlink_to(source)


def _copy(
    source: Path, target: Path, found: list[_Found], write_bit: int, always: Callable[[str], bool]
) -> None:
    target.mkdir()
    large = []
    for name, status in found:
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(f"{target}/{name}")
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(f"{source}/{name}"), f"{target}/{name}")
        elif status.st_size > SMALL_BYTES and not always(name):
            large.append((name, status))
        elif stat.S_ISREG(status.st_mode):
            _copy_file(f"{source}/{name}", f"{target}/{name}", status, write_bit)
    total_bytes = 0
    for name, status in sorted(large, key=lambda file: file[1].st_size):
        total_bytes += status.st_size
        if total_bytes <= LARGE_TOTAL_BYTES:
            _copy_file(f"{source}/{name}", f"{target}/{name}", status, write_bit)
        else:
            os.symlink(f"{source}/{name}", f"{target}/{name}")


def _copy_file(source: str, target: str, status: os.stat_result, write_bit: int) -> None:
    """Copy a file with few system calls, because an environment has very many small files."""
    mode = status.st_mode & 0o555 | write_bit
    created = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with open(created, "wb", io.DEFAULT_BUFFER_SIZE) as copy, open(source, "rb", 0) as original:
        shutil.copyfileobj(original, copy)
    # Compiled modules are valid only for their sources' times.
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _walk(root: Path) -> Iterator[_Found]:
    """Yield all that is below `root`, each folder before its content."""
    folders = [""]
    while folders:
        prefix = folders.pop()
        with os.scandir(f"{root}/{prefix}") as children:
            for child in children:
                status = child.stat(follow_symlinks=False)
                yield prefix + child.name, status
                if stat.S_ISDIR(status.st_mode):
                    folders.append(f"{prefix}{child.name}/")
