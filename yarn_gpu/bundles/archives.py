"""Checks and unpacks snapshots and environments, whose archives may come from anyone.

An archive is read as a series of `Member`s, `_checked` refuses any that breaks a rule, and `create`
writes the others. tarfile and zipfile only parse: tarfile's own extraction follows symlinks and has
no filters before Python 3.11.4, and zipfile's drops symlinks.
"""

import contextlib
import errno
import functools
import gzip
import io
import lzma
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, NamedTuple, cast

from yarn_gpu.base.units import format_bytes
from yarn_gpu.bundles.environment import limits
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import snapshot_limits

# This limits one member's headers, which tarfile holds in memory however long they claim to be.
_HEADER_BYTES = 64 * 1024
START_BYTES = tarfile.BLOCKSIZE
# The errors of the second line come from tarfile and zipfile too, for malformed headers.
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError),
    *(ValueError, IndexError, OverflowError, RuntimeError),
)
_Kind = Literal["file", "folder", "symlink", "hardlink", "other"]
_TAR_KINDS: dict[bytes, _Kind] = {
    tarfile.DIRTYPE: "folder",
    tarfile.SYMTYPE: "symlink",
    tarfile.LNKTYPE: "hardlink",
}


class Member(NamedTuple):
    """One entry of a tar or zip archive."""

    name: str
    kind: _Kind
    mode: int
    size: int
    # None means that the file gets the time at which it is unpacked.
    mtime_s: float | None
    target: str
    open: Callable[[], Any]
    comment: str = ""
    is_sparse: bool = False


class _RefusedError(Exception):
    """An archive breaks a rule. The text continues a sentence that starts with the archive."""


def fits_name(name: str, start: bytes) -> bool:
    """Return whether a file's first bytes fit the format that YARN infers from its name."""
    if not name.lower().endswith(".tar"):
        return start.startswith(b"\x1f\x8b" if name.lower().endswith("gz") else b"PK")
    try:
        tarfile.TarInfo.frombuf(start, "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def check(path: Path) -> None:
    """Raise unless an environment's uncompressed tar stays in its folder, whoever unpacks it."""
    with _explained("it"), _SmallReads(path) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for _ in _checked_environment(_tar_members(tar)):
            pass


def has_symlinks(path: Path) -> bool:
    with _explained("it"), _environment_members(path) as members:
        return any(member.kind == "symlink" for member in members)


def unpack(path: Path, dest: Path, *, read_only: bool = False) -> None:
    """Unpack an environment's tar or zip archive into the new folder `dest`."""
    dest.mkdir()
    with _explained("it"), _environment_members(path) as members:
        for member in _checked_environment(members):
            create(member, dest, 0o555 if read_only else 0o755)


@contextlib.contextmanager
def open_snapshot(archive: IO[bytes]) -> Iterator[Iterator[Member]]:
    """Give the checked members of a snapshot: a gzipped tar without hard links or sparse files."""

    def members() -> Iterator[Member]:
        for member in _tar_members(tar):
            stream.allowance = member.size + _HEADER_BYTES
            kind = "other" if member.is_sparse or member.kind == "hardlink" else member.kind
            yield member._replace(kind=kind, mtime_s=None)
            stream.allowance = _HEADER_BYTES

    with _explained("the snapshot"), gzip.GzipFile(fileobj=archive, mode="rb") as zipped:
        stream = _MeteredStream(zipped)
        with tarfile.open(fileobj=cast(BinaryIO, stream), mode="r|") as tar:
            yield _checked(
                members(),
                snapshot_limits.MAX_BYTES,
                snapshot_limits.MAX_FILES,
                snapshot_limits.MAX_NAME_CHARS,
            )
        while stream.read(_HEADER_BYTES):  # gzip's checksum is at the very end
            pass


def create(member: Member, dest: Path, widest_mode: int = 0o755) -> None:
    """Create a checked member under `dest`. This replaces nothing and follows no symlink."""
    path, parts = dest / member.name, member.name.split("/")
    try:
        _make_folders(member, dest, parts if member.kind == "folder" else parts[:-1])
        if member.kind == "symlink":
            os.symlink(member.target, path)
        elif member.kind == "hardlink":
            os.link(dest / member.target, path)
        elif member.kind == "file":
            # Of the archive's mode, only the executable bit is kept.
            mode = widest_mode & (0o777 if member.mode & stat.S_IXUSR else 0o666)
            # O_EXCL also refuses a symlink.
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with member.open() as content, open(os.open(path, flags, mode), "wb") as file:
                shutil.copyfileobj(content, file)
            if member.mtime_s is not None:
                # A compiled module is valid only while its source keeps its time.
                os.utime(path, (member.mtime_s, member.mtime_s))
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT):
            raise
        raise _refused(member, f"cannot be created: {error.strerror}") from None


