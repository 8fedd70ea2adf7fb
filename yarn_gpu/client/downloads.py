"""Writes a downloaded checkpoint, or a job's outputs, to a new local folder.

The folder appears only when it is complete, and it replaces nothing.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.checkpoints.files import from_message
from yarn_gpu.storage.checkpoints.layout import move_to_free_name
from yarn_gpu.storage.downloads import TreeWriter
from yarn_gpu.storage.entries import DamagedError, checked_path
from yarn_gpu.storage.store import check_space, open_store
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile
from yarn_gpu.v1.output_pb2 import DownloadOutputsResponse, OutputFile


def write_checkpoint(checkpoint: Checkpoint, pieces: Iterator[bytes], parent: Path) -> Path:
    with _staging_folder(parent, "CHECKPOINT_DAMAGED") as staged:
        size_bytes = sum(file.size_bytes for file in checkpoint.files)
        check_space(parent, shutil.disk_usage(parent).free, size_bytes, "the checkpoint")
        staged.mkdir()
        messages = (*checkpoint.files, *checkpoint.links_and_folders)
        writer = TreeWriter(map(from_message, messages), staged.joinpath)
        writer.prepare()
        for file in checkpoint.files:
            writer.write(from_message(file), _content(file, pieces), lambda _count: None)
        writer.finish()
        return _publish(staged, parent, checked_path(checkpoint.name).replace("/", "-"))


def write_outputs(job_id: str, parts: Iterator[DownloadOutputsResponse], parent: Path) -> Path:
    with _staging_folder(parent, "OUTPUT_DAMAGED") as staged:
        for part in parts:
            _write_output(staged, part.file, (piece.data for piece in parts))
        if not staged.exists():
            raise YarnGpuError(no_outputs(job_id), reason="OUTPUT_NOT_FOUND")
        return _publish(staged, parent, checked_path(f"{job_id}-outputs".replace("/", "-")))


@contextlib.contextmanager
def _staging_folder(parent: Path, damage_reason: str) -> Iterator[Path]:
    """Give a temporary path to download into, which does not exist yet."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as partial:
        try:
            yield Path(partial, "files")
        except DamagedError as error:
            raise YarnGpuError(f"The download is damaged: {error}.", reason=damage_reason) from None


def no_outputs(job_id: str) -> str:
    return (
        f"Job {job_id} has no outputs. Files that it writes in its working folder or in "
        "$YARN_GPU_OUTPUT_DIR are listed once they are stored."
    )


def _write_output(folder: Path, file: OutputFile, pieces: Iterator[bytes]) -> None:
    target = folder / checked_path(os.fsdecode(file.raw_path) or file.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    check_space(folder.parent.parent, shutil.disk_usage(folder).free, file.size_bytes, file.path)
    with target.open("xb") as out:
        out.writelines(_content(file, pieces))
    if file.HasField("mode"):
        target.chmod(file.mode & 0o777)


def _publish(staged: Path, parent: Path, name: str) -> Path:
    store = open_store(str(parent))
    return parent / move_to_free_name(store, str(staged.relative_to(parent)), name)


def _content(file: CheckpointFile | OutputFile, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Yield one file's pieces, and then check its checksum. No piece spans two files."""
    digest, size = hashlib.sha256(), 0
    while size < file.size_bytes and (piece := next(pieces, b"")):
        digest.update(piece)
        size += len(piece)
        yield piece
    if digest.hexdigest() != file.sha256:
        raise DamagedError(f"{file.path} does not match its checksum")
