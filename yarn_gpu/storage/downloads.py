"""Reads stored files, and lays them out in a local folder as they were. Calls block."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from yarn_gpu.storage.entries import DamagedError, Entry, Kind, checked_path, printable
from yarn_gpu.storage.store import PIECE_BYTES, CorruptFileError, Opener, remove_path
from yarn_gpu.storage.uploads import OnBytes

# A job's owner can write any number into a manifest, and a file system refuses to seek to some.
_MAX_OFFSET = 1 << 40
# From this size on, a file is worth a thread that writes it.
_WRITE_BEHIND_BYTES = 32 << 20


class Reader:
    """Reads entries' content. Files of one pack cost one open if they are read in its order."""

    def __init__(self, opener: Opener, job_folder: str, end: int | None = None) -> None:
        """With `end`, all entries are in one pack, and none reaches beyond that offset."""
        self._end = end
        self._opener = opener
        self._job_folder = job_folder
        self._closing = contextlib.ExitStack()
        self._open: tuple[tuple[str, str], IO[bytes]] | None = None
        self._position = 0

    def close(self) -> None:
        self._open = None
        self._closing.close()

    def read(self, entry: Entry) -> Iterator[bytes]:
        """The entry's content in pieces, and never more than its size. Raises DamagedError."""
        digest, name = hashlib.sha256(), printable(entry.path)
        try:
            source = self._seek(entry)
            for piece in self._take(source, entry.size_bytes):
                digest.update(piece)
                yield piece
            is_longer = entry.offset is None and bool(source.read(1))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise DamagedError(f"{name} is missing") from None
        except CorruptFileError:
            raise DamagedError(f"{name} fails HDFS's checksum") from None
        if is_longer or digest.hexdigest() != entry.sha256:
            raise DamagedError(f"{name} does not match its checksum")

    def _seek(self, entry: Entry) -> IO[bytes]:
        place, path = location = entry.place or self._job_folder, checked_path(entry.stored_path)
        offset = entry.offset or 0
        if not 0 <= offset <= _MAX_OFFSET:
            raise DamagedError(f"{printable(entry.path)} lies outside its pack")
        if self._open is None or self._open[0] != location or self._position > offset:
            self.close()
            part = self._opener(place).open_part(path, offset, self._end)
            self._open, self._position = (location, self._closing.enter_context(part)), offset
        for _ in self._take(self._open[1], offset - self._position):
            pass
        return self._open[1]

    def _take(self, source: IO[bytes], count: int) -> Iterator[bytes]:
        while count > 0 and (piece := source.read(min(count, PIECE_BYTES))):
            count -= len(piece)
            self._position += len(piece)
            yield piece


def reading_order(entry: Entry) -> tuple[str, str, int, int]:
    """A sort key that puts the files of each pack together, and others in order of their paths."""
    if entry.offset is None:
        return "", entry.path, 0, 0
    return entry.stored_path, entry.place, entry.offset, entry.size_bytes


class TreeWriter:
    """Creates entries on disk. No entry is written through a link, since links are made last."""

    def __init__(
        self,
        entries: Iterable[Entry],
        local: Callable[[str], Path],
        link_target: Callable[[Entry], str] = lambda entry: entry.target,
    ) -> None:
        """`local` says where a path goes. What is in an entry's way there is replaced."""
        self._entries = sorted(entries, key=lambda entry: checked_path(entry.path))
        self._local = local
        self._link_target = link_target
        self.files = [entry for entry in self._entries if entry.kind == Kind.FILE]

    def prepare(self) -> None:
        """Make the folders, and clear the way for the rest."""
        for entry in self._entries:
            if entry.kind == Kind.REMOVED:
                remove_path(self._local(entry.path))
        made: set[str] = set()
        for entry in self._entries:
            if entry.kind != Kind.REMOVED:
                is_folder = entry.kind == Kind.FOLDER
                self._make_folder(entry.path if is_folder else os.path.dirname(entry.path), made)
                if not is_folder:
                    remove_path(self._local(entry.path))

    def _make_folder(self, path: str, made: set[str]) -> None:
        missing = []
        while path and path not in made:
            missing.append(path)
            path = os.path.dirname(path)
        for each in reversed(missing):
            folder = self._local(each)
            if folder.is_symlink() or not folder.is_dir():
                folder.unlink(missing_ok=True)
                folder.mkdir()
            made.add(each)

    def write(self, entry: Entry, pieces: Iterable[bytes], on_bytes: OnBytes) -> Path:
        """Returns the new file. After an error there is none, so another source can be tried."""
        file = self._local(entry.path)
        try:
            out = file.open("xb")
        except FileExistsError:
            raise DamagedError(f"its manifest has {printable(entry.path)} twice") from None
        try:
            with out:
                if entry.size_bytes >= _WRITE_BEHIND_BYTES:
                    _write_behind(out, pieces, on_bytes)
                else:
                    for piece in pieces:
                        on_bytes(out.write(piece))
        except Exception:
            file.unlink(missing_ok=True)
            raise
        if entry.mode is not None:
            file.chmod(entry.mode & 0o777)
        # Programs find their newest save by its time.
        with contextlib.suppress(OverflowError):
            os.utime(file, ns=(entry.modified_ns, entry.modified_ns))
        return file

    def finish(self, *, relink: bool = False) -> None:
        """With `relink`, a copy of a link's target becomes the link again if the target is here."""
        for entry in self._entries:
            file = self._local(entry.path)
            if relink and entry.kind == Kind.FILE and entry.target and self._has_target(entry):
                file.unlink()
            elif entry.kind != Kind.LINK:
                continue
            try:
                file.symlink_to(self._link_target(entry))
            except (FileExistsError, FileNotFoundError, ValueError):
                raise DamagedError(f"the link {printable(entry.path)} cannot be made") from None
        # The innermost folders come first, since an outer one may be read-only.
        for entry in reversed(self._entries):
            if entry.kind == Kind.FOLDER and entry.mode is not None:
                self._local(entry.path).chmod(entry.mode & 0o1777)

    def _has_target(self, entry: Entry) -> bool:
        try:
            found = (self._local(entry.path).parent / self._link_target(entry)).stat()
        except OSError:
            return False
        return (found.st_size, found.st_mtime_ns) == (entry.size_bytes, entry.modified_ns)


def _write_behind(out: IO[bytes], pieces: Iterable[bytes], on_bytes: OnBytes) -> None:
    """Write each piece while the next one is read and hashed."""
    with ThreadPoolExecutor(1) as disk:
        writing = disk.submit(out.write, b"")
        for piece in pieces:
            on_bytes(writing.result())
            writing = disk.submit(out.write, piece)
        on_bytes(writing.result())
