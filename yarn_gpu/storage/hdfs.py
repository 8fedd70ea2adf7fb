"""A store on HDFS."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from hdfs_native import WriteOptions

from yarn_gpu.storage.hdfs_connection import connection_to
from yarn_gpu.storage.store import (
    PIECE_BYTES,
    UPLOAD_PIECE_BYTES,
    OutageError,
    Store,
    temporary_name,
)

SCHEMES = ("hdfs", "viewfs")


class Status(NamedTuple):
    """A rename changes none of these."""

    owner: str
    mode: int
    size_bytes: int
    modified_ms: int


def split_url(url: str) -> tuple[str, PurePosixPath]:
    """The file system, such as `hdfs://prod`, and the path, in which no character is special."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError as error:
        raise OSError(f"{url} is no URL: {error}") from None
    if parts.scheme not in SCHEMES:
        raise OSError(f"{url} is neither a path nor an hdfs:// or viewfs:// URL")
    authority, _, path = url.partition("://")[2].partition("/")
    if authority != parts.netloc or "@" in authority:
        raise OSError(f"{url} is no URL: {authority!r} does not name a NameNode")
    return f"{parts.scheme}://{authority}", PurePosixPath("/", path)


class HdfsStore(Store):
    def __init__(self, url: str, owner: str | None = None) -> None:
        """With `owner`, `make_folder` refuses a folder that belongs to anyone else."""
        self.url = url
        file_system, self._root = split_url(url)
        self._call = connection_to(file_system).call
        self._owner = owner

    def status(self, path: str) -> Status | None:
        try:
            found = self._call(lambda client: client.get_file_info(self._at(path)))
        except FileNotFoundError:
            return None
        return Status(found.owner, found.permission, found.length, found.modification_time)

    def make_folder(self, mode: int) -> None:
        if not self.status(""):
            self._make(self._root.parent)
            self._make(self._root, mode)
        # Anyone may create a folder in job_root, and so under a name that is meant for another.
        if self._owner and (found := self.status("")) and found.owner != self._owner:
            raise PermissionError(f"{self.url} belongs to {found.owner}, not to {self._owner}")

    def create_from(self, path: str, source: IO[bytes]) -> None:
        temporary = str(PurePosixPath(path).with_name(temporary_name()))
        try:
            # If the client repeats this call, it finds its own file.
            options = WriteOptions(overwrite=True, create_parent=True)
            file = self._call(lambda client: client.create(self._at(temporary), options))
            for piece in iter(lambda: source.read(UPLOAD_PIECE_BYTES), b""):
                self._call(lambda _, piece=piece: file.write(piece))  # type: ignore[misc]
            self._call(lambda _: file.close())
            self._rename(temporary, path)
        except OutageError:
            threading.Thread(target=self._discard, args=[temporary], daemon=True).start()
            raise
        except BaseException:
            self._discard(temporary)
            raise

    def move(self, source: str, target: str) -> None:
        self._make((self._root / target).parent)
        self._rename(source, target)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        file = self._call(lambda client: client.read(self._at(path)))
        yield reader(lambda count: self._call(lambda _: file.read(count)))

    def _names(self, path: str) -> list[str]:
        listing = self._call(lambda client: list(client.list_status(self._at(path), False)))
        return [PurePosixPath(entry.path).name for entry in listing]

    def remove(self, path: str) -> None:
        self._call(lambda client: client.delete(self._at(path), True))

    def _rename(self, source: str, target: str) -> None:
        if not (moving := self.status(source)):
            raise FileNotFoundError(f"{self.url}/{source} is not there")
        try:
            self._call(lambda client: client.rename(self._at(source), self._at(target), False))
        except (FileNotFoundError, OutageError):
            # The reply may have been lost, and a repeat of the call would then miss its source.
            left, found = self.status(source), self.status(target)
            if left and found:
                raise FileExistsError(f"{self.url}/{target} is already there") from None
            if left or found != moving:
                raise

    def _make(self, folder: PurePosixPath, mode: int = 0o755) -> None:
        self._call(lambda client: client.mkdirs(str(folder), mode, True))

    def _discard(self, path: str) -> None:
        with contextlib.suppress(OSError):
            self.remove(path)

    def _at(self, path: str) -> str:
        return str(self._root / path)


def reader(read: Callable[[int], bytes]) -> IO[bytes]:
    """A file whose content comes from `read`, which gives up to that many bytes."""
    return io.BufferedReader(_Reader(read), PIECE_BYTES)


class _Reader(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._read(min(len(buffer), PIECE_BYTES))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read(PIECE_BYTES), b""))
