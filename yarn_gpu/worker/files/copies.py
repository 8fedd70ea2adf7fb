"""Temporary copies of files as they were at a checkpoint, while the job goes on. Calls block."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable

from yarn_gpu.storage.store import check_space
from yarn_gpu.storage.uploads import ChangedError, Source, read_source
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import State

# The ranks wait while so much is copied. Other files are read where they lie, and then checked.
_MAX_BYTES = 32 << 20
_MAX_FILES = 2000


class Copies:
    """Copies files that may change during their upload, and says where to read each file."""

    def __init__(self, state: State, local: Callable[[str], str]) -> None:
        self.state = state
        self._local = local
        self._folder: str | None = None
        # By kept path, the file that has its copy.
        self.made: dict[str, str] = {}

    def make(self, paths: Iterable[str], *, whatever_the_size: bool = False) -> None:
        """Copy the newest files first, since those are the likeliest to change again."""
        bytes_left = _MAX_BYTES
        for path in sorted(paths, key=lambda path: self.state[path].changed_ns, reverse=True):
            size_bytes = self.state[path].size_bytes
            if size_bytes <= bytes_left and len(self.made) < _MAX_FILES:
                bytes_left -= size_bytes
            elif not whatever_the_size or names.is_log(path):
                continue
            try:
                self._copy(path)
            except (ChangedError, PermissionError):
                # The upload meets the same error, and reports it.
                continue

    def _copy(self, path: str) -> None:
        self._folder = self._folder or tempfile.mkdtemp(prefix="copies-", dir=os.getcwd())
        source, copy = self.source(path), f"{self._folder}/{len(self.made)}"
        free_bytes = shutil.disk_usage(self._folder).free
        check_space("the container's disk", free_bytes, source.entry.size_bytes, "a copy")
        with open(copy, "wb") as file:
            file.writelines(read_source(source))
        os.utime(copy, ns=(source.entry.modified_ns,) * 2)
        self.made[path] = copy

    def source(self, path: str) -> Source:
        entry = self.state[path].entry(path)
        if path in self.made:
            return Source(self.made[path], entry)
        return Source(self._local(path), entry, may_grow=names.is_log(path))

    def remove(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
