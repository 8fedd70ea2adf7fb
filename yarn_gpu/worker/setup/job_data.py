"""Brings the folders, globs and `job://` sources of `runtime.files` into a container. Calls block.

They do not go through YARN's cache. That goes by the time of the top folder alone, so it would miss
a changed file below. It also shows no progress, and does not look at the room on a disk.
"""

import errno
import hashlib
import os
import shutil
import threading
from pathlib import Path

from yarn_gpu.base.units import format_bytes
from yarn_gpu.bundles.environment.localized import Resource, extras_of
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import Runtime, job_sources
from yarn_gpu.storage.entries import DamagedError, printable
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.sources import globs
from yarn_gpu.storage.sources.copies import Copy, SourceChangedError
from yarn_gpu.storage.sources.listing import Listing, children_on_disk, list_url
from yarn_gpu.storage.sources.other_jobs import list_job_files
from yarn_gpu.storage.store import Child, CorruptFileError, cause_of
from yarn_gpu.storage.uploads import OnBytes
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.setup.node_caches import Disk, data_disks

_TRIES = 3
# So many of a source's files are looked up to find the disk that has it.
_SAMPLE = 100
# An attempt that was given up may still be copying when the next begins.
_copying = threading.Lock()


class JobData:
    """Makes and watches one attempt's copies. `progress` may be read from another thread."""

    def __init__(self, retries: Retries, on_bytes: OnBytes) -> None:
        self._retries = retries
        self._on_bytes = on_bytes
        self._copies: dict[Resource, Copy] = {}
        self._current: tuple[str, Copy | None] | None = None

    @property
    def progress(self) -> str:
        """What follows the worker's name in the job's status, or "" if it is not copying."""
        if not (current := self._current):
            return ""
        key, copy = current
        if copy is None:
            return f"is listing {key}"
        return (
            f"is copying {key}: {format_bytes(copy.done_bytes)} of {format_bytes(copy.total_bytes)}"
        )

    @property
    def version(self) -> str:
        """The same on all workers that have got the same files. It is "" if there are none."""
        # Each node has its own files under a path.
        digests = [copy.folder.name for each, copy in self._copies.items() if "://" in each.url]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest() if digests else ""

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def fetch(self, task: Task, runtime: Runtime | None) -> dict[str, Path]:
        """Returns each copy's path by its name. Only the first call has work to do."""
        for extra in extras_of(runtime) if runtime else ():
            if extra not in self._copies and _is_ours(extra):
                try:
                    with _copying:
                        self._copies[extra] = self._copy(task, extra)
                except (BadInputError, DamagedError, OSError) as error:
                    if not (problem := _problem(error)):
                        raise
                    raise BadInputError(
                        f"{extra.key}: cannot use {extra.url}: {problem}."
                    ) from None
                finally:
                    self._current = None
        return {str(extra.name): copy.path for extra, copy in self._copies.items()}

    def find_change(self) -> str:
        """A sentence to follow the worker's name if a shared file has been written to, or ""."""
        for extra, copy in self._copies.items():
            if path := copy.changed_file():
                return (
                    f"found that {path[:300]} of {extra.key} was overwritten while it ran, by this "
                    "job or another of yours on that node. Large files are shared there, so a job "
                    "must copy one before changing it."
                )
        return ""

    def _copy(self, task: Task, extra: Resource) -> Copy:
        self._current = extra.key, None
        listing, changed = self._list(task, extra), ""
        for _ in range(_TRIES):
            name = f"{extra.link}.{listing.digest()[:32]}"
            disk = _choose(data_disks(task), listing, name, extra)
            copy = Copy(listing, disk.container / name, disk.cache)
            self._current = extra.key, copy
            try:
                has_fetched, changed = copy.make(self._retries.open_store, self._on_bytes), ""
            except SourceChangedError as error:
                has_fetched, changed = True, f", as {error} did"
            # A long copy could otherwise mix the files of two versions.
            if has_fetched and not job_sources.parse(extra.url):
                listing = self._list(task, extra)
            if listing.versions == copy.listing.versions and not changed:
                return copy
            copy.discard(listing)
        raise BadInputError(
            f"its files keep changing while they are copied{changed}. Wait for whatever writes "
            "them, or name only the finished ones"
        )

    def _list(self, task: Task, extra: Resource) -> Listing:
        if source := job_sources.parse(extra.url):
            bound = task.bound_sources[str(extra.name)]
            return list_job_files(bound, source.path, self._retries.open_store)
        return list_url(extra.url, self._on_hdfs if "://" in extra.url else children_on_disk)

    def _on_hdfs(self, url: str) -> list[Child]:
        from yarn_gpu.storage.hdfs.store import HdfsStore

        found = self._retries.run(url, HdfsStore(url).children)
        # A long listing counts as progress too.
        self._on_bytes(1)
        return found


def _is_ours(extra: Resource) -> bool:
    """YARN fetches archives and most single files. What is on the node's disk is used in place."""
    if extra.is_archive or os.path.exists(extra.link):
        return False
    if "://" in extra.url or extra.url.endswith("/"):
        return True
    return globs.is_glob(extra.url) and not os.path.exists(extra.url)


def _choose(disks: list[Disk], listing: Listing, name: str, extra: Resource) -> Disk:
    """The disk that has the most of the source already, or else the one with the most room."""
    versions = list(listing.versions.values())
    sample = versions[:: 1 + len(versions) // _SAMPLE]
    total_bytes = sum(entry.size_bytes for entry in listing.entries)

    def merit(disk: Disk) -> tuple[bool, bool, int, int]:
        hits, room_bytes = sum(map(disk.cache.has, sample)), disk.cache.room_bytes()
        fits = total_bytes * (1 - hits / max(1, len(sample))) <= room_bytes
        return (disk.container / name).exists(), fits, hits, room_bytes

    for disk in disks:
        disk.container.mkdir(exist_ok=True)
        for earlier in disk.container.glob(f"{extra.link}.*"):
            if earlier.name != name:
                shutil.rmtree(earlier, ignore_errors=True)
    return max(disks, key=merit)


def _problem(error: Exception) -> str:
    """What is wrong with the source, or "" if the fault is the cluster's."""
    if isinstance(error, DamagedError):
        return f"it is damaged, or was just pruned: {error}"
    if isinstance(error, FileNotFoundError):
        return "it is missing"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "Name a part of it with a glob, or read it in place from your script"
        return f"{cause_of(error)}. {advice}"
    own = BadInputError | PermissionError | NotADirectoryError | CorruptFileError
    return printable(str(error)).rstrip(".") if isinstance(error, own) else ""
