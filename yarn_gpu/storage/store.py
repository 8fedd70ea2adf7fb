"""A folder of write-once files. Calls block, and raise OSError whatever the file system."""

import contextlib
import errno
import io
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from yarn_gpu.base.files import sync_folder
from yarn_gpu.base.units import format_size
from yarn_gpu.storage.modes import PRIVATE_FOLDER, make_folders, open_private

PIECE_BYTES = 1 << 20
# A worker runs several uploads at once, each of which holds a few pieces.
UPLOAD_PIECE_BYTES = 256 << 10
# The limit on a file that is read whole. Users can write anything into their folders.
MAX_READ_BYTES = 32 << 20
# The end of the name of a file that is still being written.
UNFINISHED = ".yarn-gpu-unfinished"
# What a shared disk gives while its server is away.
_LOST_SERVER = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)


class OutageError(OSError):
    """The store does not answer, or takes no writes for now. No job is to blame.

    The change that was asked for may have been made all the same.
    """


class StoreFullError(OutageError):
    """A quota is used up, or the store's disk is full. Writes work again once there is room."""


class CorruptFileError(OSError):
    """The store has found a part of the file damaged in every copy, so no wait will help."""


class TooLargeError(OSError):
    """The file is too large to be one that yarn-gpu wrote."""


class Child(NamedTuple):
    """One file or folder, as the listing of the folder above it shows it."""

    name: str
    is_folder: bool
    size_bytes: int
    modified_ns: int
    mode: int
    # With the fields above, this changes when the file is replaced or closed to its readers.
    version: str


