"""The steps of unpacking an archive from anyone, which snapshots and environments share.

tarfile only parses here. Its own extraction follows symlinks, and its filters are missing before
Python 3.11.4.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

# For one member's headers. tarfile holds them in memory, however long they claim to be.
HEADER_BYTES = 64 * 1024


def tar_entries(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while entry := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        tar.pax_headers = {}
        yield entry


def parts_inside(name: str) -> list[str] | None:
    """None if the name leaves the archive's folder."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return None if name.startswith("/") or ".." in parts else parts


def make_real_folder(path: Path | str, if_new: Callable[[], None] = lambda: None) -> bool:
    """False if something else is there, such as a symlink."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        if_new()
        os.mkdir(path, 0o755)
        return True


def create_file(path: Path, content: IO[bytes], given_mode: int, widest_mode: int = 0o755) -> None:
    """Of the mode that the archive gives, it keeps only whether the file can be run."""
    mode = widest_mode & (0o777 if given_mode & stat.S_IXUSR else 0o666)
    # O_EXCL also refuses a symlink.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        shutil.copyfileobj(content, file)
