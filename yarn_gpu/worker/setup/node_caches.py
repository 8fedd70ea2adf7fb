"""Where a node caches files for a job's owner. Calls block."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from yarn_gpu.containers.folders import application_folders
from yarn_gpu.protocol import data_cache
from yarn_gpu.storage.checkpoints.local_copies import remove_all_copies
from yarn_gpu.storage.sources.cache import Cache
from yarn_gpu.v1.gang_pb2 import Task

_NAME = "yarn-gpu-data"


class Disk(NamedTuple):
    # A folder on this disk that is removed with the container.
    container: Path
    cache: Cache


def data_disks(task: Task) -> list[Disk]:
    """The disks that can take the sources of `runtime.files`."""
    here = Path.cwd()
    if folder := os.environ.get(data_cache.FOLDER_VARIABLE):
        return [Disk(here, _cache(Path(folder), task))]
    if not _has_lasting_cache(task):
        return [Disk(here, Cache(here / "no-cache", 0, _max_percent()))]
    return [
        Disk(app / here.name, _cache(app.parents[1] / _NAME, task)) for app in application_folders()
    ]


def checkpoint_caches(task: Task) -> list[Cache]:
    """The caches that take local copies of checkpoints. A disk that fails is left out."""
    if folder := os.environ.get(data_cache.FOLDER_VARIABLE):
        folders = [Path(folder)]
    elif _has_lasting_cache(task):
        folders = [application.parents[1] / _NAME for application in application_folders()]
    else:
        # These still serve the node's other workers, and a restart in the same containers.
        folders = [application / _NAME for application in application_folders()]
    caches = []
    for each in sorted(folders):
        with contextlib.suppress(OSError):
            caches.append(_cache(each, task))
    return caches


def remove_other_owners_copies(task: Task) -> None:
    """Where all containers run as one account, this job could read other users' checkpoints."""
    for parent in _cache_parents_of_this_account():
        for name in glob.glob("user-*", root_dir=parent):
            if name != _folder_name(task):
                remove_all_copies(parent / name)


def _cache_parents_of_this_account() -> Iterator[Path]:
    if folder := os.environ.get(data_cache.FOLDER_VARIABLE):
        yield Path(folder)
        return
    for application in application_folders():
        with contextlib.suppress(OSError):
            for user in application.parents[2].iterdir():
                # Another account's folder could have a link that leads to this account's files.
                if user.lstat().st_uid == os.geteuid():
                    yield user / _NAME


def _has_lasting_cache(task: Task) -> bool:
    """A Docker container can write only to its application's folders."""
    return bool(task.data_cache_bytes) and not task.spec.runtime.image


def _cache(parent: Path, task: Task) -> Cache:
    return Cache(parent / _folder_name(task), task.data_cache_bytes, _max_percent())


def _folder_name(task: Task) -> str:
    """Each owner has caches of their own, since several owners' jobs may run as one account."""
    return f"user-{quote(task.owner, safe='')}"


def _max_percent() -> float:
    return float(os.environ.get(data_cache.MAX_PERCENT_VARIABLE, 100))
