"""A checkpoint from the scheduler into a local folder."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.client import Client
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.checkpoints.files import from_message
from yarn_gpu.storage.checkpoints.layout import move_to_free_name
from yarn_gpu.storage.downloads import TreeWriter
from yarn_gpu.storage.entries import DamagedError, checked_path
from yarn_gpu.storage.store import open_store
from yarn_gpu.storage.uploads import check_space
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile


def download(client: Client, job_id: str, name: str, parent: Path) -> tuple[Checkpoint, Path]:
    """The folder appears only when it is whole, and replaces nothing."""
    checkpoint, pieces = client.download_checkpoint(job_id, name)
    parent.mkdir(parents=True, exist_ok=True)
    check_space(
        parent,
        shutil.disk_usage(parent).free,
        sum(file.size_bytes for file in checkpoint.files),
        "the checkpoint",
    )
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as partial:
        staged = Path(partial, "files")
        staged.mkdir()
        try:
            messages = (*checkpoint.files, *checkpoint.links_and_folders)
            writer = TreeWriter(map(from_message, messages), staged.joinpath)
            writer.prepare()
            for file in checkpoint.files:
                writer.write(from_message(file), _content(file, pieces), lambda _count: None)
            writer.finish()
            wanted = checked_path(checkpoint.name).replace("/", "-")
        except DamagedError as error:
            raise YarnGpuError(
                f"The download is damaged: {error}.", reason="CHECKPOINT_DAMAGED"
            ) from None
        store = open_store(str(parent))
        return checkpoint, parent / move_to_free_name(
            store, str(staged.relative_to(parent)), wanted
        )


def _content(file: CheckpointFile, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """No piece spans two files."""
    digest, size = hashlib.sha256(), 0
    while size < file.size_bytes and (piece := next(pieces, b"")):
        digest.update(piece)
        size += len(piece)
        yield piece
    if digest.hexdigest() != file.sha256:
        raise DamagedError(f"{file.path} does not match its checksum")
