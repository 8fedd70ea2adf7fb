"""The kept folders that belong to a checkpoint. Calls block."""

import os
from typing import NamedTuple

from yarn_gpu.base.system import REAL_SYSTEM, System
from yarn_gpu.storage.entries import DamagedError, Entry, Origin, is_within, merge
from yarn_gpu.storage.listings import Header, ListingName, Listings, resolve
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint

_THREADS = 4


class CheckpointFolders(NamedTuple):
    # As `entries.merge` gives them.
    entries: list[Entry]
    # After a save through the training library, the upload of large files may have been cut short.
    files_left: int
    # The entries before they were merged.
    by_worker: dict[int, list[Entry]]


def read_folders(
    checkpoint: Checkpoint, listings: Listings, system: System = REAL_SYSTEM
) -> CheckpointFolders:
    """Merge the workers' listings that belong to the checkpoint. Raises DamagedError."""
    if not checkpoint.listings:
        return CheckpointFolders([], 0, {})
    stored = listings.names()
    names = [resolve(each, stored) for each in checkpoint.listings]
    if not checkpoint.HasField("step") and not all(name and not name.expired for name in names):
        raise DamagedError("the list of its files is missing")

    def read(name: ListingName) -> tuple[int, tuple[Header, list[Entry]]]:
        try:
            return name.worker, listings.read(name)
        except FileNotFoundError:
            raise DamagedError("the list of its files is missing") from None

    with system.thread_pool(_THREADS) as pool:
        found = dict(pool.map(read, filter(None, names)))
    left_out = set(map(os.fsdecode, checkpoint.left_out))

    def belongs(entry: Entry) -> bool:
        return entry.origin != Origin.SNAPSHOT and not is_within(entry.path, left_out)

    by_worker = {worker: list(filter(belongs, entries)) for worker, (_, entries) in found.items()}
    files_left = sum(header.files_left for header, _ in found.values())
    return CheckpointFolders(merge(by_worker), files_left, by_worker)
