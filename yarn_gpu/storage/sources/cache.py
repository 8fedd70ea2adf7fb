"""One user's cache of files on one disk of a node. Calls block.

A file is cached under a name that changes with its version, and containers get hard links to it.
So the cache can drop any file at any time without harm to a job, and it needs no index: the link
count says whether a file is in use, and the time of the last link or unlink when it last was.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.base.files import private_folder
from yarn_gpu.base.units import format_bytes
from yarn_gpu.storage.entries import Entry

_KEEP_UNUSED_S = 7 * 86400


def is_intact(status: os.stat_result, entry: Entry) -> bool:
    """Whether a file is as it was fetched. Any write changes its time, which is the source's."""
    found = status.st_size, status.st_mtime_ns, status.st_mode
    return found == (entry.size_bytes, entry.modified_ns, stat.S_IFREG | (entry.mode or 0))


class Cache:
    """Keeps at most `max_bytes`, and lets no copy fill more than `max_percent` of the disk."""

    def __init__(self, folder: Path, max_bytes: int, max_percent: float) -> None:
        self.max_bytes = max_bytes
        self.folder = private_folder(folder)
        self.device = folder.stat().st_dev
        self._max_percent = max_percent

    def has(self, version: str) -> bool:
        return os.path.exists(self._file(version))

    def link(self, version: str, entry: Entry, target: Path) -> bool:
        """Put the cached file at `target`. Returns False if there is none, or a job changed it."""
        file = self._file(version)
        try:
            os.link(file, target)
        except FileNotFoundError:
            return False
        if is_intact(target.lstat(), entry):
            return True
        target.unlink()
        self.drop(version)
        return False

    def add(self, version: str, file: Path) -> None:
        """Call it inside `fetching`."""
        os.link(file, self._file(version))

    def drop(self, version: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file(version))

    @contextlib.contextmanager
    def fetching(self, version: str) -> Iterator[None]:
        """Hold a lock, so that jobs which start together share one download of each file."""
        os.makedirs(shard := os.path.dirname(self._file(version)), exist_ok=True)
        descriptor = os.open(shard, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def room_bytes(self) -> int:
        disk = shutil.disk_usage(self.folder)
        return max(0, disk.free - int(disk.total * (100 - self._max_percent) / 100))

    def check_room(self, needed_bytes: int, unused_bytes: int = 0) -> None:
        """Raises OSError with ENOSPC, even before the disk itself is full."""
        if needed_bytes <= (room_bytes := self.room_bytes() + unused_bytes):
            return
        problem = (
            f"it needs {format_bytes(needed_bytes)} more on the node's disk, which has room for "
            f"{format_bytes(room_bytes)}"
        )
        if self._max_percent < 100:
            problem += f" before YARN takes it for full, at {self._max_percent:g}%"
        raise OSError(errno.ENOSPC, problem)

    def make_room(self, needed_bytes: int = 0, added_bytes: int = 0) -> None:
        """Drop the files that were used longest ago, and any that have long been unused.

        The disk is about to get `needed_bytes`, of which the cache gets `added_bytes`.
        """
        files = sorted(self._scan(), key=lambda file: (file[1].st_nlink > 1, file[1].st_ctime_ns))
        self.check_room(needed_bytes, sum(s.st_size for _, s in files if s.st_nlink == 1))
        short_bytes = needed_bytes - self.room_bytes()
        over_bytes = sum(status.st_size for _, status in files) + added_bytes - self.max_bytes
        expired_s = time.time() - _KEEP_UNUSED_S
        for path, status in files:
            is_wanted_gone = short_bytes > 0 or status.st_ctime < expired_s
            if over_bytes <= 0 and not (is_wanted_gone and status.st_nlink == 1):
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            short_bytes, over_bytes = short_bytes - status.st_size, over_bytes - status.st_size

    def _scan(self) -> Iterator[tuple[str, os.stat_result]]:
        for shard, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    yield f"{shard}/{name}", os.lstat(f"{shard}/{name}")

    def _file(self, version: str) -> str:
        key = hashlib.sha256(os.fsencode(version)).hexdigest()
        return f"{self.folder}/{key[:2]}/{key}"
