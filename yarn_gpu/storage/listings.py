"""The lists of a job's kept files, in its folder. Calls block.

A listing says what one worker's folders held at one moment, and where each file's content lies.
Listings are numbered in the order of those moments. While its files are being uploaded, a listing
is written in several editions, and each replaces the one before. Outputs are the last listing of
each worker, and a checkpoint names the ones that belong to it.
"""

import contextlib
import gzip
import io
import json
import re
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Literal, NamedTuple

import msgspec

from yarn_gpu.storage.documents import FORMAT
from yarn_gpu.storage.entries import OUTPUT, DamagedError, Entry, Kind, checked_path, top_of
from yarn_gpu.storage.store import MAX_READ_BYTES, CorruptFileError, Store
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, ListingId

_FOLDER = "files/listings"
_NAME = re.compile(r"(\d{1,9})-(\d{1,9})-(\d{1,9})-(\d{1,9})(\.expired)?\.jsonl\.gz", re.ASCII)
_ENTRIES_IN_A_LINE = 1000
# The job's user can write anything into its folder, so what is read of a listing is bounded.
_MAX_BYTES = 2 << 30


class ListingName(NamedTuple):
    attempt: int
    worker: int
    number: int
    edition: int
    # Its checkpoints were pruned, and with them all its files but those of the output folder.
    expired: bool = False

    @property
    def path(self) -> str:
        suffix = ".expired" if self.expired else ""
        return f"{_FOLDER}/{'-'.join(map(str, self[:4]))}{suffix}.jsonl.gz"


class Header(msgspec.Struct):
    """A listing's first line."""

    format: Literal[2] = FORMAT
    # By folder, the stored files and packs that its entries refer to.
    stored: dict[str, list[str]] = {}
    # How many files were not stored, or are here as they were at an earlier moment.
    files_left: int = 0
    # Set only in the last listing of an attempt whose ranks finished.
    finished: bool = False
    # The job had `output_dir`, so only that folder's files are outputs.
    has_output_dir: bool = False
    # The working folder was over the operator's limit, so only its newest files are here.
    is_over_limit: bool = False
    warnings: list[str] = []


def content_folder(attempt: int, worker: int) -> str:
    return f"files/attempt-{attempt}/worker-{worker}"


def resolve(wanted: ListingId, names: Iterable[ListingName]) -> ListingName | None:
    """The stored listing for `wanted`: an earlier one if nothing changed or its upload failed."""
    own = (name for name in names if name[:2] == (wanted.attempt, wanted.worker))
    return max((name for name in own if name.number <= wanted.number), default=None)


def latest(names: Iterable[ListingName]) -> list[ListingName]:
    """The last listing of each worker in each attempt."""
    return list({name[:2]: name for name in sorted(names)}.values())


