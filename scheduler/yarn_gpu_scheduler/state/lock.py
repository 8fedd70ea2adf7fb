"""One process at a time on a state folder."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.base.files import private_folder
from yarn_gpu.errors import YarnGpuError


@contextlib.contextmanager
def only_scheduler(state_dir: Path) -> Iterator[None]:
    try:
        path = private_folder(state_dir) / "lock"
        path.touch(0o600)
    except OSError as error:
        raise YarnGpuError(f"Cannot use {state_dir} as the state folder: {error}") from None
    with path.open("r+") as lock:
        # A client holds the lock for an instant when it looks for us.
        for tries_left in range(10, -1, -1):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not tries_left:
                    raise YarnGpuError(
                        f"A scheduler (pid {lock.read().strip()}) already uses {state_dir}. "
                        "Stop it first, or give this one another state_dir.",
                        reason="ALREADY_RUNNING",
                    ) from None
                time.sleep(0.02)
        lock.truncate()
        print(os.getpid(), file=lock, flush=True)
        yield
