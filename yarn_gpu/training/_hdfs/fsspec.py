"""hdfs-native's file systems for fsspec, with what data loaders and `datasets` need of them."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from fsspec import AbstractFileSystem
from hdfs_native import Client, FileReader
from hdfs_native.fsspec import BaseFileSystem

_FILE_SYSTEM = re.compile(r"^(?:hdfs|viewfs)://[^/]*")
# As in libhdfs, this host stands for the default file system.
_DEFAULT = "default"
# A client's threads do not survive a fork. So a data loader's worker makes a client of its own, and
# keeps its parent's, whose clean-up would wait for those threads for ever.
_clients: dict[tuple[int, str, str], Client] = {}
# hdfs-native offers a DataNode's connection to any read of its process for 3 s after the last.
_REUSE_S = 3.1


class _Reader(FileReader):  # type: ignore[misc]
    """A reader that notes until when hdfs-native may reuse a connection of this process."""

    reused_until_s = 0.0

    def read(self, size: int = -1) -> Any:
        try:
            return super().read(size)
        finally:
            _Reader.reused_until_s = time.monotonic() + _REUSE_S


def _wait_for_connections_to_expire() -> None:
    """A forked child would reuse a connection, and hang on it or mix up its parent's replies."""
    time.sleep(max(0, _Reader.reused_until_s - time.monotonic()))


os.register_at_fork(before=_wait_for_connections_to_expire)


class _FileSystem(BaseFileSystem):  # type: ignore[misc]
    def __init__(self, host: str | None = None, port: int | None = None, **options: Any) -> None:
        AbstractFileSystem.__init__(self, host, port, **options)
        host = None if host == _DEFAULT else host
        self.host, self.port = host, port
        self._url = f"{self.protocol}://{host or ''}{f':{port}' if host and port else ''}"
        # Libraries pass options of their own too, which are not Hadoop's settings.
        self._settings = {key: value for key, value in options.items() if isinstance(value, str)}

    @property
    def client(self) -> Client:
        key = (os.getpid(), self._url, repr(self._settings))
        return _clients.get(key) or _clients.setdefault(key, Client(self._url, self._settings))

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        """A `?` or a `#` is part of a glob or of a name, and does not end the path."""
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return _FILE_SYSTEM.sub("", os.fspath(path)).rstrip("/") or "/"

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb":
            return super()._open(path, mode, **options)
        return _Reader(self.client.read(self._strip_protocol(path)).inner)

    def _convert_file_status(self, status: Any) -> dict[str, Any]:
        """Without `mtime`, `datasets` would go on using its cache of a file that has changed."""
        return {**super()._convert_file_status(status), "mtime": status.modification_time / 1000}

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        found = super().glob(path, maxdepth=maxdepth, **options)
        if not options.get("detail"):
            return found
        # `datasets` puts only the scheme before each path, and then takes its first folder for a
        # host. It leaves a whole URL as it is.
        start = self._url if self.host else self._url + _DEFAULT
        return {start + name: info for name, info in found.items()}


class HdfsFileSystem(_FileSystem):
    protocol = "hdfs"


class ViewfsFileSystem(_FileSystem):
    protocol = "viewfs"
