"""Makes a container's copy of a source, from the node's cache and from the store. Calls block.

The copy's folders are the container's own, and so are its smallest files. A job can therefore add,
remove and rename files without effect on another. A large file is a read-only hard link into the
cache. A job owns that too, so it could force a write. So only one container at a time gets the
link, and others copy the file, unless the disk is too small. `Copy.changed_file` finds the write.
"""

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from yarn_gpu.bundles.environment import copying
from yarn_gpu.storage.downloads import Reader, TreeWriter, reading_order
from yarn_gpu.storage.entries import Entry, Kind, printable
from yarn_gpu.storage.sources.cache import Cache, is_intact
from yarn_gpu.storage.sources.listing import Listing
from yarn_gpu.storage.store import PIECE_BYTES, Opener

_THREADS = 8
# Files that another container uses are copied if the disk has room for so many copies.
_ROOM_FOR = 2
# File systems cannot keep every time that a listing may have.
_MAX_TIME_NS = (2**31 - 1) * 10**9


class SourceChangedError(Exception):
    """A file is no longer as the listing says."""


class Copy:
    """The files of one listing, in a folder on the same disk as the cache."""

    def __init__(self, listing: Listing, folder: Path, cache: Cache) -> None:
        self.listing = listing
        self.folder = folder
        self.path = folder / listing.only
        self._cache = cache
        self._writer = TreeWriter(map(_read_only, listing.entries), folder.joinpath)
        self.total_bytes = sum(entry.size_bytes for entry in self._writer.files)
        self.done_bytes = 0
        self._counting = threading.Lock()
        # The files that other jobs may be using too, each with its inode.
        self._shared: list[tuple[Entry, int]] = []

    def make(self, opener: Opener, on_bytes: Callable[[int], None]) -> bool:
        """Returns whether anything had to be fetched.

        The folder may be there from an earlier attempt, whose changes to it are undone.
        """
        files = self._writer.files
        with tempfile.TemporaryDirectory(dir=self.folder.parent, ignore_cleanup_errors=True) as old:
            earlier = Path(old, "earlier") if self.folder.exists() else None
            if earlier:
                self.folder.rename(earlier)
            self.folder.mkdir()
            self._writer.prepare()
            missing = [e for e in files if not (self._take_earlier(e, earlier) or self._link(e))]
        self.done_bytes = self.total_bytes - sum(entry.size_bytes for entry in missing)
        own = _smallest(files)
        own_bytes = sum(entry.size_bytes for entry in own) if self._cache.max_bytes else 0
        if missing:
            self._fetch(missing, own_bytes, opener, on_bytes)
        elif own_bytes > self._cache.room_bytes():
            self._cache.make_room(own_bytes)
        for entry in own:
            self._unshare(entry, on_bytes)
        # One link is the cache's and one is ours, so a third is another container's.
        in_use = [e for e in files if os.lstat(f"{self.folder}/{e.path}").st_nlink > 2]
        if _ROOM_FOR * sum(entry.size_bytes for entry in in_use) <= self._cache.room_bytes():
            for entry in in_use:
                self._unshare(entry, on_bytes)
        statuses = ((entry, os.lstat(f"{self.folder}/{entry.path}")) for entry in files)
        self._shared = [(e, status.st_ino) for e, status in statuses if status.st_nlink > 1]
        self._writer.finish()
        return bool(missing)

    def changed_file(self) -> str:
        """The path of a file that is shared with other jobs and has been written to, or ""."""
        for entry, inode in self._shared:
            with contextlib.suppress(OSError):
                status = os.lstat(f"{self.folder}/{entry.path}")
                written = (status.st_size, status.st_mtime_ns) != (
                    entry.size_bytes,
                    entry.modified_ns,
                )
                # A job may replace its own link by another file.
                if status.st_ino == inode and written:
                    return printable(entry.path)
        return ""

    def discard(self, current: Listing) -> None:
        """Remove the copy. A file whose version has changed may have been read too late."""
        for version in {*self.listing.versions.values()} - {*current.versions.values()}:
            self._cache.drop(version)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _take_earlier(self, entry: Entry, earlier: Path | None) -> bool:
        """The cache may be too small to have the file."""
        with contextlib.suppress(OSError):
            if earlier and is_intact((earlier / entry.path).lstat(), entry):
                os.link(earlier / entry.path, self.folder / entry.path)
                return True
        return False

    def _link(self, entry: Entry) -> bool:
        return self._cache.link(self.listing.versions[entry.path], entry, self.folder / entry.path)

    def _fetch(
        self, missing: list[Entry], own_bytes: int, opener: Opener, on_bytes: Callable[[int], None]
    ) -> None:
        cache, to_cache, added_bytes = self._cache, set[str](), 0
        # What does not fit in the cache stays in this container alone.
        for entry in missing if cache.max_bytes else ():
            if self.done_bytes + added_bytes + entry.size_bytes <= cache.max_bytes:
                to_cache.add(entry.path)
                added_bytes += entry.size_bytes
        cache.make_room(self.total_bytes - self.done_bytes + own_bytes, added_bytes)

        def count(size_bytes: int) -> None:
            with self._counting:
                self.done_bytes += size_bytes
                on_bytes(size_bytes)

        def fetch_file(entry: Entry, reader: Reader) -> None:
            version = self.listing.versions[entry.path]
            with cache.fetching(version) if entry.path in to_cache else contextlib.nullcontext():
                if self._link(entry):
                    count(entry.size_bytes)
                    return
                # Other jobs may have filled the disk since.
                cache.check_room(entry.size_bytes)
                pieces = reader.read(entry) if entry.sha256 else _read(entry, opener)
                self._writer.write(entry, pieces, count)
                if entry.path in to_cache:
                    cache.add(version, self.folder / entry.path)

        def fetch_pack(entries: list[Entry]) -> None:
            with contextlib.closing(Reader(opener, "")) as reader:
                for entry in entries:
                    fetch_file(entry, reader)

        packs = itertools.groupby(
            sorted(missing, key=reading_order), lambda e: reading_order(e)[:2]
        )
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fetch_pack, (list(pack) for _, pack in packs)))
        # Jobs that fetched at the same time have each counted on the same room.
        cache.make_room()

    def _unshare(self, entry: Entry, on_bytes: Callable[[int], None]) -> None:
        file = self.folder / entry.path
        if file.lstat().st_nlink > 1:
            with file.open("rb", buffering=0) as shared:
                file.unlink()
                self._writer.write(entry, iter(lambda: shared.read(PIECE_BYTES), b""), on_bytes)
                # The job that has the link may have written to it meanwhile.
                if not is_intact(os.fstat(shared.fileno()), entry):
                    raise SourceChangedError(printable(entry.path))


