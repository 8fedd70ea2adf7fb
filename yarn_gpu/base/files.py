"""Small helpers for local files."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Create `path` if need be, and close it to everyone but its owner."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def write_private(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a crash leaves the old content or the new."""
    import tempfile  # slow to import, and most commands write nothing

    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def last_line(log: Path) -> str:
    """Return a log's last line, which usually says why its process died, or else ""."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 1000))
            return file.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError:
        return ""


def home() -> Path:
    """Return the folder for this user's yarn-gpu state. It may not exist yet."""
    return Path(os.path.expanduser(os.environ.get("YARN_GPU_HOME") or "~/.yarn-gpu")).absolute()


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold a lock on `path`. The system releases it when its holder dies, so it is never stale."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
