"""Read a snapshot, which may come from anyone."""

import contextlib
import errno
import gzip
import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO, cast

from yarn_gpu.bundles.extraction import (
    HEADER_BYTES,
    create_file,
    make_real_folder,
    parts_inside,
    tar_entries,
)
from yarn_gpu.bundles.snapshot.left_out import read_note
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import snapshot_limits

# The last two come from tarfile, for malformed headers of sparse files.
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, IndexError)


def unpack(archive: IO[bytes], dest: Path) -> dict[str, str]:
    """Create the snapshot's entries under `dest`. Replaces nothing and follows no symlink.

    Returns the paths that were left out of the snapshot, each with the reason.
    """
    dest.mkdir(parents=True, exist_ok=True)
    with _opened(archive) as (tar, stream):
        return _Extractor(tar, stream, dest).run()


def checksums(archive: IO[bytes]) -> dict[str, str]:
    """The SHA-256 of each file, and the target of each link, by path."""
    found, size_bytes = {}, 0
    with _opened(archive) as (tar, stream):
        for count, member in enumerate(tar_entries(tar)):
            size_bytes += abs(member.size)
            if (
                count > snapshot_limits.MAX_FILES
                or size_bytes > snapshot_limits.MAX_BYTES
                or member.issparse()
            ):
                raise tarfile.ReadError("it is over the limits")
            stream.allowance = member.size + HEADER_BYTES
            path = "/".join(parts_inside(member.name) or ())
            if member.issym():
                found[path] = member.linkname
            elif member.isfile():
                content = cast(io.BufferedReader, tar.extractfile(member))
                found[path] = hashlib.file_digest(content, "sha256").hexdigest()
            stream.allowance = HEADER_BYTES
    return found


@contextlib.contextmanager
def _opened(archive: IO[bytes]) -> Iterator[tuple[tarfile.TarFile, "_Metered"]]:
    try:
        with gzip.GzipFile(fileobj=archive, mode="rb") as zipped:
            stream = _Metered(zipped)
            with tarfile.open(fileobj=cast(BinaryIO, stream), mode="r|") as tar:
                yield tar, stream
            while stream.read(HEADER_BYTES):  # gzip's checksum is at the very end
                pass
    except _DAMAGE as error:
        raise BadInputError(f"the snapshot is damaged: {error}") from None


class _Metered:
    """Stops a small archive from inflating without end."""

    def __init__(self, source: gzip.GzipFile) -> None:
        self._source = source
        self.allowance = HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._source.read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise tarfile.ReadError("it has oversized headers or trailing data")
        return data


class _Extractor:
    def __init__(self, tar: tarfile.TarFile, stream: _Metered, dest: Path) -> None:
        self._tar = tar
        self._stream = stream
        self._dest = dest
        self._files = 0
        self._bytes = 0

    def run(self) -> dict[str, str]:
        left_out: dict[str, str] = {}
        for member in tar_entries(self._tar):
            left_out = left_out or read_note(member)
            self._count(size=member.size)
            self._stream.allowance = member.size + HEADER_BYTES
            try:
                self._extract(member)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT):
                    raise
                raise _refused(member, f"cannot be created: {error.strerror}") from None
            self._stream.allowance = HEADER_BYTES
        return left_out

    def _extract(self, member: tarfile.TarInfo) -> None:
        if (parts := parts_inside(member.name)) is None:
            raise _refused(member, "is outside its folder")
        if member.isdir():
            self._folder(parts, member)
            return
        if not parts or member.issparse() or not (member.isfile() or member.issym()):
            raise _refused(member, "is not a file, a folder or a symlink")

        path = self._folder(parts[:-1], member) / parts[-1]
        if member.issym():
            os.symlink(member.linkname, path)
            return
        content = self._tar.extractfile(member)
        assert content
        create_file(path, content, member.mode)

    def _folder(self, parts: list[str], member: tarfile.TarInfo) -> Path:
        def count_if_implied() -> None:
            """A folder that has a member of its own is counted already."""
            if depth < len(parts) or not member.isdir():
                self._count(size=0)

        path, depth = self._dest, 0
        for part in parts:
            path, depth = path / part, depth + 1
            if not make_real_folder(path, count_if_implied):
                raise _refused(member, f"leads through {part!r}, which is not a real folder")
        return path

    def _count(self, size: int) -> None:
        if size < 0:
            raise tarfile.ReadError("an entry has a negative size")
        self._files += 1
        self._bytes += size
        if self._files > snapshot_limits.MAX_FILES:
            raise BadInputError(
                f"the snapshot is over the limit of {snapshot_limits.MAX_FILES} files"
            )
        if self._bytes > snapshot_limits.MAX_BYTES:
            raise BadInputError(
                f"the snapshot is over the limit of {snapshot_limits.MAX_BYTES >> 20} MiB"
            )


def _refused(member: tarfile.TarInfo, problem: str) -> BadInputError:
    return BadInputError(f"the snapshot's entry {member.name[:200]!r} {problem}")