def _read_only(entry: Entry) -> Entry:
    if entry.kind != Kind.FILE:
        return replace(entry, mode=None)
    modified_ns = min(max(0, entry.modified_ns), _MAX_TIME_NS)
    return replace(
        entry, mode=0o555 if (entry.mode or 0) & 0o100 else 0o444, modified_ns=modified_ns
    )


def _smallest(files: list[Entry]) -> list[Entry]:
    """The files that each container gets for itself, as many as can be copied in a moment."""
    by_size = sorted(files, key=lambda entry: entry.size_bytes)[: copying.MAX_DATA_FILES]
    totals = itertools.accumulate(entry.size_bytes for entry in by_size)
    return [
        e for e, total in zip(by_size, totals, strict=True) if total <= copying.LARGE_TOTAL_BYTES
    ]


def _read(entry: Entry, opener: Opener) -> Iterator[bytes]:
    """Read a file that has no checksum of ours. HDFS checks its own."""
    left_bytes = entry.size_bytes
    with (
        contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError),
        opener(entry.place).open(entry.stored_path) as file,
    ):
        while left_bytes >= 0 and (piece := file.read(PIECE_BYTES)):
            left_bytes -= len(piece)
            yield piece
        if not left_bytes:
            return
    raise SourceChangedError(printable(entry.path))
