"""Moving a checkpoint's files between a local folder and its place, in bounded memory."""

import contextlib
import errno
import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from yarn_gpu.storage.store import Opener, Store, open_store
from yarn_gpu.units import format_size
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile

# Hears how many more bytes have moved. Called from several threads.
OnBytes = Callable[[int], None]

MAX_FILES = 20_000
_PIECE_BYTES = 1 << 20
# HDFS can take half a second to close a file, whatever its size.
_THREADS = 4


class DamagedError(Exception):
    """A checkpoint's files are not as its manifest says. Trying again would not help."""


def local_files(folder: Path) -> list[str]:
    """Relative paths. Links are followed, since what they point to stays behind on this node."""
    paths: list[str] = []
    for parent, _, names in os.walk(folder, followlinks=True):
        files = (Path(parent, name) for name in names)
        paths += [file.relative_to(folder).as_posix() for file in files if file.is_file()]
        if len(paths) > MAX_FILES:
            raise OSError(f"a checkpoint may have {MAX_FILES} files on a worker. Pack them first")
    for path in paths:
        if path != os.fsencode(path).decode(errors="replace"):
            raise OSError(f"the file name {path!r} is not UTF-8")
    return sorted(paths)


def check_space(
    where: object, free_bytes: int | None, needed_bytes: int, what: str = "the checkpoint"
) -> None:
    if free_bytes is not None and free_bytes < needed_bytes:
        needed, free = format_size(-(-needed_bytes >> 20)), format_size(free_bytes >> 20)
        raise OSError(errno.ENOSPC, f"{what} needs {needed}, and {where} has {free} free")


def upload(
    folder: Path, paths: Sequence[str], store: Store, prefix: str, on_bytes: OnBytes
) -> list[CheckpointFile]:
    if paths:
        size_bytes = sum((folder / path).stat().st_size for path in paths)
        check_space(store.url, store.free_bytes(), size_bytes)

    def upload_one(path: str) -> CheckpointFile:
        return upload_file(folder, path, store, f"{prefix}/{path}", on_bytes)

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(upload_one, paths))


def upload_file(
    folder: Path, path: str, store: Store, target: str, on_bytes: OnBytes
) -> CheckpointFile:
    with (folder / path).open("rb") as file:
        modified_ns, source = os.fstat(file.fileno()).st_mtime_ns, _Measured(file, on_bytes)
        store.create_from(target, io.BufferedReader(source))
    return CheckpointFile(
        path=path, size_bytes=source.size, sha256=source.digest.hexdigest(), modified_ns=modified_ns
    )


def fetch(checkpoint: Checkpoint, folder: Path, on_bytes: OnBytes) -> None:
    """Into `folder`, which exists and is empty."""
    if not checkpoint.place:
        raise DamagedError("its manifest cannot be read")
    check_space(folder, shutil.disk_usage(folder).free, checkpoint.size_bytes)

    def fetch_one(file: CheckpointFile) -> None:
        write_file(folder, file, read_file(checkpoint, file), on_bytes)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fetch_one, checkpoint.files))


def location(checkpoint: Checkpoint, file: CheckpointFile) -> tuple[str, str]:
    """The place and the path where a file's content lies."""
    return file.stored_place or checkpoint.place, checked_path(file.stored_path or file.path)


def read_file(
    checkpoint: Checkpoint, file: CheckpointFile, opener: Opener = open_store
) -> Iterator[bytes]:
    """In pieces, and never more than the manifest says."""
    place, path = location(checkpoint, file)
    digest, size = hashlib.sha256(), 0
    try:
        with opener(place).open(path) as source:
            while (piece := source.read(_PIECE_BYTES)) and size + len(piece) <= file.size_bytes:
                digest.update(piece)
                size += len(piece)
                yield piece
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DamagedError(f"{file.path} is missing") from None
    except OSError as error:
        # HDFS keeps checksums of its own, and refuses to read past a bad one.
        if "checksum" not in str(error).lower():
            raise
        raise DamagedError(f"{file.path} fails HDFS's checksum") from None
    if piece or digest.hexdigest() != file.sha256:
        raise DamagedError(f"{file.path} does not match its checksum")


def write_file(
    folder: Path, file: CheckpointFile, pieces: Iterable[bytes], on_bytes: OnBytes
) -> None:
    target = folder / checked_path(file.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as out:
        for piece in pieces:
            on_bytes(out.write(piece))
    # Programs find their newest snapshot by its time.
    with contextlib.suppress(OverflowError):
        os.utime(target, ns=(file.modified_ns, file.modified_ns))


def checked_path(path: str) -> str:
    if "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise DamagedError(f"its manifest has the path {path!r}")
    return path


def summary(checkpoint: Checkpoint) -> Checkpoint:
    """Without its files."""
    short = Checkpoint()
    short.CopyFrom(checkpoint)
    short.ClearField("files")
    return short


class _Measured(io.RawIOBase):
    def __init__(self, file: IO[bytes], on_bytes: OnBytes) -> None:
        self.digest = hashlib.sha256()
        self.size = 0
        self._file: Any = file
        self._on_bytes = on_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self.digest.update(memoryview(buffer)[:count])
        self.size += count
        self._on_bytes(count)
        return count
