"""A container's folders, and putting them back as they were before its first job. Calls block."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path


def application_folders() -> list[Path]:
    """Return DISK/usercache/USER/appcache/APPLICATION for each disk. Only USER can write there."""
    return [Path(folder) for folder in os.environ.get("LOCAL_DIRS", "").split(",") if folder]


def folders_on_all_disks(container: Path) -> list[Path]:
    """YARN gives a container a folder of the same name on each of the node's disks."""
    return [application / container.name for application in application_folders()]


class ContainerFolders:
    """Notes what the folders hold when it is created, and can remove all that is added later."""

    def __init__(self, container: Path) -> None:
        roots = (container, *folders_on_all_disks(container))
        self._roots = list(dict.fromkeys(root.resolve() for root in roots))
        self._original = self._list()

    def reset(self) -> bool:
        """Remove all additions. Return False if an original file has been changed or removed."""
        for root in self._roots:
            self._remove_additions(root)
        return self._list() == self._original

    def _remove_additions(self, folder: Path) -> None:
        for path, status in list(_entries(folder)):
            is_addition = path not in self._original
            if stat.S_ISDIR(status.st_mode):
                if is_addition:
                    # Tools such as Go and Bazel leave read-only folders.
                    path.chmod(0o700)
                self._remove_additions(path)
                if is_addition:
                    path.rmdir()
            elif is_addition:
                path.unlink()

    def _list(self) -> dict[Path, tuple[int, ...]]:
        found: dict[Path, tuple[int, ...]] = {}
        # The container's own log may be among its files, and that grows with every job.
        log, folders = os.fstat(2), list(self._roots)
        while folders:
            for path, status in _entries(folders.pop()):
                found[path] = (status.st_ino, status.st_mode)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(path)
                elif not os.path.samestat(status, log):
                    found[path] += (status.st_size, status.st_mtime_ns)
        return found


def _entries(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """No link is followed, since the container's own lead into the node's caches."""
    for path in folder.iterdir() if folder.is_dir() else ():
        yield path, path.lstat()
