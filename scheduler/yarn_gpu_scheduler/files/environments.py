"""Users' uploaded environments, each named by its content and kept for its owner alone.

A user's folder in the state folder has `ID.part` while an upload is under way. The state store then
has the mark `ID.used`, whose time is that of the last use. On YARN the archive goes to the owner's
folder on HDFS. The local backend has no cache of its own, so there it is unpacked as `ID`. The
archive stays as `ID.tar`, for workers that find the unpacked files changed.
"""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from yarn_gpu.base.files import private_folder
from yarn_gpu.base.units import format_bytes
from yarn_gpu.bundles import archives
from yarn_gpu.bundles.environment import limits
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.spec.section_checks import ENVIRONMENT_ID
from yarn_gpu.storage.store import Store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.state.files import Files

_log = logging.getLogger(__name__)
ENVIRONMENTS = "environments"
MARK_SUFFIX = ".used"
# Each touch of a mark is a commit, and environments are kept for days.
_TOUCH_AFTER_S = 60
_MAX_UNFINISHED = 4
_KEEP_UNFINISHED_S = 86400
# Uploads must leave this much free, because the journal is on the same disk.
_SPARE_BYTES = 1 << 30


class Environment:
    """One user's upload of one environment. Every method but `use` blocks."""

    def __init__(
        self, config: Config, stores: Stores, files: Files, owner: str, environment_id: str
    ) -> None:
        if not ENVIRONMENT_ID.fullmatch(environment_id):
            raise BadInputError("An environment's id is the SHA-256 of its archive, in hex.")
        self._id = environment_id
        self._owner = owner
        self._stores, self._files = stores, files
        self._lock = threading.Lock()
        name = f"environments-{quote(owner, safe='')}"
        places = [folder / ENVIRONMENTS / name / environment_id for folder in config.local_folders]
        self._unpacked = next(filter(Path.is_dir, places), places[0])
        self._part = self._unpacked.with_suffix(".part")
        self._mark = f"{ENVIRONMENTS}/{name}/{environment_id}{MARK_SUFFIX}"
        self._archive = self._unpacked.with_suffix(".tar")
        self._folder_url = f"{_archives_root(config)}/{name}" if config.backend == "yarn" else ""

    @property
    def url(self) -> str:
        return f"{self._folder_url}/{self._id}.tar" if self._folder_url else str(self._unpacked)

    def use(self) -> bool:
        """Record a use, and return False if the environment is not known to be stored."""
        if (mark := self._files.entry(self._mark)) and mark.age_s > _TOUCH_AFTER_S:
            self._files.touch(self._mark)
        return mark is not None

    def find(self) -> bool:
        """Like `use`, but look for the files themselves, since a restore may have lost the mark."""
        with self._locked():
            return self._find()

    def received_bytes(self) -> int:
        try:
            return self._part.stat().st_size
        except FileNotFoundError:
            return 0

    def add(self, size_bytes: int, offset: int, data: bytes) -> bool:
        """Append a piece, and return True once the archive is whole, checked and stored.

        Two callers may send the same environment at once.
        """
        if not offset + len(data) <= size_bytes <= limits.MAX_BYTES:
            raise BadInputError(
                f"An environment may have {format_bytes(limits.MAX_BYTES)}, and no more data than "
                "its stated size."
            )
        with self._locked():
            if self._files.entry(self._mark):
                return True
            received = self.received_bytes()
            if offset > received:
                raise YarnGpuError(
                    "The start of this upload is gone, as happens to the oldest of a user's "
                    f"unfinished ones beyond {_MAX_UNFINISHED}. Submit again.",
                    reason="UPLOAD_GAP",
                )
            self._make_room(size_bytes - received + (0 if self._folder_url else size_bytes))
            with self._part.open("ab") as file:
                file.write(data[received - offset :])
            if self.received_bytes() < size_bytes:
                return False
            self._finish()
            return True

    def remove_if_unused(self, unused_s: float) -> bool:
        with self._locked():
            if _age_s(self._part) > _KEEP_UNFINISHED_S:
                self._part.unlink()
            if not (mark := self._files.entry(self._mark)) or mark.age_s <= unused_s:
                return False
            if self._folder_url:
                self._store().remove(f"{self._id}.tar")
            elif self._unpacked.exists():
                # The folder is renamed first, so that half of it is never taken for the whole.
                shutil.rmtree(self._unpacked.rename(self._scratch()))
            self._archive.unlink(missing_ok=True)
            self._files.remove(self._mark)
            return True

    def _find(self) -> bool:
        if self._folder_url:
            found = f"{self._id}.tar" in self._store().names("")
        else:
            found = self._unpacked.is_dir()
        if found:
            self._files.touch(self._mark)
        else:
            self._files.remove(self._mark)
        return found

    def _make_room(self, wanted_bytes: int) -> None:
        if not self._part.exists():
            unfinished = sorted(self._part.parent.glob("*.part"), key=_age_s)
            for old in unfinished[_MAX_UNFINISHED - 1 :]:
                old.unlink(missing_ok=True)
        if shutil.disk_usage(self._part.parent).free < wanted_bytes + _SPARE_BYTES:
            raise YarnGpuError(
                "The disk of the scheduler's state folder has no room for this environment. It "
                f"needs {format_bytes(wanted_bytes + _SPARE_BYTES)} free.",
                reason="STORAGE",
            )

    def _finish(self) -> None:
        try:
            with self._part.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != self._id:
                    raise BadInputError("its content does not match its id")
            if not self._find():
                self._keep()
        except BadInputError as error:
            self._part.unlink()
            raise BadInputError(f"The environment was refused, since {error}.") from None
        self._files.touch(self._mark)
        self._part.unlink()

    def _keep(self) -> None:
        archives.check(self._part)
        if self._folder_url:
            with self._part.open("rb") as file, contextlib.suppress(FileExistsError):
                self._store().create_from(f"{self._id}.tar", file)
            return
        scratch = self._scratch()
        try:
            archives.unpack(self._part, scratch, read_only=True)
            self._archive.unlink(missing_ok=True)
            os.link(self._part, self._archive)
            scratch.rename(self._unpacked)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _scratch(self) -> Path:
        shutil.rmtree(scratch := self._unpacked.with_suffix(".scratch"), ignore_errors=True)
        return scratch

    def _store(self) -> Store:
        store = self._stores.store_for(self._folder_url, self._owner)
        # This is done every time, because it also refuses a folder that someone else has made.
        store.make_folder(0o700)
        return store

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        private_folder(self._unpacked.parent)
        with self._lock:
            yield