def _make_folders(member: Member, dest: Path, parts: list[str]) -> None:
    """Check each level on disk too: `dest` may have content, or its file system may ignore case."""
    path = str(dest)
    for part in parts:
        path = f"{path}/{part}"
        try:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                raise _refused(member, f"leads through {part!r}, which is not a real folder")
        except FileNotFoundError:
            os.mkdir(path, 0o755)


class _SmallReads(io.FileIO):
    """A file from which tarfile cannot read an oversized header."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _HEADER_BYTES:
            raise tarfile.ReadError("it has an oversized header")
        return super().read(size)


class _MeteredStream:
    """Stops a small archive from inflating without end, by reading at most `allowance` bytes."""

    def __init__(self, source: gzip.GzipFile) -> None:
        self._source = source
        self.allowance = _HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._source.read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise tarfile.ReadError("it has oversized headers or trailing data")
        return data


@contextlib.contextmanager
def _explained(subject: str) -> Iterator[None]:
    """Turn a refusal or a library's complaint into a BadInputError about `subject`."""
    try:
        yield
    except _RefusedError as error:
        raise BadInputError(f"{subject} {error}") from None
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise BadInputError(f"{subject} is damaged, or is not an archive ({cause})") from None


@contextlib.contextmanager
def _environment_members(path: Path) -> Iterator[Iterator[Member]]:
    with path.open("rb") as file:
        # zipfile looks at a file's end, so it would take a tar that ends with a wheel for a zip.
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
        file.seek(0)
        if is_zip:
            with zipfile.ZipFile(file) as zipped:
                yield _zip_members(zipped)
        else:
            with tarfile.open(fileobj=file, mode="r:*") as tar:
                yield _tar_members(tar)


def _tar_members(tar: tarfile.TarFile) -> Iterator[Member]:
    while entry := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps every header
        tar.pax_headers = {}
        kind = "file" if entry.isfile() else _TAR_KINDS.get(entry.type, "other")
        content = functools.partial(tar.extractfile, entry)
        member = Member(
            entry.name, kind, entry.mode, entry.size, entry.mtime, entry.linkname, content
        )
        yield member._replace(
            comment=entry.pax_headers.get("comment", ""), is_sparse=entry.issparse()
        )


def _zip_members(zipped: zipfile.ZipFile) -> Iterator[Member]:
    for entry in zipped.infolist():
        mode, mtime_s = entry.external_attr >> 16, time.mktime((*entry.date_time, 0, 0, -1))
        content = functools.partial(zipped.open, entry)
        member = Member(entry.filename, "file", mode, entry.file_size, mtime_s, "", content)
        if stat.S_ISLNK(mode):
            with content() as link:
                yield member._replace(kind="symlink", target=os.fsdecode(link.read(4096)))
        else:
            yield member._replace(kind="folder") if entry.is_dir() else member


def _checked_environment(members: Iterator[Member]) -> Iterator[Member]:
    return _checked(members, limits.MAX_BYTES, limits.MAX_FILES, limits.MAX_NAME_CHARS)


def _checked(
    members: Iterator[Member], max_bytes: int, max_files: int, max_name_chars: int
) -> Iterator[Member]:
    """Yield the members with normalised names, and raise at the first that breaks a rule.

    A symlink may point anywhere, but nothing may be written through one.
    """
    kinds: dict[str, str] = {}
    total_bytes = 0
    for count, member in enumerate(members, start=1):
        total_bytes += max(0, member.size)
        if total_bytes > max_bytes:
            raise _RefusedError(f"is over the limit of {format_bytes(max_bytes)}")
        name = _normalised(member.name, member, max_name_chars)
        if member.kind == "other" or member.size < 0 or not (name or member.kind == "folder"):
            raise _refused(member, "is not a file, a folder or an allowed link")
        parent = name
        while parent := parent.rpartition("/")[0]:
            if kinds.get(parent) == "folder":
                break
            if kinds.setdefault(parent, "folder") != "folder":
                problem = f"leads through {parent[:200]!r}, which is not a real folder"
                raise _refused(member, problem)
        if name in kinds and not kinds[name] == member.kind == "folder":
            raise _refused(member, "is there twice")
        if member.kind == "hardlink":
            member = member._replace(target=_normalised(member.target, member, max_name_chars))
            if kinds.get(member.target) not in ("file", "hardlink"):
                raise _refused(member, "is a hard link to no file of the archive")
        kinds[name] = member.kind
        # `kinds` also counts the folders that have no entry of their own.
        if max(count, len(kinds)) > max_files:
            raise _RefusedError(f"is over the limit of {max_files} files and folders")
        if name:
            yield member._replace(name=name)


def _normalised(name: str, member: Member, max_chars: int) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _refused(member, "is outside its folder")
    if len(name) > max_chars:
        raise _refused(member, f"has a name of over {max_chars} characters")
    return "/".join(parts)


def _refused(member: Member, problem: str) -> _RefusedError:
    return _RefusedError(f"has an entry, {member.name[:200]!r}, that {problem}")
