"""A worker's output folder, and storing what is in it when an attempt ends. Calls block."""

import functools
import itertools
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from yarn_gpu.errors import BadInputError
from yarn_gpu.storage.checkpoint_files import MAX_FILES, OnBytes, check_space, upload_file
from yarn_gpu.storage.output_files import OutputFiles, check_path
from yarn_gpu.storage.store import OutageError
from yarn_gpu.v1.checkpoint_pb2 import CheckpointFile
from yarn_gpu.v1.output_pb2 import OutputManifest

Result = TypeVar("Result")

_THREADS = 4
_PUBLISH_EVERY_S = 1.0
_MAX_WARNINGS = 10
_TRIES = 3
_RETRY_S = 2.0


def make_output_dir(workdir: Path, name: str | None, round_number: int) -> Path:
    if name is None:
        shutil.rmtree(f"outputs-{round_number - 1}", ignore_errors=True)
        folder = Path(f"outputs-{round_number}").resolve()
    elif not (folder := (workdir / name).resolve()).is_relative_to(workdir.resolve()):
        raise BadInputError(f"output_dir: {name} leads out of the working folder. Name another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise BadInputError(f"output_dir: {name} is a file. Name a folder.") from None
    return folder


def may_hold_files(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return folder.is_symlink() or any(entries)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


class Outputs:
    def __init__(
        self, folder: Path, files: OutputFiles, attempt: int, worker: int, on_bytes: OnBytes
    ) -> None:
        self._folder = folder
        self._files = files
        self._attempt = attempt
        self._worker = worker
        self._on_bytes = on_bytes
        self._manifest = OutputManifest()
        self._published = 0
        self._warnings: list[str] = []

    def store(self) -> str:
        """Returns what was lost, if anything was."""
        # The smallest first, so that a stop which cuts this short loses the fewest.
        paths = [path for _, path in sorted(self._find())]
        try:
            if paths or self._warnings:
                self._upload_all(paths)
        except OSError as error:
            return f"could not store its outputs: {error.strerror or error}."
        if not self._warnings:
            return ""
        more = " `yarn-gpu outputs JOB` names more." if len(self._warnings) > 1 else ""
        return f"could not store all its outputs. {self._warnings[0]}{more}"

    def _upload_all(self, paths: list[str]) -> None:
        self._publish(len(paths))
        pool, waiting, left = ThreadPoolExecutor(_THREADS), iter(paths), len(paths)
        running: dict[Future[CheckpointFile], str] = {}
        publish_s = time.monotonic() + _PUBLISH_EVERY_S
        try:
            while left:
                for path in itertools.islice(waiting, _THREADS - len(running)):
                    running[pool.submit(_insist, functools.partial(self._upload, path))] = path
                for done in wait(running, _PUBLISH_EVERY_S, FIRST_COMPLETED).done:
                    path, left = running.pop(done), left - 1
                    try:
                        self._manifest.files.append(done.result())
                    except OutageError:
                        raise
                    except OSError as error:
                        self._skip(path, error.strerror or str(error))
                if not left or (self._manifest.files and time.monotonic() >= publish_s):
                    self._publish(left)
                    # Ever more seldom, so that a long upload leaves few manifests.
                    publish_s = time.monotonic() + _PUBLISH_EVERY_S * self._published
        finally:
            pool.shutdown(wait=False)

    def _upload(self, path: str) -> CheckpointFile:
        store, target = self._files.store, self._files.location(self._attempt, self._worker, path)
        check_space(store.url, store.free_bytes(), (self._folder / path).stat().st_size, "it")
        try:
            return upload_file(self._folder, path, store, target, self._on_bytes)
        except FileExistsError:
            # From a try whose reply was lost, which left no checksum.
            store.remove(target)
            return upload_file(self._folder, path, store, target, self._on_bytes)

    def _publish(self, files_left: int) -> None:
        manifest, self._manifest = self._manifest, OutputManifest()
        manifest.files_left = files_left
        _insist(lambda: self._files.publish(self._attempt, self._worker, self._published, manifest))
        self._published += 1
        # Empty files move no bytes, but are no stall.
        self._on_bytes(1)

    def _find(self) -> Iterator[tuple[int, str]]:
        if os.path.realpath(self._folder) != str(self._folder):
            self._skip("The output folder", "it was replaced by a link")
            return
        count = 0
        for parent, folders, names in os.walk(self._folder, onerror=self._unreadable):
            links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
            for file in (Path(parent, name) for name in sorted([*names, *links])):
                path = file.relative_to(self._folder).as_posix()
                if count >= MAX_FILES:
                    self._skip(f"{path} and the rest", f"the limit is {MAX_FILES:,} files")
                    return
                try:
                    check_path(path)
                    size_bytes = self._size_bytes(file)
                except OSError as error:
                    self._skip(path, error.strerror or str(error))
                else:
                    count += 1
                    yield size_bytes, path

    def _size_bytes(self, file: Path) -> int:
        if not Path(os.path.realpath(file)).is_relative_to(self._folder):
            raise OSError("it is a link out of the output folder")
        if not stat.S_ISREG((found := file.stat()).st_mode):
            raise OSError("it is neither a plain file nor a link to one")
        return found.st_size

    def _unreadable(self, error: OSError) -> None:
        self._skip(os.path.relpath(error.filename, self._folder), error.strerror or str(error))

    def _skip(self, path: str, cause: str) -> None:
        if len(self._warnings) <= _MAX_WARNINGS:
            full = len(self._warnings) == _MAX_WARNINGS
            text = f"{path[:300]} was not kept: {cause[:300]}."
            text = "Further files were not kept." if full else text
            self._warnings.append(text.encode(errors="replace").decode())
            self._manifest.warnings.append(self._warnings[-1])


def _insist(call: Callable[[], Result]) -> Result:
    for _ in range(_TRIES - 1):
        try:
            return call()
        except OutageError:
            time.sleep(_RETRY_S)
    return call()
