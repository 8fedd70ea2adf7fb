"""Turns the responses of the API's two downloads into the bytes of one file or of a tar archive."""

import os
import tarfile
import time
from collections import deque
from collections.abc import Iterator

from yarn_gpu.storage.checkpoints.files import from_message
from yarn_gpu.storage.entries import DamagedError, Entry, Kind, checked_path, folders_of, printable
from yarn_gpu.v1.api_pb2 import DownloadCheckpointResponse
from yarn_gpu.v1.output_pb2 import DownloadOutputsResponse

Part = DownloadCheckpointResponse | DownloadOutputsResponse
_TYPES = {Kind.FILE: tarfile.REGTYPE, Kind.FOLDER: tarfile.DIRTYPE, Kind.LINK: tarfile.SYMTYPE}


class Archive:
    """Builds a tar archive as a download's parts arrive. `tarfile` would block to read them.

    If the download has just the file at `path`, the result is that file and no archive.
    """

    def __init__(self, top: str, path: str) -> None:
        self.single: Entry | None = None
        self._top, self._path = top, path
        self._files: deque[Entry] = deque()
        self._others: list[Entry] = []
        # What is left of the file that is being sent, and the padding that follows it.
        self._left_bytes = self._padding_bytes = 0

    def add(self, part: Part) -> Iterator[bytes]:
        """Yield the bytes that a response adds. No piece of data spans two files."""
        if part.WhichOneof("part") != "data":
            for entry in _entries(part):
                (self._files if entry.kind == Kind.FILE else self._others).append(entry)
            if len(self._files) == 1 and printable(self._files[0].path) == self._path:
                self.single = self._files.pop()
                self._left_bytes = self.single.size_bytes
            return
        yield from self._begin_files()
        self._left_bytes -= len(part.data)
        if self._left_bytes < 0:
            raise _wrong_size()
        yield part.data

    def end(self) -> Iterator[bytes]:
        yield from self._begin_files()
        if self._left_bytes:
            raise _wrong_size()
        if self.single:
            return
        yield bytes(self._padding_bytes)
        # Links come last, and none lies below another, so nothing is unpacked through one.
        links = {entry.path for entry in self._others if entry.kind == Kind.LINK}
        for entry in sorted(self._others, key=lambda entry: entry.kind):
            if not links.isdisjoint(folders_of(entry.path)):
                raise DamagedError(f"{printable(entry.path)} lies below a link")
            yield self._header(entry)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _begin_files(self) -> Iterator[bytes]:
        """Yield the headers up to that of the next file that has content."""
        while not self._left_bytes and self._files:
            entry = self._files.popleft()
            yield bytes(self._padding_bytes) + self._header(entry)
            self._left_bytes = entry.size_bytes
            self._padding_bytes = -entry.size_bytes % tarfile.BLOCKSIZE

    def _header(self, entry: Entry) -> bytes:
        info = tarfile.TarInfo(f"{self._top}/{entry.path}")
        info.type, info.mtime = _TYPES[entry.kind], entry.modified_ns // 10**9 or int(time.time())
        usual_mode = 0o644 if entry.kind == Kind.FILE else 0o755
        info.mode = usual_mode if entry.mode is None else entry.mode & 0o777
        info.size = entry.size_bytes if entry.kind == Kind.FILE else 0
        info.linkname = entry.target if entry.kind == Kind.LINK else ""
        return info.tobuf()


def _wrong_size() -> DamagedError:
    """A job's owner can list a false size, which would make tar read content as a header."""
    return DamagedError("a file does not have the size that is listed")


def _entries(part: Part) -> list[Entry]:
    if isinstance(part, DownloadCheckpointResponse):
        return [*map(from_message, (*part.checkpoint.files, *part.checkpoint.links_and_folders))]
    file = part.file
    path = checked_path(os.fsdecode(file.raw_path) or file.path)
    mode = file.mode if file.HasField("mode") else None
    return [Entry(path, mode=mode, size_bytes=file.size_bytes)]
