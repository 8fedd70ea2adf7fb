"""What a download, `submit --from` and a `job://` source take of a checkpoint. Calls block."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.storage.checkpoints import files
from yarn_gpu.storage.checkpoints.listings import read_folders
from yarn_gpu.storage.entries import CHECKPOINT, OUTPUT, WORK, Entry, Kind, top_of
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.listings import Listings
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


class CheckpointContent(NamedTuple):
    """A checkpoint, and its files."""

    checkpoint: Checkpoint
    # The files of all workers, each with where it is stored. For a job that saved nothing else,
    # these are its kept folders.
    entries: list[Entry]

    @property
    def has_only_folders(self) -> bool:
        return not (self.checkpoint.files or self.checkpoint.HasField("step"))


def read_content(checkpoint: Checkpoint, folder: JobFolder) -> CheckpointContent:
    """Raises DamagedError."""
    saved = CheckpointContent(checkpoint, files.merged_entries_of(checkpoint))
    if saved.has_only_folders and checkpoint.listings:
        kept = read_folders(checkpoint, Listings(folder.store)).entries
        saved.entries[:] = (replace(entry, place=folder.url) for entry in kept)
    return saved


def as_one_folder(saved: CheckpointContent) -> list[Entry]:
    """Lay out the files for a download, with the working folder's at the top, as in outputs."""
    entries = [entry for entry in saved.entries if entry.kind != Kind.REMOVED]
    if not saved.has_only_folders:
        prefixes = {CHECKPOINT: ""}
    else:
        in_work = {e.path.partition("/")[2] for e in entries if top_of(e.path) == WORK}
        clash = any(top_of(e.path) != WORK and e.path.partition("/")[2] in in_work for e in entries)
        free = next(name for name in files.versions("output") if name not in in_work)
        prefixes = {WORK: "", OUTPUT: f"{free}/" if clash else ""}

    def local(path: str) -> str:
        top, _, rest = path.partition("/")
        return prefixes[top] + rest

    shown = []
    for entry in entries:
        if saved.has_only_folders and top_of(entry.path) not in prefixes:
            continue
        path = local(entry.path) if saved.has_only_folders else entry.path
        target = entry.target
        if entry.kind == Kind.LINK and top_of(entry.kept_target) in prefixes:
            target = os.path.relpath(f"/{local(entry.kept_target)}", f"/{os.path.dirname(path)}")
        shown.append(replace(entry, path=path, target=target))
    return files.side_by_side(shown)
