"""What a job's workers kept of their output folders. Calls block.

Files lie under `outputs/attempt-N/worker-N/`. A worker lists them as it goes, in numbered
manifests that also say how many are left, so an upload that is cut short loses only the rest.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from yarn_gpu.storage.checkpoint_files import DamagedError, checked_path, read_file
from yarn_gpu.storage.documents import FORMAT, encode, from_fields, to_fields
from yarn_gpu.storage.store import MAX_READ_BYTES, OutageError, Store, TooLargeError
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile
from yarn_gpu.v1.output_pb2 import OutputFile, OutputManifest

_MANIFESTS = "outputs/manifests"
_NAME = re.compile(r"(\d{1,9})-(\d{1,9})-(\d{1,9})\.json", re.ASCII)
# The job's user can write to its folder, so what one call reads is bounded.
_MAX_LISTED = 100_000
# Counts as one more file: so much of a manifest, or of the names of the folders above a file.
_BYTES_PER_FILE = 2000
_MAX_PATH_CHARACTERS = 1024
_MAX_WARNINGS = 20
_MAX_WARNING_CHARACTERS = 2000


class Kept(NamedTuple):
    file: OutputFile
    # As its worker had it.
    path: str


class OutputFiles:
    def __init__(self, store: Store) -> None:
        self.store = store

    def location(self, attempt: int, worker: int, path: str) -> str:
        # HDFS refuses a colon, and names often have a time in them.
        escaped = path.replace("%", "%25").replace(":", "%3A")
        return f"outputs/attempt-{attempt}/worker-{worker}/{escaped}"

    def publish(self, attempt: int, worker: int, number: int, manifest: OutputManifest) -> None:
        manifest.format = FORMAT
        # Only this worker writes it, so one that is there is from a try whose reply was lost.
        with contextlib.suppress(FileExistsError):
            path = f"{_MANIFESTS}/{attempt}-{worker}-{number}.json"
            self.store.create(path, encode(to_fields(manifest)))

    def listing(self, only: int | None = None) -> tuple[list[Kept], list[str]]:
        """By path, each from the last attempt that had it; and the warnings."""
        matches = filter(None, map(_NAME.fullmatch, self.store.names(_MANIFESTS)))
        numbers: dict[int, dict[int, list[int]]] = {}
        for attempt, worker, number in sorted(tuple(map(int, m.groups())) for m in matches):
            if only in (None, attempt):
                numbers.setdefault(attempt, {}).setdefault(worker, []).append(number)
        tree, warnings, budget = _Tree(), [], _MAX_LISTED
        for attempt, workers in reversed(numbers.items()):
            own = _Tree()
            for worker, parts in workers.items():
                who, left = f"Attempt {attempt}, worker {worker}", 0
                for number in parts:
                    if budget <= 0:
                        break
                    manifest, size_bytes = self._manifest(f"{attempt}-{worker}-{number}.json")
                    budget -= 10 + size_bytes // _BYTES_PER_FILE
                    left = manifest.files_left
                    warnings += [f"{who}: {text}" for text in manifest.warnings[:_MAX_WARNINGS]]
                    del warnings[_MAX_WARNINGS:]
                    for file in manifest.files:
                        if budget <= 0:
                            break
                        budget -= 1 + len(file.path) * file.path.count("/") // _BYTES_PER_FILE
                        own.add_beside(attempt, worker, file)
                if left:
                    warnings.append(
                        f"{who}: the upload is still going on, or was cut short. "
                        f"Files not stored: {left:,}."
                    )
            for kept in own.files.values():
                if tree.is_free(kept.file.path):
                    tree.add(kept)
        if budget <= 0:
            warnings.insert(0, "There are too many files to list. Ask for one attempt's.")
        shown = [text[:_MAX_WARNING_CHARACTERS] for text in warnings[:_MAX_WARNINGS]]
        return [tree.files[path] for path in sorted(tree.files)], shown

    def read(self, kept: Kept) -> Iterator[bytes]:
        """In pieces. Raises DamagedError."""
        file = kept.file
        stored = CheckpointFile(
            path=file.path,
            stored_path=self.location(file.attempt, file.worker, kept.path),
            size_bytes=file.size_bytes,
            sha256=file.sha256,
        )
        return read_file(Checkpoint(), stored, lambda _place: self.store)

    def _manifest(self, name: str) -> tuple[OutputManifest, int]:
        """With how many bytes were read for it."""
        size_bytes = 0
        with contextlib.suppress(ValueError, RecursionError, DamagedError):
            try:
                size_bytes = len(data := self.store.read(f"{_MANIFESTS}/{name}"))
                fields = json.loads(data)
            except TooLargeError:
                fields, size_bytes = None, MAX_READ_BYTES
            except OutageError:
                raise
            except OSError:
                fields = None
            manifest = from_fields(fields, OutputManifest())
            if manifest is not None and manifest.format == FORMAT:
                paths = [checked_path(file.path) for file in manifest.files]
                if max(map(len, paths), default=0) <= _MAX_PATH_CHARACTERS:
                    return manifest, size_bytes
        warning = f"{_MANIFESTS}/{name} cannot be read, and was skipped."
        return OutputManifest(warnings=[warning]), size_bytes


def check_path(path: str) -> None:
    if len(path) > _MAX_PATH_CHARACTERS:
        raise OSError(f"its path is over {_MAX_PATH_CHARACTERS} characters")
    if path != path.encode(errors="replace").decode():
        raise OSError("its name is not UTF-8")


class _Tree:
    """Files that could all be in one folder: none is where another, or another's folder, is."""

    def __init__(self) -> None:
        self.files: dict[str, Kept] = {}
        self._folders: set[str] = set()

    def is_free(self, path: str) -> bool:
        taken = path in self.files or path in self._folders
        return not (taken or any(folder in self.files for folder in folders_of(path)))

    def add(self, kept: Kept) -> None:
        self.files[kept.file.path] = kept
        self._folders.update(folders_of(kept.file.path))

    def add_beside(self, attempt: int, worker: int, file: CheckpointFile) -> None:
        """Under another path if a lower worker has other content at its own."""
        path, version = file.path, 0
        if path in self.files and self.files[path].file.sha256 == file.sha256:
            return
        while not self.is_free(path):
            path = f"worker-{worker}{f'-v{version}' if version else ''}/{file.path}"
            if (version := version + 1) > 100:
                return
        shown = OutputFile(
            path=path,
            size_bytes=file.size_bytes,
            sha256=file.sha256[:64],
            attempt=attempt,
            worker=worker,
        )
        self.add(Kept(shown, file.path))


def folders_of(path: str) -> Iterator[str]:
    """Outermost first."""
    return (path[: slash.start()] for slash in re.finditer("/", path))
