"""What a node keeps of a job's checkpoint, so that a restart there need not fetch it. Calls block.

A local copy is a hard link in the owner's cache, so keeping one writes nothing. A rank may still
change that file. So no container ever gets the link: a restore copies the content, and checks it as
it checks the store's. No error here fails a job.

A job's copies lie in one folder for each save, which the node's workers fill together. Its name is
PART-ALLOCATION-GENERATION-STEP-REPEAT, and it replaces those of its part with lower numbers. What a
generation has fetched lies in saved-ALLOCATION-GENERATION, which replaces nothing.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from yarn_gpu.base.system import System
from yarn_gpu.storage.checkpoints.files import MAX_FILES
from yarn_gpu.storage.entries import Entry, Kind
from yarn_gpu.storage.sources.cache import Cache
from yarn_gpu.storage.store import PIECE_BYTES, Opener
from yarn_gpu.v1.worker_pb2 import SaveId

# The parts of a checkpoint: the files in its own place, and those of the kept folders.
SAVED, FOLDERS = "saved", "folders"

_FOLDER = "checkpoints"
_NAME = re.compile(rf"({SAVED}|{FOLDERS})((?:-[0-9]+)+)")
_KEEP_S = 86400
# Copies are kept only if the disk then has room for so many more checkpoints of their size.
_ROOM_FOR = 2
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.01, 0.5


class NoCopyError(Exception):
    """The node has no intact copy of the file."""


class LocalCopies:
    """One worker's access to the copies of its job, during one generation."""

    def __init__(
        self, caches: Sequence[Cache], job_id: str, allocation: int, generation: int, system: System
    ) -> None:
        """`caches` are in the same order for all of a node's workers."""
        self._caches = caches
        self._job_id = job_id
        self._gang = f"{allocation}-{generation}"
        self._system = system
        # A hard link cannot lead to another disk.
        device = os.stat(".").st_dev
        self._cache = next((cache for cache in caches if cache.device == device), None)
        self._fetched = f"{SAVED}-{self._gang}"
        # The folders to look in, each with the function that names a copy there.
        self._sources: list[tuple[str, Callable[[Entry], str]]] = []
        self._has_ended = False

    def _folder(self, cache: Cache) -> str:
        return f"{cache.folder}/{_FOLDER}/{self._job_id}"

    def begin_restore(self, needed_bytes: int) -> None:
        """Make room in the container, and find the folders that have copies."""
        try:
            if self._cache and self._cache.room_bytes() < needed_bytes:
                self._cache.make_room(needed_bytes)
        except OSError:
            self._remove_all()
        self._sources = [
            (f"{folder}/{name}", _saved_name if _is_save(numbers) else _fetched_name)
            for folder in map(self._folder, self._caches)
            for name, numbers in sorted((_saves_in(folder) | {self._fetched: ()}).items())
        ]

    def read(self, entry: Entry) -> Iterator[bytes]:
        """The entry's content in pieces. Raises NoCopyError, at the latest after the last piece."""
        for folder, name_of in self._sources:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.lstat(file := f"{folder}/{name_of(entry)}").st_mode):
                    return _checked(file, entry)
        raise NoCopyError

    @contextlib.contextmanager
    def turn(self, entry: Entry) -> Iterator[bool]:
        """Yield True if this worker is to fetch the entry, or wait for another and yield False.

        Only a worker of this gang is waited for, and the gang cannot start without that one.
        """
        name = f"fetching-{_fetched_name(entry)}"
        mark = Path(self._folder(self._caches[0]), self._fetched, name) if self._caches else None
        if mark and _is_taken(mark):
            pause_s = _FIRST_PAUSE_S
            while os.path.exists(mark):
                self._system.sleep(pause_s)
                pause_s = min(_MAX_PAUSE_S, 1.2 * pause_s)
            yield False
            return
        try:
            yield True
        finally:
            if mark:
                with contextlib.suppress(OSError):
                    mark.unlink()

    def share(self, entry: Entry, file: str | Path) -> None:
        """Let the node's other workers copy a file that was just fetched."""
        self._link(file, self._fetched, _fetched_name(entry))

    def unshare(self, entry: Entry, file: str) -> None:
        """Undo `share`, if the copy is a link to this very file."""
        if self._cache:
            copy = f"{self._folder(self._cache)}/{self._fetched}/{_fetched_name(entry)}"
            with contextlib.suppress(OSError):
                if os.path.samefile(file, copy):
                    os.unlink(copy)

    def keep(self, part: str, save: SaveId, files: Iterable[tuple[Entry, str]]) -> None:
        """Make copies of the local files that were just stored as one part of a checkpoint."""
        # A file with a target is a link, whose content lies outside the job's folders.
        plain = (each for each in files if each[0].kind == Kind.FILE and not each[0].target)
        largest = sorted(plain, key=lambda each: -each[0].size_bytes)[:MAX_FILES]
        if not (self._cache and largest) or self._has_ended:
            return
        name = f"{part}-{self._gang}-{save.step}-{save.repeat}"
        size_bytes = sum(entry.size_bytes for entry, _ in largest)
        with contextlib.suppress(OSError):
            # Even with no room for these, the earlier ones are of no more use.
            os.makedirs(f"{self._folder(self._cache)}/{name}", exist_ok=True)
            if size_bytes <= min(self._cache.max_bytes, self._cache.room_bytes() / _ROOM_FOR):
                for entry, file in largest:
                    self._link(file, name, _saved_name(entry))
        if self._has_ended:
            self._remove_all()

    def _link(self, file: str | Path, save: str, name: str) -> None:
        if self._cache:
            folder = f"{self._folder(self._cache)}/{save}"
            with contextlib.suppress(OSError):
                try:
                    os.link(file, f"{folder}/{name}")
                except FileNotFoundError:
                    os.makedirs(folder, exist_ok=True)
                    os.link(file, f"{folder}/{name}")

    def tidy(self) -> None:
        """Drop this job's replaced copies, and any job's that are too old or exceed the cache."""
        found = {
            f"{folder}/{name}": (name.partition("-")[0], numbers)
            for folder in map(self._folder, self._caches)
            for name, numbers in _saves_in(folder).items()
        }
        saves = [(part, numbers) for part, numbers in found.values() if _is_save(numbers)]
        for folder, (part, numbers) in found.items():
            if any(part == its_part and numbers < later for its_part, later in saves):
                shutil.rmtree(folder, ignore_errors=True)
        for cache in self._caches:
            with contextlib.suppress(OSError):
                jobs = list((cache.folder / _FOLDER).iterdir())
                for job in jobs:
                    if job.stat().st_mtime < time.time() - _KEEP_S:
                        shutil.rmtree(job, ignore_errors=True)
                if jobs:
                    cache.make_room()

    def drop_deleted_jobs(self, job_folder: str, opener: Opener) -> None:
        """Drop the copies of each job that no longer has a folder beside this job's own."""
        job_root = job_folder.rpartition("/")[0]
        for cache in self._caches:
            for job in cache.folder.glob(f"{_FOLDER}/*"):
                with contextlib.suppress(OSError):
                    if job.name != self._job_id and not opener(f"{job_root}/{job.name}").names(""):
                        shutil.rmtree(job, ignore_errors=True)

    def job_ended(self) -> None:
        """No restart will follow, so all copies go, and no more are kept."""
        self._has_ended = True
        self._remove_all()

    def _remove_all(self) -> None:
        for cache in self._caches:
            shutil.rmtree(self._folder(cache), ignore_errors=True)


