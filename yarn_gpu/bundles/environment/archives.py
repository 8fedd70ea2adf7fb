"""Check and unpack tar and zip archives, which may come from anyone.

The libraries only parse here. tarfile's own extraction follows symlinks, and zipfile's drops them.
"""

import contextlib
import functools
import io
import lzma
import os
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from yarn_gpu.bundles.environment import limits
from yarn_gpu.bundles.extraction import (
    HEADER_BYTES,
    create_file,
    make_real_folder,
    parts_inside,
    tar_entries,
)
from yarn_gpu.errors import BadInputError

START_BYTES = tarfile.BLOCKSIZE
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError),
    *(ValueError, IndexError, OverflowError, RuntimeError),
)


class _Member(NamedTuple):
    name: str
    kind: Literal["file", "folder", "symlink", "hardlink", "other"]
    mode: int
    size: int
    mtime_s: float
    target: str
    open: Callable[[], IO[bytes] | None]


def fits_name(name: str, start: bytes) -> bool:
    """Whether a file that starts so is the archive that YARN would take it for."""
    if not name.lower().endswith(".tar"):
        return start.startswith(b"\x1f\x8b" if name.lower().endswith("gz") else b"PK")
    try:
        tarfile.TarInfo.frombuf(start, "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def check(path: Path) -> None:
    """Raises unless this uncompressed tar keeps to its folder, whoever unpacks it."""
    with _damage_refused(), _Headers(path) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for _ in _admitted(_tar_members(tar)):
            pass


def has_symlinks(path: Path) -> bool:
    with _damage_refused(), _opened(path) as members:
        return any(member.kind == "symlink" for member in members)


def unpack(path: Path, dest: Path, *, read_only: bool = False) -> None:
    """Into `dest`, which is made. Replaces nothing and follows no symlink."""
    dest.mkdir()
    with _damage_refused(), _opened(path) as members:
        for member in _admitted(members):
            target = _folder(dest, member.name.split("/")[:-1]) / member.name.rpartition("/")[2]
            _create(member, target, dest, 0o555 if read_only else 0o755)


class _Headers(io.FileIO):
    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= HEADER_BYTES:
            raise tarfile.ReadError("it has an oversized header")
        return super().read(size)


@contextlib.contextmanager
def _damage_refused() -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise BadInputError(f"it has {error.filename2 or error.filename} twice") from None
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise BadInputError(f"it is damaged, or is no tar or zip archive ({cause})") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Iterator[_Member]]:
    with path.open("rb") as file:
        # By its start, since a tar that ends with a wheel would pass for a zip.
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
        file.seek(0)
        if is_zip:
            with zipfile.ZipFile(file) as zipped:
                yield _zip_members(zipped)
        else:
            with tarfile.open(fileobj=file, mode="r:*") as tar:
                yield _tar_members(tar)


def _tar_members(tar: tarfile.TarFile) -> Iterator[_Member]:
    for entry in tar_entries(tar):
        content = functools.partial(tar.extractfile, entry)
        member = _Member(
            entry.name, "other", entry.mode, entry.size, entry.mtime, entry.linkname, content
        )
        if entry.isdir():
            yield member._replace(kind="folder")
        elif entry.issym() or entry.islnk():
            yield member._replace(kind="symlink" if entry.issym() else "hardlink")
        else:
            yield member._replace(kind="file") if entry.isfile() else member


def _zip_members(zipped: zipfile.ZipFile) -> Iterator[_Member]:
    for entry in zipped.infolist():
        mode, mtime_s = entry.external_attr >> 16, time.mktime((*entry.date_time, 0, 0, -1))
        content = functools.partial(zipped.open, entry)
        member = _Member(entry.filename, "file", mode, entry.file_size, mtime_s, "", content)
        if stat.S_ISLNK(mode):
            with content() as link:
                yield member._replace(kind="symlink", target=os.fsdecode(link.read(4096)))
        else:
            yield member._replace(kind="folder") if entry.is_dir() else member


def _admitted(members: Iterator[_Member]) -> Iterator[_Member]:
    """With plain names. A symlink may point anywhere, but nothing may be written through one."""
    kinds: dict[str, str] = {}
    total = 0
    for count, member in enumerate(members, start=1):
        total += max(0, member.size)
        if count > limits.MAX_FILES or total > limits.MAX_BYTES:
            most = f"{limits.shown(limits.MAX_BYTES)} and {limits.MAX_FILES} files"
            raise BadInputError(f"it is over the limit of {most}")
        name = _plain(member.name, member)
        if member.kind == "other" or member.size < 0 or not (name or member.kind == "folder"):
            raise _refused(member, "is not a file, a folder or a link")
        parent = name
        while parent := parent.rpartition("/")[0]:
            if kinds.get(parent) == "folder":
                break
            if kinds.setdefault(parent, "folder") != "folder":
                raise _refused(member, f"leads through {parent[:200]!r}, which is no real folder")
        if name in kinds and not kinds[name] == member.kind == "folder":
            raise _refused(member, "is there twice")
        if member.kind == "hardlink":
            member = member._replace(target=_plain(member.target, member))
            if kinds.get(member.target) not in ("file", "hardlink"):
                raise _refused(member, "is a hard link to no file of the archive")
        kinds[name] = member.kind
        if len(kinds) > limits.MAX_FILES:
            raise BadInputError(f"it is over the limit of {limits.MAX_FILES} files and folders")
        if name:
            yield member._replace(name=name)


def _plain(name: str, member: _Member) -> str:
    if (parts := parts_inside(name)) is None:
        raise _refused(member, "is outside its folder")
    if len(name) > limits.MAX_NAME_CHARS:
        raise _refused(member, f"has a name of over {limits.MAX_NAME_CHARS} characters")
    return "/".join(parts)


def _folder(dest: Path, parts: list[str]) -> Path:
    """The names are checked already, but a file system may ignore their case."""
    path = str(dest)
    for part in parts:
        path = f"{path}/{part}"
        if not make_real_folder(path):
            raise BadInputError(f"it leads through {part!r}, which is no real folder")
    return Path(path)


def _create(member: _Member, path: Path, dest: Path, widest_mode: int) -> None:
    if member.kind == "folder":
        _folder(path.parent, [path.name])
    elif member.kind == "symlink":
        os.symlink(member.target, path)
    elif member.kind == "hardlink":
        os.link(dest / member.target, path)
    else:
        content = member.open()
        assert content
        with content:
            create_file(path, content, member.mode, widest_mode)
        # Compiled modules are valid only for their sources' times.
        os.utime(path, (member.mtime_s, member.mtime_s))


def _refused(member: _Member, problem: str) -> BadInputError:
    return BadInputError(f"its entry {member.name[:200]!r} {problem}")
