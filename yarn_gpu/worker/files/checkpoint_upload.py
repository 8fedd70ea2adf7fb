"""Uploads one worker's part of the files that lie in a checkpoint's own place. Calls block.

Those are the folder of a `checkpoint()` block, or a plain command's YARN_GPU_CHECKPOINT_DIR.
"""

import functools
import itertools
from collections.abc import Mapping
from concurrent.futures import ALL_COMPLETED, FIRST_EXCEPTION

from msgspec.structs import replace

from yarn_gpu.storage.checkpoints.files import MAX_WORKER_FILES, OUR_PREFIX, stored_name
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.entries import Entry, Origin
from yarn_gpu.storage.uploads import (
    SMALL_BYTES,
    Source,
    Uploaded,
    Uploader,
    batches,
    fastest_pack_bytes,
)
from yarn_gpu.v1.worker_pb2 import SaveId
from yarn_gpu.worker.files.folders import Found, State

# As an entry's place, this tells the master to find the content in a kept checkpoint.
_EARLIER = "earlier"
# A few small files cost little, and are handier under their own names.
_PACK_FROM_FILES = 17
# By path in the checkpoint: what was on disk, if that is known, and its entry.
Share = dict[str, tuple[Found | None, Entry]]


class CheckpointUpload:
    """Uploads the files of a save that differ from those of the last checkpoint."""

    def __init__(
        self, layout: CheckpointLayout, uploader: Uploader, worker: int, *, own_dir: bool
    ) -> None:
        """With `own_dir` the job has `checkpoint.dir`, where people expect plain files."""
        self._layout = layout
        self._uploader = uploader
        self._worker = worker
        self._own_dir = own_dir

    def upload(
        self, save: SaveId, state: State, sources: Mapping[str, Source], last: Share
    ) -> Share:
        """`sources` has each file of `state`, and `last` is the last checkpoint. Raises OSError."""
        if len(state) > MAX_WORKER_FILES:
            raise OSError(
                f"a checkpoint may have {MAX_WORKER_FILES:,} files and folders on a worker"
            )
        share: Share = {}
        new = []
        for path, found in sorted(state.items()):
            before, entry = last.get(path, (None, None))
            if entry and before == found:
                place = _EARLIER if found.is_file else ""
                share[path] = (found, replace(entry, path=path, place=place))
            elif not found.is_file:
                share[path] = (found, found.entry(path))
            elif entry and self._is_same(save, sources[path], entry):
                origin = entry.origin if found.modified_ns == entry.modified_ns else Origin.WRITTEN
                origin = origin if save.capture else Origin.WRITTEN
                same = replace(found.entry(path, origin), sha256=entry.sha256, place=_EARLIER)
                share[path] = (found, same)
            else:
                new.append(sources[path]._replace(entry=found.entry(path)))
        for path, result in self._upload_new(save, new, state).items():
            if isinstance(result, OSError):
                raise result
            share[path] = (state[path], result)
        return share

    def _is_same(self, save: SaveId, source: Source, last: Entry) -> bool:
        entry = source.entry
        # The library's files are new in each save, unless the script has linked or copied one.
        is_carried = entry.modified_ns == last.modified_ns and entry.size_bytes >= SMALL_BYTES
        if not (save.capture or (is_carried and not self._own_dir)):
            return False
        return self._uploader.find_same(source, [last]) is not None

    def _pack_bytes(self, sources: list[Source]) -> int:
        small = [each.entry.size_bytes for each in sources if each.entry.size_bytes < SMALL_BYTES]
        if self._own_dir or len(small) < _PACK_FROM_FILES:
            return 0
        return fastest_pack_bytes(sum(small))

    def _upload_new(self, save: SaveId, sources: list[Source], state: State) -> Uploaded:
        if not sources:
            return {}
        store, folder = self._layout.store, f"{self._layout.staging(save)}/{self._worker}"
        size_bytes = sum(source.entry.size_bytes for source in sources)
        store.check_room(size_bytes, "the checkpoint")
        pack_names = (f"{OUR_PREFIX}pack-{self._worker}-{number}" for number in itertools.count())
        uploads = []
        for batch in batches(sources, self._pack_bytes(sources)):
            path = batch[0].entry.path
            name = next(pack_names) if len(batch) > 1 else stored_name(path, store.url, state)
            work = functools.partial(self._uploader.upload, store, folder, name, batch)
            uploads.append(self._uploader.submit(work, batch))
        # The master clears a failed save away, so nothing may arrive after we have reported it.
        self._uploader.system.wait(uploads, FIRST_EXCEPTION)
        for upload in uploads:
            upload.cancel()
        self._uploader.system.wait(uploads, ALL_COMPLETED)
        done = (upload.result() for upload in uploads if not upload.cancelled())
        return {path: result for results in done for path, result in results.items()}