def remove_all_copies(cache_folder: Path) -> None:
    """Remove the copies of every job from a cache, and leave its other files."""
    shutil.rmtree(cache_folder / _FOLDER, ignore_errors=True)


def _saved_name(entry: Entry) -> str:
    """A manifest is the owner's to write, so its checksum may be any text."""
    return entry.sha256 if entry.sha256.isalnum() else "none"


def _fetched_name(entry: Entry) -> str:
    """Equal files get different names, so that an intact one cannot hide a damaged one."""
    key = (entry.sha256, entry.place, entry.stored_path, entry.offset)
    return hashlib.sha256(ascii(key).encode()).hexdigest()


def _is_save(numbers: tuple[int, ...]) -> bool:
    return len(numbers) > 2


def _saves_in(folder: str) -> dict[str, tuple[int, ...]]:
    """The numbers in the name of each folder of copies."""
    try:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    except OSError:
        return {}
    return {match[0]: tuple(map(int, match[2].split("-")[1:])) for match in matches}


def _is_taken(mark: Path) -> bool:
    """Create the mark, unless another worker has."""
    with contextlib.suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        try:
            mark.touch(exist_ok=False)
        except FileExistsError:
            return True
    return False


def _checked(file: str, entry: Entry) -> Iterator[bytes]:
    digest, left_bytes = hashlib.sha256(), entry.size_bytes
    with contextlib.suppress(OSError), open(file, "rb", buffering=0) as copy:
        is_right_size = os.fstat(copy.fileno()).st_size == left_bytes
        while is_right_size and (piece := copy.read(min(left_bytes, PIECE_BYTES))):
            digest.update(piece)
            left_bytes -= len(piece)
            yield piece
    if digest.hexdigest() != entry.sha256:
        with contextlib.suppress(OSError):
            os.unlink(file)
        raise NoCopyError
