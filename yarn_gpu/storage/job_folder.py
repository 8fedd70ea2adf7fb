"""One job's files. docs/internals.md gives the layout, which is a stored format."""

import contextlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

from yarn_gpu.storage.documents import FORMAT, encode, from_fields, to_fields
from yarn_gpu.storage.log_files import LogFiles
from yarn_gpu.storage.records import Records
from yarn_gpu.storage.store import OutageError, Store, open_store
from yarn_gpu.v1.gang_pb2 import Outcome, Task


class JobFolder:
    """Reads and writes a job's specification, snapshots, logs and outcomes."""

    def __init__(self, url: str, store: Store | None = None) -> None:
        self.url = url
        self.store = store or open_store(url)
        self.records = Records(self.store)

    def create(self, task: Task, owner: str, spec: Mapping[str, Any]) -> None:
        """Create the folder with the job's specification.

        Like `add_snapshot`, it is safe to repeat.
        """
        self.store.make_folder(0o700)
        name = f"job-v{task.revision}.json" if task.revision else "job.json"
        if name not in self.store.names(""):
            frozen = {"id": task.job_id, "owner": owner, "snapshot": task.snapshot_id, "spec": spec}
            if (holder := snapshot_folder(task, task.snapshot_id)) != task.folder:
                frozen["snapshot_folder"] = holder
            with contextlib.suppress(FileExistsError):
                self.store.create(name, encode({"format": FORMAT, **frozen}))

    def add_snapshot(self, snapshot_id: str, archive: Path) -> None:
        if f"{snapshot_id}.tar.gz" not in self.store.names("snapshots"):
            with archive.open("rb") as file, contextlib.suppress(FileExistsError):
                self.store.create_from(f"snapshots/{snapshot_id}.tar.gz", file)

    def open_snapshot(self, snapshot_id: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.store.open(f"snapshots/{snapshot_id}.tar.gz")

    def prune_claims(self, claimed: int, kept: Collection[int]) -> None:
        """Remove old claims if that is safe. What an error leaves is the next master's to remove.

        A folder of format 1 may have a paused master that would not notice a freed number.
        """
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(self.store.read("job.json"))["format"] != 1:
                self.records.prune_claims(claimed, kept)

    def logs(self, attempt: int, worker: int) -> LogFiles:
        return LogFiles(self.store, f"logs/attempt-{attempt}/worker-{worker}")

    def write_outcome(self, allocation: int, outcome: Outcome) -> None:
        """Store the outcome, for a scheduler that was not listening when the gang ended."""
        fields = {"format": FORMAT, "outcome": to_fields(outcome)}
        # Only this master writes it, so one that is there is from a try whose reply was lost.
        with contextlib.suppress(FileExistsError):
            self.store.create(_outcome_path(allocation), encode(fields))

    def read_outcome(self, allocation: int) -> Outcome | None:
        try:
            fields = json.loads(self.store.read(_outcome_path(allocation)))["outcome"]
        except OutageError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            # Its owner may have closed the folder, and waiting would not open it.
            return None
        return from_fields(fields, Outcome())


def snapshot_folder(task: Task, snapshot_id: str) -> str:
    """The URL of the folder that holds one of the job's snapshots: its own, or its sweep's."""
    is_shared = task.sweep_folder and snapshot_id == task.sweep_snapshot_id
    return task.sweep_folder if is_shared else task.folder


def _outcome_path(allocation: int) -> str:
    return f"outcomes/allocation-{allocation}.json"
