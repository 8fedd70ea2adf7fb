"""Lays a checkpoint out in a container, from the node's copies or the store. Calls block."""

import contextlib
import functools
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from yarn_gpu.base.system import System
from yarn_gpu.storage.checkpoints.local_copies import LocalCopies, NoCopyError
from yarn_gpu.storage.downloads import Reader, TreeWriter, reading_order
from yarn_gpu.storage.entries import Entry, checked_path
from yarn_gpu.storage.store import Opener, check_space
from yarn_gpu.storage.uploads import OnBytes

_THREADS = 4
# A longer stretch of a pack that is not needed is worth another request.
_MAX_GAP_BYTES = 1 << 20


class Fetcher:
    """Reads several files or packs at once. Of a node's workers, only one fetches each."""

    def __init__(
        self,
        opener: Opener,
        job_folder: str,
        copies: LocalCopies,
        on_bytes: OnBytes,
        system: System,
    ) -> None:
        self._opener = opener
        self._job_folder = job_folder
        self._copies = copies
        self._on_bytes = on_bytes
        self._system = system
        self._names = functools.cache(lambda place, folder: set(opener(place).names(folder)))

    def lay_out(self, writer: TreeWriter, *, share: bool) -> None:
        """With `share`, what is fetched becomes the node's copy. Raises DamagedError."""
        needed_bytes = sum(entry.size_bytes for entry in writer.files)
        check_space(Path.cwd(), shutil.disk_usage(Path.cwd()).free, needed_bytes, "the checkpoint")
        writer.prepare()
        with self._system.thread_pool(_THREADS) as pool:
            list(pool.map(functools.partial(self._write, writer, share), _runs(writer.files)))
        writer.finish(relink=True)

    def _write(self, writer: TreeWriter, share: bool, run: list[Entry]) -> None:
        missing = self._copy(writer, run)
        while missing:
            with self._copies.turn(run[0]) if share else contextlib.nullcontext(True) as is_ours:
                # Another worker's turn may have ended just before ours began.
                if is_ours:
                    self._download(writer, self._copy(writer, missing), share)
                    return
            missing = self._copy(writer, missing)

    def _copy(self, writer: TreeWriter, entries: list[Entry]) -> list[Entry]:
        """Write the entries that the node has a copy of, and return the others."""
        missing = []
        for entry in entries:
            try:
                pieces = self._copies.read(entry)
                # Later checkpoints may refer to this content, so a copy must not hide its loss.
                if not self._is_stored(entry):
                    raise NoCopyError
                writer.write(entry, pieces, self._on_bytes)
            except NoCopyError:
                missing.append(entry)
        return missing

    def _is_stored(self, entry: Entry) -> bool:
        folder, name = posixpath.split(checked_path(entry.stored_path))
        return name in self._names(entry.place or self._job_folder, folder)

    def _download(self, writer: TreeWriter, entries: list[Entry], share: bool) -> None:
        for run in _runs(entries):
            end = None if run[0].offset is None else max(map(_end_of, run))
            with contextlib.closing(Reader(self._opener, self._job_folder, end)) as reader:
                for entry in run:
                    file = writer.write(entry, reader.read(entry), self._on_bytes)
                    if share:
                        self._copies.share(entry, file)


def _runs(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """The entries that each request reads: one file, or a stretch of one pack."""
    run: list[Entry] = []
    for entry in sorted(entries, key=reading_order):
        if run and not (
            reading_order(entry)[:2] == reading_order(run[-1])[:2]
            and (entry.offset or 0) - _end_of(run[-1]) <= _MAX_GAP_BYTES
        ):
            yield run
            run = []
        run.append(entry)
    if run:
        yield run


def _end_of(entry: Entry) -> int:
    return (entry.offset or 0) + entry.size_bytes
