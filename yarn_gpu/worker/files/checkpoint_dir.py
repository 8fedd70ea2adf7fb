"""YARN_GPU_CHECKPOINT_DIR: where a command that does not use the library keeps its state.

Programs write the path into their files, so it has one spelling on every node and in every attempt.
It is a link into a container. Workers of one node therefore share it, and the first one owns it.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from yarn_gpu.errors import YarnGpuError


class CheckpointDir:
    """Creates and removes the link. The worker that owns it also restores and stores its files."""

    def __init__(self, job_id: str, allocation: int) -> None:
        self.path = Path(f"/tmp/yarn-gpu-{job_id}/checkpoint")
        self.target = Path(f"checkpoint-{allocation}").absolute()
        self.is_owner = False
        self._allocation = allocation
        self._held: int | None = None

    def link(self) -> None:
        folder = self.path.parent
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            raise OSError(f"{folder} belongs to another user")
        if self._held is None:
            # The folder is kept locked, so that systemd leaves it alone when it clears /tmp.
            self._held = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._held, fcntl.LOCK_SH)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # The owner is the allocation whose container the link leads into.
            number = self.path.resolve().name.removeprefix("checkpoint-")
            owner = int(number) if number.isdecimal() and self.path.exists() else -1
            if owner > self._allocation:
                # This worker was given up while it was paused, and the job has moved on.
                raise YarnGpuError("a later start of the job has taken over its checkpoint folder")
            if owner < self._allocation:
                self.target.mkdir()
                self.path.unlink(missing_ok=True)
                self.path.symlink_to(self.target)
                self.is_owner = True

    def unlink(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_owner and self.path.readlink() == self.target:
                shutil.rmtree(self.path.parent)


def newest_match(matches: Iterable[Path]) -> Path | None:
    """By time, then by the numbers in the name. A folder is as new as its newest file."""

    def age(path: Path) -> tuple[int, list[int]]:
        files = [file for file in (path, *path.rglob("*")) if file.is_file()]
        modified_ns = max((file.stat().st_mtime_ns for file in files), default=0)
        return modified_ns, [int(number) for number in re.findall(r"[0-9]+", path.name)]

    return max(matches, key=age, default=None)
