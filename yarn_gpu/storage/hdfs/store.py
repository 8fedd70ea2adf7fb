"""A store on HDFS."""

import contextlib
import errno
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from yarn_gpu.hadoop import site
from yarn_gpu.hadoop.namenodes import locate, split_url
from yarn_gpu.storage.hdfs import transfers, webhdfs
from yarn_gpu.storage.hdfs.errors import NoAnswerError, NoNameNodeError, outage
from yarn_gpu.storage.modes import PRIVATE_FILE, PRIVATE_FOLDER, mode_of_parents
from yarn_gpu.storage.store import (
    PIECE_BYTES,
    UPLOAD_PIECE_BYTES,
    Child,
    OutageError,
    Store,
    temporary_name,
)

# This many tries to write a small file are given up if the DataNode is slow to close it.
_HURRIED_TRIES = 2


class Status(NamedTuple):
    """What HDFS says of a file. A rename changes none of these fields."""

    owner: str
    mode: int
    size_bytes: int
    file_id: int
    is_folder: bool
    # Whether it is in an encryption zone.
    is_encrypted: bool


class HdfsStore(Store):
    """Writes each file under a temporary name and renames it, so that it appears whole."""

    def __init__(
        self,
        url: str,
        owner: str | None = None,
        *,
        as_owner: bool = False,
        file_mode: int = PRIVATE_FILE,
        settings: site.Site | None = None,
    ) -> None:
        """With `owner`, `make_folder` refuses a folder that belongs to anyone else.

        With `as_owner` too, every call is made as that user. `settings` replace this process's own.
        """
        self.url = url
        self._file_system, self._root = split_url(url)
        self._owner = owner
        self._user = owner if as_owner else None
        self._file_mode = file_mode
        self._settings = settings
        # What failed uploads have left, and could not be removed yet. It counts against quotas.
        self._leftovers: set[PurePosixPath] = set()

    def status(self, path: str) -> Status | None:
        return self._status(self._root / path)

    def children(self) -> list[Child]:
        """What the store's own folder has. If that is a file, it is listed with no name."""
        return [
            Child(
                found["pathSuffix"],
                found["type"] == "DIRECTORY",
                found["length"],
                found["modificationTime"] * 10**6,
                int(found["permission"], 8),
                f"{found['fileId']} {found['owner']} {found['group']}",
            )
            for found in self._call("GET", "LISTSTATUS", self._root)["FileStatuses"]["FileStatus"]
        ]

    def make_folder(self, mode: int) -> None:
        self._make(self._root, mode)
        # Anyone may create a folder in job_root, and so under a name that is meant for another.
        if self._owner and (found := self.status("")) and found.owner != self._owner:
            raise PermissionError(f"{self.url} belongs to {found.owner}, not to {self._owner}")

    def create_from(self, path: str, source: IO[bytes]) -> None:
        self.upload(path, lambda: iter(lambda: source.read(UPLOAD_PIECE_BYTES), b""))

    def upload(self, path: str, pieces: Callable[[], Iterator[bytes]]) -> None:
        target = self._root / path
        self._make(target.parent)
        self._remove_leftovers()
        content = _Content(pieces())
        for tries, timeout_s in enumerate(transfers.TIMEOUTS_S, 1):
            try:
                if content.is_small:
                    self._create(target, content, timeout_s, is_hurried=tries <= _HURRIED_TRIES)
                else:
                    self._create(target, content, transfers.LONG_TIMEOUT_S, is_hurried=False)
                break
            except NoAnswerError:
                if content.is_spent or tries == len(transfers.TIMEOUTS_S):
                    raise

    def move(self, source: str, target: str) -> None:
        if not (moving := self.status(source)):
            raise FileNotFoundError(f"{self.url}/{source} is not there")
        self._make((self._root / target).parent)
        self._rename(self._root / source, self._root / target, moving)

    def open(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.open_part(path, 0, None)

    @contextlib.contextmanager
    def open_part(self, path: str, start: int, end: int | None) -> Iterator[IO[bytes]]:
        # WebHDFS answers a read beyond the end with an error that looks like an outage.
        if (start or end is not None) and (found := self.status(path)) and not found.is_folder:
            end = found.size_bytes if end is None else min(end, found.size_bytes)
            start = min(start, end)
        with transfers.Download(*self._locate(self._root / path), start, end) as download:
            # A missing file is reported here, and not by the first read.
            download.read(0)
            yield io.BufferedReader(download)

    def _names(self, path: str) -> list[str]:
        listing = self._call("GET", "LISTSTATUS", self._root / path)["FileStatuses"]["FileStatus"]
        # A file is listed as itself, with no name.
        return [entry["pathSuffix"] for entry in listing if entry["pathSuffix"]]

    def remove(self, path: str) -> None:
        self._remove(self._root / path)

    def size_bytes(self) -> int:
        try:
            summary = self._call("GET", "GETCONTENTSUMMARY", self._root)["ContentSummary"]
        except FileNotFoundError:
            return 0
        return int(summary["length"])

    def _create(
        self, target: PurePosixPath, content: "_Content", timeout_s: float, *, is_hurried: bool
    ) -> None:
        # Each try has its own name, since a DataNode that hung may still carry out an earlier one.
        temporary = target.with_name(temporary_name())

        def has_full_size() -> bool:
            found = self._status(temporary)
            return bool(found and 0 < found.size_bytes == content.size_bytes)

        try:
            hdfs, at = self._locate(temporary)
            check = has_full_size if is_hurried else None
            transfers.upload(hdfs, at, self._file_mode, content.pieces(), timeout_s, check)
            written = self._status(temporary)
            if not written or written.size_bytes != content.size_bytes:
                raise outage(hdfs.url, f"it did not store all of {target}")
            self._rename(temporary, target, written)
        except BaseException as error:
            self._leftovers.add(temporary)
            # If the NameNode is out of service, asking it again would only delay the error.
            if not isinstance(error, NoNameNodeError):
                self._remove_leftovers()
            raise

    def _rename(self, source: PurePosixPath, target: PurePosixPath, moving: Status) -> None:
        (hdfs, old), (other, new) = self._locate(source), self._locate(target)
        if hdfs is not other:
            raise OSError(errno.EXDEV, f"{source} and {target} are on different file systems")
        try:
            # Without an option, a rename onto a folder would move inside that folder.
            hdfs.call("PUT", "RENAME", old, destination=webhdfs.checked(new), renameoptions="NONE")
        except (FileExistsError, PermissionError):
            raise
        except OSError as error:
            # The reply may have been lost, and a repeat of the call would then miss its source.
            if not (found := self._status(target)):
                raise
            if found != moving:
                raise FileExistsError(f"{self._file_system}{target} is already there") from error

    def _make(self, folder: PurePosixPath, mode: int = PRIVATE_FOLDER) -> None:
        """Create one level at a time, since parents that HDFS makes itself inherit their mode."""
        if found := self._status(folder):
            if not found.is_folder:
                raise NotADirectoryError(f"{self._file_system}{folder} is a file")
            return
        # This fails for a folder that ViewFS has not mounted, which ends the climb.
        hdfs, at = self._locate(folder)
        if folder.name:
            self._make(folder.parent, mode_of_parents(mode))
        hdfs.call("PUT", "MKDIRS", at, permission=f"{mode:o}")

    def _status(self, path: PurePosixPath) -> Status | None:
        try:
            found = self._call("GET", "GETFILESTATUS", path)["FileStatus"]
        except FileNotFoundError:
            return None
        mode, is_folder = int(found["permission"], 8), found["type"] == "DIRECTORY"
        in_zone = bool(found.get("encBit"))
        return Status(found["owner"], mode, found["length"], found["fileId"], is_folder, in_zone)

    def _remove(self, path: PurePosixPath) -> None:
        self._call("DELETE", "DELETE", path, recursive="true")

    def _remove_leftovers(self) -> None:
        with contextlib.suppress(OutageError):
            for path in self._leftovers.copy():
                with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                    self._remove(path)
                self._leftovers.discard(path)

    def _call(self, method: str, operation: str, path: PurePosixPath, **options: str) -> Any:
        hdfs, at = self._locate(path)
        return hdfs.call(method, operation, at, **options)

    def _locate(self, path: PurePosixPath) -> tuple[webhdfs.WebHdfs, PurePosixPath]:
        settings = self._settings or site.current()
        file_system, at = locate(settings.conf, self._file_system, path)
        return webhdfs.client(settings, file_system, self._user), at


class _Content:
    """A source whose beginning is kept, so that an upload that fails early can be tried again."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._rest = _joined(pieces)
        self._beginning = bytearray()
        while len(self._beginning) < PIECE_BYTES and (piece := next(self._rest, b"")):
            self._beginning += piece
        self.size_bytes = len(self._beginning)
        self.is_small = self.size_bytes < PIECE_BYTES
        # Whether more than the beginning has been read.
        self.is_spent = False

    def pieces(self) -> Iterable[bytes]:
        if self._beginning:
            yield bytes(self._beginning)
        for piece in self._rest:
            self.is_spent = True
            self.size_bytes += len(piece)
            yield piece


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join the pieces of small files, since each costs a request's chunk. Large ones pass as is."""
    waiting, size_bytes = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (size_bytes := size_bytes + len(piece)) >= UPLOAD_PIECE_BYTES:
            yield b"".join(waiting)
            waiting, size_bytes = [], 0
    if size_bytes:
        yield b"".join(waiting)
