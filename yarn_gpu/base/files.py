"""Small helpers for local files."""

import os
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