class Store(ABC):
    """A folder of write-once files, on HDFS or a shared path. Paths are relative to the folder."""

    url: str

    @abstractmethod
    def make_folder(self, mode: int) -> None:
        """Create the folder itself with `mode`, unless it is there."""

    @abstractmethod
    def create_from(self, path: str, source: IO[bytes]) -> None:
        """The file appears whole or not at all. Raises FileExistsError rather than replace one."""

    @abstractmethod
    def open(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def _names(self, path: str) -> list[str]: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Move a file or folder in one step.

        Raises FileExistsError rather than replace anything.
        """

    def size_bytes(self) -> int:
        """The size of all the folder's files. A missing folder has none."""
        raise NotImplementedError("Only the stores that `open_store` returns can be measured.")

    def check_room(self, size_bytes: int, what: str) -> None:  # noqa: B027
        """Raises StoreFullError if the store knows that so many more bytes will not fit."""

    @contextlib.contextmanager
    def open_part(self, path: str, start: int, end: int | None) -> Iterator[IO[bytes]]:
        """Open the file at `start`. The caller reads no further than `end`, if that is given."""
        with self.open(path) as file:
            file.seek(start)
            yield file

    def upload(self, path: str, pieces: Callable[[], Iterator[bytes]]) -> None:
        """Like `create_from`, for a path that only the caller uses. It may read the pieces anew."""
        self.create_from(path, file_of(pieces()))

    def create(self, path: str, data: bytes) -> None:
        self.create_from(path, io.BytesIO(data))

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            data = bytearray()
            while piece := file.read(PIECE_BYTES):
                data += piece
                if len(data) > MAX_READ_BYTES:
                    raise TooLargeError(f"{self.url}/{path} is over {MAX_READ_BYTES >> 20}MiB")
            return bytes(data)

    def names(self, path: str) -> list[str]:
        """The folder's names, sorted, without files still being written. A missing one is empty."""
        try:
            return sorted(name for name in self._names(path) if not name.endswith(UNFINISHED))
        except (FileNotFoundError, NotADirectoryError):
            return []


def temporary_name() -> str:
    return f".{uuid.uuid4().hex}{UNFINISHED}"


def as_outage(error: BaseException, url: str) -> OutageError | None:
    """The outage that an error of the store at `url` shows, or None if no wait would help."""
    if isinstance(error, OutageError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StoreFullError(error.errno, f"{url} is full: {error.strerror}")
    if isinstance(error, OSError) and error.errno in _LOST_SERVER:
        return OutageError(f"{url} is out of service: {error.strerror}")
    return None


def is_unreachable(error: BaseException) -> bool:
    """Whether an error is the cluster's fault. A full store may be the fault of the job."""
    return isinstance(error, OutageError) and not isinstance(error, StoreFullError)


def cause_of(error: OSError) -> str:
    return (error.strerror or str(error)).rstrip(".")


def check_space(
    where: object, free_bytes: int, needed_bytes: int, what: str, error: type[OSError] = OSError
) -> None:
    """Raise an `error` with ENOSPC if a disk lacks the room."""
    if free_bytes < needed_bytes:
        needed, free = format_size(-(-needed_bytes >> 20)), format_size(free_bytes >> 20)
        raise error(errno.ENOSPC, f"{what} needs {needed}, and {where} has {free} free")


def remove_path(path: Path) -> None:
    """Remove a local file, link or whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            path.unlink()


def file_of(pieces: Iterator[bytes]) -> IO[bytes]:
    """A file that reads from `pieces`, none of which may be empty."""
    return io.BufferedReader(_Pieces(pieces))


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


Opener = Callable[[str], Store]

_closed: list[Path] = []


def close_to_stores(*paths: Path) -> None:
    """No store of this process reads in or at `paths`, whatever links a job makes. Linux only."""
    _closed[:] = [path.resolve() for path in paths]


def open_store(url: str) -> Store:
    if "://" not in url:
        return _PathStore(Path(url))
    from yarn_gpu.storage.hdfs.store import HdfsStore

    return HdfsStore(url)


class _PathStore(Store):
    def __init__(self, root: Path) -> None:
        self.url = str(root)
        self._root = root

    def make_folder(self, mode: int) -> None:
        make_folders(self._root, mode)

    def create_from(self, path: str, source: IO[bytes]) -> None:
        target = self._root / path
        make_folders(target.parent)
        temporary = target.with_name(temporary_name())
        try:
            with open(temporary, "xb", opener=open_private) as file:
                shutil.copyfileobj(source, file, PIECE_BYTES)
                file.flush()
                os.fsync(file.fileno())
            # A rename would replace a file that is already there.
            os.link(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        sync_folder(target.parent)

    def move(self, source: str, target: str) -> None:
        old, new = self._root / source, self._root / target
        make_folders(new.parent)
        if old.is_dir():
            # A rename would replace an empty folder, so first take the name with one of our own.
            new.mkdir(PRIVATE_FOLDER)
            old.rename(new)
        else:
            os.link(old, new)
            old.unlink()
        sync_folder(new.parent)

    def size_bytes(self) -> int:
        return 0 if self._root.is_symlink() else _size_of(self._root)

    def check_room(self, size_bytes: int, what: str) -> None:
        nearest = next(path for path in (self._root, *self._root.parents) if path.exists())
        check_space(self.url, shutil.disk_usage(nearest).free, size_bytes, what, StoreFullError)

    def open(self, path: str) -> IO[bytes]:
        file = (self._root / path).open("rb")
        # The open file is checked, since a link could change between a check and its use.
        opened = _closed and Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
        if opened and any(map(opened.is_relative_to, _closed)):
            file.close()
            raise PermissionError(errno.EACCES, "A link leads out of the store", file.name)
        return file

    def _names(self, path: str) -> list[str]:
        return os.listdir(self._root / path)

    def remove(self, path: str) -> None:
        remove_path(self._root / path)


def _size_of(root: Path) -> int:
    """It follows no link, and leaves out what a running job removes meanwhile."""
    size, folders = 0, [str(root)]
    while folders:
        with contextlib.suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        size += entry.stat(follow_symlinks=False).st_size
    return size
