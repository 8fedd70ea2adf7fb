"""A job's outputs: the last listing of each worker in each attempt, as one tree. Calls block."""

import bisect
import contextlib
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.storage.checkpoints.files import from_message
from yarn_gpu.storage.documents import from_fields
from yarn_gpu.storage.entries import (
    CHECKPOINT,
    OUTPUT,
    WORK,
    DamagedError,
    Entry,
    Kind,
    Origin,
    folders_of,
    printable,
    top_of,
)
from yarn_gpu.storage.listings import Header, ListingName, Listings, latest
from yarn_gpu.storage.store import MAX_READ_BYTES, OutageError, Store, TooLargeError
from yarn_gpu.v1.output_pb2 import OutputFile, OutputManifest

# Format 1 of the job folder has these in place of listings.
_MANIFESTS = "outputs/manifests"
_MANIFEST_NAME = re.compile(r"(\d{1,9})-(\d{1,9})-(\d{1,9})\.json", re.ASCII)
# The job's user can write to its folder, so what one call reads is bounded.
_MAX_LISTED = 1_200_000
# Counts as one more file: so much of a manifest, or of the names of the folders above a file.
_BYTES_PER_FILE = 2000
_MAX_PATH_CHARACTERS = 4096
_MAX_WARNINGS = 20
_MAX_WARNING_CHARACTERS = 2000
_MAX_LINK_HOPS = 8
_TRIES = 3


class Output(NamedTuple):
    # As it is listed and downloaded.
    path: str
    entry: Entry
    attempt: int
    worker: int

    def to_message(self) -> OutputFile:
        path, entry = printable(self.path), self.entry
        return OutputFile(
            path=path,
            raw_path=os.fsencode(self.path) if path != self.path else b"",
            size_bytes=max(0, min(entry.size_bytes, 2**63)),
            sha256=printable(entry.sha256[:64]),
            mode=None if entry.mode is None else entry.mode & 0o777,
            attempt=self.attempt,
            worker=self.worker,
        )


