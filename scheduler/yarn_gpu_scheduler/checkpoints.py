"""Reading a job's checkpoints, for its owner or for a job that starts from one."""

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.storage.checkpoint_files import DamagedError, checked_path, location, read_file
from yarn_gpu.storage.checkpoint_places import Places, best_of
from yarn_gpu.storage.lineage import lineage
from yarn_gpu.storage.store import Opener
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config import Config
from yarn_gpu_scheduler.stores import folder_of, store_for


class Checkpoints:
    """Every method but `check_place` blocks."""

    def __init__(self, config: Config) -> None:
        # A local job has the scheduler's own rights, so no path is closed to it anyway.
        self._any_path = config.backend == "local"
        self._roots = config.checkpoint_roots

    def check_place(self, place: str, task: Task) -> None:
        """Users write specs and manifests, and must not steer us to the scheduler's own files."""
        if self._any_path or "://" in place:
            return
        real = Path(os.path.realpath(place))
        roots = (task.folder, *self._roots)
        if not any("://" not in r and real.is_relative_to(os.path.realpath(r)) for r in roots):
            allowed = ", ".join(self._roots) or "none are set"
            raise YarnGpuError(
                f"{place} is not under the scheduler's checkpoint_roots ({allowed}). "
                "Use an hdfs:// URL for checkpoint.dir, or ask the operator to add the path.",
                reason="PATH_NOT_ALLOWED",
            )

    def kept(self, task: Task) -> dict[int, Checkpoint]:
        return folder_of(task).records.kept()

    def best(self, task: Task, kept: Sequence[Checkpoint]) -> Checkpoint | None:
        policy = JobSpec.from_proto(task.spec).checkpoint
        return best_of(lineage(kept), policy.best if policy else None)

    def find(self, task: Task, name: str) -> Checkpoint:
        kept = list(self.kept(task).values())
        found = next((each for each in kept if name in ("", "last", each.name)), None)
        if name == "best":
            found = self.best(task, kept)
        if found is None:
            names = ", ".join(each.name for each in kept[:10])
            advice = f"It has {names}." if kept else "It has saved none."
            if name == "best" and kept:
                advice = "That needs checkpoint.best, and the metric logged before a save."
            message = f"Job {task.job_id} has no checkpoint {name or 'last'!r}. {advice}"
            raise YarnGpuError(message, reason="CHECKPOINT_NOT_FOUND")
        try:
            if not found.place:
                raise DamagedError("its manifest cannot be read")
            for file in found.files:
                self.check_place("/".join(location(found, file)), task)
        except DamagedError as error:
            raise damaged(found, error) from None
        return found

    def read(self, task: Task, checkpoint: Checkpoint, file: CheckpointFile) -> Iterator[bytes]:
        """As the owner of `task`, who may have written any place into the manifest."""
        return read_file(checkpoint, file, _opener(task))

    def copy_origin(self, task: Task, origin: Checkpoint) -> None:
        """As the job's first record, so that the other job's pruning cannot take it away."""
        folder = folder_of(task)
        folder.store.make_folder(0o700)
        places, copy = Places(task, _opener(task)), Checkpoint()
        copy.CopyFrom(origin)
        staged = places.new_staging()
        try:
            for source, file in zip(origin.files, copy.files, strict=True):
                content = io.BufferedReader(_Pieces(self.read(task, origin, source)))
                places.store.create_from(f"{staged}/{checked_path(file.path)}", content)
                file.stored_place = file.stored_path = ""
            copy.name, copy.place = places.settle(staged, origin.name)
        except DamagedError as error:
            raise damaged(origin, error) from None
        finally:
            places.store.remove(staged)
        copy.attempt = 0
        copy.ClearField("metrics")
        folder.records.publish(1, 0, copy, [1])


def damaged(checkpoint: Checkpoint, error: DamagedError) -> YarnGpuError:
    return YarnGpuError(
        f"Checkpoint {checkpoint.name} is damaged, or was just pruned: {error}. Name another.",
        reason="CHECKPOINT_DAMAGED",
    )


def _opener(task: Task) -> Opener:
    return lambda url: store_for(url, task.owner)


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
