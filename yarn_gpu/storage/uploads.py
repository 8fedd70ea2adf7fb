"""Uploads local files to a store, for checkpoints and kept folders alike. Calls block."""

import hashlib
import os
import stat
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.base.system import System
from yarn_gpu.storage.entries import Entry, printable
from yarn_gpu.storage.store import UPLOAD_PIECE_BYTES, Store

# This is called, from several threads, with how many more bytes have moved.
OnBytes = Callable[[int], None]
# What became of each file of one upload, by path.
Uploaded = dict[str, Entry | OSError]

# HDFS takes about as long to create and close a file as to write this much, so smaller ones are
# packed.
SMALL_BYTES = 4 << 20
# A kept folder's pack is lost as a whole if a stop cuts it short, so it stays this small.
_PACK_BYTES = 32 << 20
# A checkpoint's pack may be larger. With the file that fills it, it still fits in one HDFS block.
_MAX_PACK_BYTES = (128 << 20) - SMALL_BYTES
_PACK_FILES = 4000
# Each open file on HDFS buffers several megabytes, so few large ones are sent at once.
_LARGE_THREADS = 4
_SMALL_THREADS = 16
# A large file's sample is this many blocks, spread evenly over it.
_SAMPLE_BLOCKS, _SAMPLE_BLOCK_BYTES = 32, 4096
_MAX_SAMPLES = 20_000