class OutputFiles:
    """Lists a job's outputs, by merging the listings of all its attempts and workers."""

    def __init__(self, store: Store, first_attempt: int = 0, last_attempt: int = 0) -> None:
        """The attempts before `first_attempt` are left out, as are those after `last_attempt`."""
        # Whether the last listing has all the files that were stored.
        self.is_whole = True
        # The attempts that lack outputs, because a working folder was over the limit.
        self.over_limit: set[int] = set()
        self._first_attempt, self._last_attempt = first_attempt, last_attempt or math.inf
        self._store = store
        self._listings = Listings(store)
        self._budget = _MAX_LISTED
        self._warnings: list[str] = []

    def listing(
        self, only: int | None = None, workers: Collection[tuple[int, int]] | None = None
    ) -> tuple[list[Output], list[str]]:
        """The outputs by path, each from the last attempt that had it, and any warnings.

        If `workers` is given, it has pairs of an attempt and a worker, and only those are read.
        """
        for _ in range(_TRIES - 1):
            # A running job replaces its listing now and then.
            with contextlib.suppress(FileNotFoundError):
                return self._listing(only, workers)
        return self._listing(only, workers)

    def _listing(
        self, only: int | None, workers: Collection[tuple[int, int]] | None
    ) -> tuple[list[Output], list[str]]:
        self._budget, self._warnings, self.is_whole = _MAX_LISTED, [], True
        # Attempt 0 has only what `submit --from` copied, which is no output of this job.
        names = [name for name in latest(self._listings.names()) if name.attempt]
        matches = filter(None, map(_MANIFEST_NAME.fullmatch, self._store.names(_MANIFESTS)))
        manifests = sorted(tuple(map(int, match.groups())) for match in matches)
        if workers is not None:
            names = [name for name in names if (name.attempt, name.worker) in workers]
            manifests = [each for each in manifests if each[:2] in workers]
        attempts = {each[0] for each in (*names, *manifests) if only in (None, each[0])}
        tree, removed = _Tree(), set[str]()
        wanted = (each for each in attempts if self._first_attempt <= each <= self._last_attempt)
        for attempt in sorted(wanted, reverse=True):
            if self._budget <= 0:
                break
            own, own_removed = self._attempt_tree(attempt, names, manifests)
            for output in own.files.values():
                if output.path not in removed and tree.is_free(output.path):
                    tree.add(output)
            removed |= own_removed
        if self._budget <= 0:
            self.is_whole = False
            self._warnings.insert(0, "There are too many files to list. Ask for one attempt's.")
        warnings = [printable(text[:_MAX_WARNING_CHARACTERS]) for text in self._warnings]
        outputs = sorted(tree.files.values(), key=lambda output: printable(output.path))
        return outputs, warnings[:_MAX_WARNINGS]

    def _attempt_tree(
        self, attempt: int, names: list[ListingName], manifests: list[tuple[int, ...]]
    ) -> tuple["_Tree", set[str]]:
        """The attempt's files, and the paths of earlier attempts' files that it deleted."""
        by_worker: dict[int, list[tuple[str, Entry]]] = {}
        for worker in sorted({each[1] for each in manifests if each[0] == attempt}):
            numbers = [each[2] for each in manifests if each[:2] == (attempt, worker)]
            by_worker[worker] = self._read_manifests(attempt, worker, numbers)
        for name in names:
            if name.attempt == attempt and self._budget > 0:
                by_worker[name.worker] = self._read_listing(name)
        written = {
            entry.path
            for files in by_worker.values()
            for _, entry in files
            if entry.origin == Origin.WRITTEN
        }
        tree, removed = _Tree(), set()
        # The output folder goes first, so that its paths never depend on the working folder.
        for folder in (OUTPUT, WORK, CHECKPOINT):
            for worker, files in by_worker.items():
                for path, entry in files:
                    superseded = entry.origin != Origin.WRITTEN and entry.path in written
                    if top_of(entry.path) != folder or superseded:
                        continue
                    if entry.kind == Kind.REMOVED:
                        removed.add(path)
                    else:
                        tree.add_beside(Output(path, entry, attempt, worker))
        return tree, removed

    def _read_listing(self, name: ListingName) -> list[tuple[str, Entry]]:
        who = f"Attempt {name.attempt}, worker {name.worker}"
        try:
            header, entries = self._listings.read(name, self._budget)
        except DamagedError as error:
            self.is_whole = False
            self._warnings.insert(0, f"{who}: {error}, and was skipped.")
            header, entries = Header(), []
        self._budget -= 10
        self._warn(who, header.warnings, header.files_left)
        if header.is_over_limit and not header.has_output_dir:
            self.over_limit.add(name.attempt)
        return self._within_budget(_shown(entries, has_output_dir=header.has_output_dir))

    def _within_budget(self, files: Iterator[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
        taken = []
        for path, entry in files:
            if self._budget <= 0:
                break
            self._budget -= 1 + len(path) * path.count("/") // _BYTES_PER_FILE
            if len(path) <= _MAX_PATH_CHARACTERS:
                taken.append((path, entry))
        return taken

    def _warn(self, who: str, texts: list[str], files_left: int) -> None:
        self._warnings += [f"{who}: {text}" for text in texts[:_MAX_WARNINGS]]
        if files_left:
            self._warnings.append(
                f"{who}: the upload is still going on, or was cut short. "
                f"Files not stored: {files_left:,}."
            )
        del self._warnings[_MAX_WARNINGS:]

    def _read_manifests(
        self, attempt: int, worker: int, numbers: list[int]
    ) -> list[tuple[str, Entry]]:
        """In format 1 a worker lists its files bit by bit, and stores each under its own path."""
        files: list[tuple[str, Entry]] = []
        warnings, files_left = [], 0
        for number in numbers:
            if self._budget <= 0:
                break
            path = f"{_MANIFESTS}/{attempt}-{worker}-{number}.json"
            try:
                manifest = self._manifest(path)
                entries = [from_message(file) for file in manifest.files]
            except DamagedError:
                self.is_whole = False
                warnings.append(f"{path} cannot be read, and was skipped.")
                continue
            warnings += manifest.warnings[:_MAX_WARNINGS]
            files_left = manifest.files_left
            folder = f"outputs/attempt-{attempt}/worker-{worker}"
            files += self._within_budget(
                (entry.path, _in_output_folder(entry, folder)) for entry in entries
            )
        self._warn(f"Attempt {attempt}, worker {worker}", warnings, files_left)
        return files

    def _manifest(self, path: str) -> OutputManifest:
        self._budget -= 10
        try:
            data = self._store.read(path)
            self._budget -= len(data) // _BYTES_PER_FILE
            manifest = from_fields(json.loads(data), OutputManifest())
        except OutageError:
            raise
        except (OSError, ValueError, RecursionError) as error:
            if isinstance(error, TooLargeError):
                self._budget -= MAX_READ_BYTES // _BYTES_PER_FILE
            manifest = None
        if manifest is None or manifest.format != 1:
            raise DamagedError(path)
        return manifest


def _in_output_folder(entry: Entry, stored_folder: str) -> Entry:
    escaped = entry.path.replace("%", "%25").replace(":", "%3A")
    return Entry(
        f"{OUTPUT}/{entry.path}",
        size_bytes=entry.size_bytes,
        sha256=entry.sha256,
        stored_path=f"{stored_folder}/{escaped}",
    )


def _shown(entries: list[Entry], *, has_output_dir: bool) -> Iterator[tuple[str, Entry]]:
    """The files and removals under their paths as outputs. A link stands for its target."""
    by_path = {entry.path: entry for entry in entries}
    paths = sorted(by_path)
    for entry in entries:
        folder, _, path = entry.path.partition("/")
        if folder == CHECKPOINT:
            path = f"checkpoint-dir/{path}"
        elif folder != OUTPUT and (has_output_dir or folder != WORK):
            continue
        if entry.kind in (Kind.FILE, Kind.REMOVED):
            yield path, entry
        elif entry.kind == Kind.LINK:
            for rest, target in _link_content(entry, by_path, paths):
                yield path + rest, replace(target, path=entry.path + rest, origin=entry.origin)


def _link_content(
    link: Entry, by_path: Mapping[str, Entry], paths: list[str]
) -> Iterator[tuple[str, Entry]]:
    """The file that it leads to, or those of the folder, with the rest of their paths."""
    path = link.kept_target
    for _ in range(_MAX_LINK_HOPS):
        if (target := by_path.get(path)) and target.kind == Kind.LINK:
            path = target.kept_target
    if target and target.kind == Kind.FILE:
        yield "", target
    elif path and not link.path.startswith(f"{path}/"):
        # "0" follows "/", so these are the paths below the folder.
        start, end = (bisect.bisect_left(paths, path + mark) for mark in "/0")
        below = (by_path[paths[index]] for index in range(start, end))
        yield from ((each.path[len(path) :], each) for each in below if each.kind == Kind.FILE)


class _Tree:
    """Files that could all be in one folder: none is where another, or another's folder, is."""

    def __init__(self) -> None:
        self.files: dict[str, Output] = {}
        self._folders: set[str] = set()

    def is_free(self, path: str) -> bool:
        taken = path in self.files or path in self._folders
        return not (taken or any(folder in self.files for folder in folders_of(path)))

    def add(self, output: Output) -> None:
        self.files[output.path] = output
        self._folders.update(folders_of(output.path))

    def add_beside(self, output: Output) -> None:
        """Add the file, under `worker-N/` if other content already has its path."""
        path, version = output.path, 0
        if path in self.files and self.files[path].entry.sha256 == output.entry.sha256:
            return
        while not self.is_free(path):
            path = f"worker-{output.worker}{f'-v{version}' if version else ''}/{output.path}"
            if (version := version + 1) > 100:
                return
        self.add(output._replace(path=path))
