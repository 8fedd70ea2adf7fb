"""How the scheduler reaches users' files: as their owner, wherever jobs run as their owners."""

from yarn_gpu.storage.job_folder import JobFolder, snapshot_folder
from yarn_gpu.storage.store import Opener, Store, open_store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.files.impersonation import Impersonation


class Stores:
    """Opens folders on HDFS or on a path. Each backend provides the one that suits its cluster.

    With `impersonation`, a user's folder is opened with that user's rights. Without it, every
    folder is opened with the scheduler's own.
    """

    def __init__(
        self, impersonation: Impersonation | None = None, opener: Opener = open_store
    ) -> None:
        self._impersonation = impersonation
        self.as_scheduler = opener

    def store_for(self, url: str, owner: str) -> Store:
        if self._impersonation:
            return self._impersonation.store_for(url, owner)
        return self.as_scheduler(url)

    def folder_of(self, task: Task) -> JobFolder:
        return JobFolder(task.folder, self.store_for(task.folder, task.owner))

    def snapshot_folder_of(self, task: Task, snapshot_id: str) -> JobFolder:
        url = snapshot_folder(task, snapshot_id)
        return JobFolder(url, self.store_for(url, task.owner))

    def check_url(self, url: str) -> None:
        """Refuse a file system that the scheduler may not log in to. This does not block."""
        if self._impersonation and "://" in url:
            self._impersonation.check_url(url)

    def check_task(self, task: Task) -> None:
        """Refuse at submit what a launch would refuse."""
        if self._impersonation:
            self._impersonation.check_owner(task.owner)
        for url in (task.spec.checkpoint.dir, *task.spec.file_systems):
            self.check_url(url)
