"""The client's cache of environments that it has built and packed. Deleting it loses nothing."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from yarn_gpu.base.files import private_folder
from yarn_gpu.base.home import home
from yarn_gpu.base.locks import locked

_KEEP_S = 30 * 86400
# This is part of every key, so a version with another layout uses other folders.
_FORMAT = 1


@contextlib.contextmanager
def held(key: object, on_wait: Callable[[], None]) -> Iterator[Path]:
    """Lock and give the folder for `key`. Another process that wants it waits."""
    root = private_folder(private_folder(home()) / "environments")
    folder = root / hashlib.sha256(ascii((_FORMAT, key)).encode()).hexdigest()[:16]
    with locked(folder.with_suffix(".lock"), on_wait):
        os.utime(private_folder(folder))
        _evict(root)
        yield folder


def _evict(root: Path) -> None:
    for folder in filter(Path.is_dir, root.iterdir()):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEEP_S:
                with folder.with_suffix(".lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
