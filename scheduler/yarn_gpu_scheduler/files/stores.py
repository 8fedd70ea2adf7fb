"""How the scheduler reaches users' files: as their owner, wherever jobs run as their owners."""

from typing import Protocol

from yarn_gpu.storage.job_folder import JobFolder, snapshot_folder
from yarn_gpu.storage.store import Store, open_store
from yarn_gpu.v1.gang_pb2 import Task


class Owners(Protocol):
    def check_owner(self, owner: str) -> None: ...
    def check_url(self, url: str) -> None: ...
    def store_for(self, url: str, owner: str) -> Store: ...


# One for the process, as is its Kerberos login.
_owners: Owners | None = None


def act_for(owners: Owners | None) -> None:
    global _owners
    _owners = owners


def store_for(url: str, owner: str) -> Store:
    return _owners.store_for(url, owner) if _owners else open_store(url)


def folder_of(task: Task) -> JobFolder:
    return JobFolder(task.folder, store_for(task.folder, task.owner))


def snapshot_folder_of(task: Task, snapshot_id: str) -> JobFolder:
    url = snapshot_folder(task, snapshot_id)
    return JobFolder(url, store_for(url, task.owner))


def check_url(url: str) -> None:
    """Refuse a file system that the scheduler may not log in to. It does not block."""
    if _owners and "://" in url:
        _owners.check_url(url)


def check_task(task: Task) -> None:
    """Refuse at submit what a launch would refuse."""
    if _owners:
        _owners.check_owner(task.owner)
    for url in (task.spec.checkpoint.dir, *task.spec.file_systems):
        check_url(url)