class Environments:
    """All users' environments. Callers that use one at the same time share its object and lock."""

    def __init__(self, config: Config, stores: Stores, files: Files) -> None:
        self._config, self._stores, self._files = config, stores, files
        self._in_use = weakref.WeakValueDictionary[tuple[str, str], Environment]()
        self._lock = threading.Lock()

    def get(self, owner: str, environment_id: str) -> Environment:
        new = Environment(self._config, self._stores, self._files, owner, environment_id)
        with self._lock:
            return self._in_use.setdefault((owner, environment_id), new)

    def prune(self, tasks: Iterable[Task], unused_s: float) -> int:
        """Remove the environments that no task needs and that are unused for `unused_s`."""
        needed, removed = {(task.owner, task.spec.runtime.environment_id) for task in tasks}, 0
        folder = self._config.local_folders[0] / ENVIRONMENTS
        marks = (folder / name for name in self._files.entries(ENVIRONMENTS, depth=2))
        for path in sorted({path.with_suffix("") for path in (*folder.glob("*/*.*"), *marks)}):
            owner, name = unquote(path.parent.name.removeprefix("environments-")), path.name
            try:
                if (owner, name) in needed:
                    self.get(owner, name).use()
                else:
                    removed += self.get(owner, name).remove_if_unused(unused_s)
            except (YarnGpuError, OSError) as error:
                _log.warning("Could not prune the environment %s of %s: %s", name, owner, error)
        return removed


def _archives_root(config: Config) -> str:
    """Return the HDFS folder for archives. YARN cannot cache a file from a local path.

    If job_root is a local path, all jobs run as the scheduler, so they can read its home instead.
    """
    if "://" in (job_root := config.job_root or ""):
        return job_root.rstrip("/")
    return f"{default_file_system()}/user/{login.hadoop_user(config.yarn)}/.yarn-gpu"


@functools.cache
def default_file_system() -> str:
    return HadoopConf.load().default_file_system


def _age_s(path: Path) -> float:
    """Return a file's age, or minus infinity if it is missing."""
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return float("-inf")