class Listings:
    """Writes, reads and prunes the listings of one job."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._headers: dict[ListingName, Header] = {}

    def names(self) -> list[ListingName]:
        matches = filter(None, map(_NAME.fullmatch, self.store.names(_FOLDER)))
        return [
            ListingName(int(m[1]), int(m[2]), int(m[3]), int(m[4]), bool(m[5])) for m in matches
        ]

    def write(
        self,
        name: ListingName,
        header: Header,
        entries: Sequence[Entry],
        reserved: Sequence[Entry] = (),
    ) -> None:
        """Fills in `header.stored`, the content that pruning must leave. Safe to repeat.

        That includes the content of `reserved`, which a later listing may need.
        """
        stored: dict[str, set[str]] = {}
        for entry in (*entries, *reserved):
            if entry.kind == Kind.FILE:
                stored.setdefault(top_of(entry.path), set()).add(entry.stored_path)
        header.stored = {folder: sorted(paths) for folder, paths in stored.items()}
        with tempfile.SpooledTemporaryFile(4 << 20) as file:
            # Python's own JSON is used, since it keeps the surrogates of names that are not UTF-8.
            with gzip.open(file, "wt", compresslevel=1) as lines:
                print(json.dumps(msgspec.structs.asdict(header)), file=lines)
                for start in range(0, len(entries), _ENTRIES_IN_A_LINE):
                    rows = map(msgspec.structs.astuple, entries[start : start + _ENTRIES_IN_A_LINE])
                    # The last two fields, `place` and `worker`, are never stored.
                    print(json.dumps([row[:-2] for row in rows], separators=(",", ":")), file=lines)
            file.seek(0)
            # Only one worker writes it, so one that is there is from a try whose reply was lost.
            with contextlib.suppress(FileExistsError):
                self.store.create_from(name.path, file)

    def header(self, name: ListingName) -> Header:
        if name not in self._headers:
            with self._lines(name) as lines:
                self._headers[name] = msgspec.convert(next(lines, None), Header)
        return self._headers[name]

    def read(
        self, name: ListingName, max_entries: float = float("inf")
    ) -> tuple[Header, list[Entry]]:
        """Raises DamagedError, or FileNotFoundError if a later listing has just replaced it."""
        entries: list[Entry] = []
        with self._lines(name) as lines:
            header = msgspec.convert(next(lines, None), Header)
            for line in lines:
                for entry in msgspec.convert(line, list[Entry]):
                    if entry.place or entry.worker is not None or "/" not in entry.path:
                        raise DamagedError(f"{name.path} has an entry that is none of ours")
                    if top_of(checked_path(entry.path)) == OUTPUT or not name.expired:
                        entries.append(entry)
                if len(entries) >= max_entries:
                    break
        return header, entries

    @contextlib.contextmanager
    def _lines(self, name: ListingName) -> Iterator[Iterator[object]]:
        def parsed(file: IO[bytes]) -> Iterator[object]:
            with gzip.GzipFile(fileobj=file) as zipped:
                while zipped.tell() < _MAX_BYTES and (line := zipped.readline(MAX_READ_BYTES)):
                    yield json.loads(line)

        damage = (ValueError, msgspec.ValidationError, RecursionError, EOFError, zlib.error)
        unreadable = (CorruptFileError, IsADirectoryError, io.UnsupportedOperation)
        try:
            with self.store.open(name.path) as file:
                yield parsed(file)
        except (*damage, gzip.BadGzipFile, *unreadable):
            raise DamagedError(f"{name.path} cannot be read") from None

    def prune(self, dropped: Collection[Checkpoint], kept: Collection[Checkpoint]) -> None:
        """Remove the listings of `dropped`, and the content that no other listing needs.

        An attempt's last listing stays, as its outputs. If the attempt did not finish and has no
        checkpoint left, a later one went on from it, so only its output folder is kept.
        """
        if not any(checkpoint.listings for checkpoint in dropped):
            return
        names = self.names()
        needed = {resolve(each, names) for checkpoint in kept for each in checkpoint.listings}
        newest = max(kept, key=lambda checkpoint: checkpoint.attempt)
        late = {each.worker for each in newest.listings if not resolve(each, names)}
        had_files = {e.worker for old in dropped for e in old.listings if resolve(e, names)}
        if late and (len(late) == len(newest.listings) or late & had_files):
            # Its listings are still on their way, and may need all that it was restored from.
            return
        last = set(latest(names))
        unneeded = {resolve(each, names) for checkpoint in dropped for each in checkpoint.listings}
        removed = [name for name in unneeded - needed - last if name]
        expired = [
            name
            for name in last - needed
            if not name.expired
            and _was_continued(name.attempt, dropped, kept)
            and not self._readable_header(name).finished
        ]
        # A worker that was killed has left listings and content that it meant to remove.
        owners = {name[:2] for name in expired}
        removed += (n for n in names if n[:2] in owners and n not in {*removed, *needed, *last})
        garbage = self._content(removed + expired)
        for folder in (content_folder(*owner) for owner in owners):
            garbage.update(f"{folder}/{name}" for name in self.store.names(folder))
        garbage -= self._content(name for name in needed | last if name and name not in expired)
        garbage -= self._content(name._replace(expired=True) for name in expired)
        self._headers = {name: self._headers[name] for name in self._headers.keys() - removed}
        # This order ensures that no listing ever refers to content that is gone.
        for name in removed:
            self.store.remove(name.path)
        for name in expired:
            self.store.move(name.path, name._replace(expired=True).path)
        for path in sorted(garbage):
            if path.startswith("files/attempt-"):
                with contextlib.suppress(DamagedError):
                    self.store.remove(checked_path(path))

    def _content(self, names: Iterable[ListingName]) -> set[str]:
        paths: set[str] = set()
        for name in names:
            # One that is about to expire is still stored under its old name.
            header = self._headers.get(name._replace(expired=False)) or self._readable_header(name)
            for folder, stored in header.stored.items():
                if folder == OUTPUT or not name.expired:
                    paths.update(stored)
        return paths

    def _readable_header(self, name: ListingName) -> Header:
        try:
            return self.header(name)
        except DamagedError:
            # Nobody can use its content. Its owner may want to look at it, so it stays as it is.
            return Header(finished=True)


def _was_continued(
    attempt: int, dropped: Iterable[Checkpoint], kept: Collection[Checkpoint]
) -> bool:
    """Whether the attempt lies between a dropped checkpoint and the next kept one."""
    return any(
        old.attempt
        <= attempt
        < min((new.attempt for new in kept if new.attempt >= old.attempt), default=0)
        for old in dropped
    )