class ChangedError(OSError):
    """The job changed or deleted a file while it was being read."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{printable(path)} changed while it was being stored")


class Source(NamedTuple):
    """A local file, and what its entry will say if the file stays as it is."""

    file: str
    entry: Entry
    # A log may grow meanwhile. Only the part that the entry covers is stored.
    may_grow: bool = False


class Uploader:
    """Runs uploads in parallel. Small ones never wait behind large ones."""

    def __init__(
        self, on_bytes: OnBytes, system: System, samples: Iterable[tuple[str, bytes]] = ()
    ) -> None:
        """`samples` are those of files that are stored already, each after its checksum."""
        self.system = system
        self._on_bytes = on_bytes
        self._large = system.thread_pool(_LARGE_THREADS)
        self._packs = system.thread_pool(_LARGE_THREADS)
        self._small = system.thread_pool(_SMALL_THREADS)
        # By checksum, the samples of the large files that were read last.
        self._samples = OrderedDict(samples)

    def submit(self, work: Callable[[], Uploaded], sources: Sequence[Source]) -> Future[Uploaded]:
        """Run `work`, which uploads `sources`, in the threads that suit their size."""
        if sum(source.entry.size_bytes for source in sources) < SMALL_BYTES:
            return self._small.submit(work)
        return (self._packs if len(sources) > 1 else self._large).submit(work)

    def upload(self, store: Store, folder: str, name: str, sources: Sequence[Source]) -> Uploaded:
        """Store one file, or several as a pack, as `name` in `folder`. Entries get that name.

        A local file's error is that file's result. An error of the store is raised.
        """
        size_bytes = sum(source.entry.size_bytes for source in sources)
        store.check_room(size_bytes, "the upload")
        results: Uploaded = {}

        def pieces() -> Iterator[bytes]:
            results.clear()
            offset = 0
            for source in sources:
                start, digest, path = offset, hashlib.sha256(), source.entry.path
                sample = sample_of(source)
                try:
                    for piece in read_source(source):
                        digest.update(piece)
                        offset += len(piece)
                        self._on_bytes(len(piece))
                        yield piece
                except OSError as error:
                    results[path] = error
                    if len(sources) == 1:
                        raise _AbandonedError from None
                else:
                    self._note_sample(digest.hexdigest(), sample)
                    results[path] = replace(
                        source.entry,
                        sha256=digest.hexdigest(),
                        stored_path=name,
                        offset=start if len(sources) > 1 else None,
                    )

        try:
            store.upload(f"{folder}/{name}" if folder else name, pieces)
        except _AbandonedError:
            return results
        # Empty files move no bytes, but storing them is progress too.
        self._on_bytes(1)
        return results

    def find_same(self, source: Source, stored: Iterable[Entry]) -> Entry | None:
        """The one of `stored` that has the file's content. Raises an error of the local file.

        Most saves rewrite a file at the same size. A sample shows that it differs, so that it is
        read only once, by its upload. Only a checksum shows that it is the same.
        """
        same_size = [entry for entry in stored if entry.size_bytes == source.entry.size_bytes]
        sample = sample_of(source) if same_size else None
        alike = [entry for entry in same_size if self._samples.get(entry.sha256, sample) == sample]
        if not alike:
            return None
        digest = hashlib.sha256()
        for piece in read_source(source):
            digest.update(piece)
            self._on_bytes(len(piece))
        self._note_sample(checksum := digest.hexdigest(), sample)
        return next((entry for entry in alike if entry.sha256 == checksum), None)

    def _note_sample(self, checksum: str, sample: bytes | None) -> None:
        if sample:
            self._samples[checksum] = sample
            if len(self._samples) > _MAX_SAMPLES:
                self._samples.popitem(last=False)

    def close(self) -> None:
        for pool in (self._large, self._packs, self._small):
            pool.shutdown(wait=False, cancel_futures=True)


class _AbandonedError(Exception):
    """Ends the upload of a file that could not be read, so that the store keeps nothing of it."""


def sample_of(source: Source) -> bytes | None:
    """A digest of a few blocks. None for a small file, and for one that cannot be read."""
    if (size_bytes := source.entry.size_bytes) < SMALL_BYTES:
        return None
    digest, last = hashlib.sha256(), size_bytes - _SAMPLE_BLOCK_BYTES
    try:
        with open(os.open(source.file, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            for number in range(_SAMPLE_BLOCKS):
                offset = last * number // (_SAMPLE_BLOCKS - 1)
                digest.update(os.pread(file.fileno(), _SAMPLE_BLOCK_BYTES, offset))
    except OSError:
        return None
    return digest.digest()


def fastest_pack_bytes(total_bytes: int) -> int:
    """The size that gives the fewest packs while each thread still gets one.

    A DataNode often sleeps for 0.4 s when it closes a file, and that holds up its other uploads.
    """
    return min(max(total_bytes // _LARGE_THREADS + 1, _PACK_BYTES), _MAX_PACK_BYTES)


def batches(sources: Iterable[Source], pack_bytes: int = _PACK_BYTES) -> Iterator[list[Source]]:
    """The sources of each upload: a pack of small files, or one file. A size of 0 packs none."""
    batch: list[Source] = []
    size_bytes = 0
    for source in sources:
        if source.entry.size_bytes >= SMALL_BYTES:
            yield [source]
            continue
        batch.append(source)
        size_bytes += source.entry.size_bytes
        if size_bytes >= pack_bytes or len(batch) >= _PACK_FILES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def read_source(source: Source) -> Iterator[bytes]:
    """Read the file in pieces. Raises ChangedError if it is not as its entry describes."""
    entry = source.entry

    def check(found: os.stat_result) -> None:
        same = (found.st_size, found.st_mtime_ns) == (entry.size_bytes, entry.modified_ns)
        grown = source.may_grow and found.st_size > entry.size_bytes
        if not (stat.S_ISREG(found.st_mode) and (same or grown)):
            raise ChangedError(entry.path)

    try:
        # Without O_NONBLOCK, a pipe that has taken the file's place would hang us.
        descriptor = os.open(source.file, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        raise ChangedError(entry.path) from None
    try:
        left = entry.size_bytes
        while left:
            check(os.fstat(descriptor))
            if not (piece := os.read(descriptor, min(left, UPLOAD_PIECE_BYTES))):
                raise ChangedError(entry.path)
            left -= len(piece)
            yield piece
        check(os.fstat(descriptor))
    finally:
        os.close(descriptor)
