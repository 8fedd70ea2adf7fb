"""Captures: checkpoints of a plain command's own files, taken between two of its saves."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.base.threads import in_thread
from yarn_gpu.storage.checkpoints.files import to_message
from yarn_gpu.storage.checkpoints.local_copies import SAVED
from yarn_gpu.storage.entries import CHECKPOINT, Entry, Kind, Origin, is_within, top_of
from yarn_gpu.storage.uploads import ChangedError
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import ListingId
from yarn_gpu.worker.checkpoints.job_files import JobFiles
from yarn_gpu.worker.checkpoints.pauser import Pauser
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.checkpoint_upload import Share
from yarn_gpu.worker.files.copies import Copies
from yarn_gpu.worker.files.folder_sync import PendingListing, Stored
from yarn_gpu.worker.files.folders import State
from yarn_gpu.worker.files.save_detector import UnfinishedError
from yarn_gpu.worker.setup.preparation import WorkerContext

_PREFIX = f"{CHECKPOINT}/"


class _Digests(NamedTuple):
    """Checksums of a worker's files, which show what has changed since the last checkpoint."""

    everything: str
    without_logs: str


class _Capture(NamedTuple):
    state: State
    share: Share
    digests: _Digests


class Captures:
    """Uploads this worker's share of each capture, and knows what the last checkpoint has."""

    def __init__(
        self, context: WorkerContext, start: wire.Start, files: JobFiles, pauser: Pauser
    ) -> None:
        self._omits_restored = start.omits_restored_files
        self._files = files
        self._detector = files.detector
        self._pauser = pauser
        self._worker = context.report.worker
        self._owns_checkpoint_dir = context.checkpoint_dir.is_owner
        self._ended = asyncio.Event()
        # The job has finished, so no file is left out of its last capture.
        self.finished = False
        # The program changes large files faster than they upload, so they are copied first.
        self._copies_all = False
        kept = context.restored_files.kept
        share = {path[len(_PREFIX) :]: each for path, each in kept.items() if each[1].place}
        digests = self._digests(entry for _, entry in kept.values())
        self._last = _Capture({}, dict(share), digests)
        self._unpublished: dict[int, _Capture] = {}

    async def ranks_ended(self, *, finished: bool, ends_with_save: bool) -> None:
        """Scan the folders for the last time, and begin to store what they hold."""
        self.finished |= finished
        await self._pauser.ranks_ended()
        await self._files.finish(finished=self.finished, ends_with_save=ends_with_save)
        self._ended.set()

    async def capture(self, part: wire.SavePart, on_noted: Callable[[], None]) -> None:
        """Fills in `part`. Calls `on_noted` once the ranks may go on. Raises OSError."""
        try:
            if self._pauser.is_paused_for_capture:
                await self._capture_paused(part, on_noted)
            else:
                on_noted()
                await self._capture_at_end(part)
        except UnfinishedError as error:
            part.unfinished = str(error)
        except ChangedError as error:
            part.unfinished, self._copies_all = str(error), True

    async def _capture_paused(self, part: wire.SavePart, on_noted: Callable[[], None]) -> None:
        files, paused_s = self._files, self._pauser.paused_s

        def note() -> tuple[Copies, set[str], PendingListing]:
            with files.lock:
                self._pauser.look_again()
                state, left_out = files.state, self._left_out()
                for path, cause in files.folders.errors.items():
                    raise OSError(f"{path.partition('/')[2] or path} cannot be read: {cause}")
                copies = Copies(state, files.folders.file)
                pending = files.begin_listing(copies)
            try:
                wanted = [*files.sync.unstored(pending.state), *self._unstored_checkpoint(state)]
                wanted = [path for path in wanted if top_of(path) in files.resumed_folders]
                copies.make(
                    (path for path in wanted if not is_within(path, left_out)),
                    whatever_the_size=self._copies_all,
                )
                if self._pauser.paused_s != paused_s:
                    raise UnfinishedError("its ranks were being ended")
            except BaseException:
                files.sync.end(pending)
                copies.remove()
                raise
            return copies, left_out, pending

        def store(pending: PendingListing, left_out: set[str]) -> Stored:
            if len(files.resumed_folders) == 1:
                files.sync.end(pending)
                return Stored(pending.id, [], {})
            skip = [path for path in pending.state if is_within(path, left_out)]
            return files.sync.store(pending, files.header(), skip, for_checkpoint=True)

        copies, left_out, pending = await in_thread(note)
        on_noted()
        storing = asyncio.ensure_future(in_thread(store, pending, left_out))
        try:
            share = await in_thread(self._upload_checkpoint_dir, part, copies, left_out)
        finally:
            await asyncio.wait([storing])
            await in_thread(copies.remove)
        await in_thread(self._describe, part, copies.state, left_out, share, storing.result())

    async def _capture_at_end(self, part: wire.SavePart) -> None:
        await self._ended.wait()
        files = self._files
        assert files.final
        left_out = await in_thread(self._left_out)
        copies = Copies(files.state, files.folders.file)
        share = await in_thread(self._upload_checkpoint_dir, part, copies, left_out)
        if share:
            saved = ((e, files.folders.file(_PREFIX + path)) for path, (_, e) in share.items())
            await in_thread(files.local_copies.keep, SAVED, part.id, saved)
        stored = Stored(ListingId(), [], {})
        if len(files.resumed_folders) > 1:
            stored = await asyncio.shield(files.final)
        await in_thread(self._describe, part, files.state, left_out, share, stored)

    def _left_out(self) -> set[str]:
        with self._files.lock:
            return set() if self.finished else self._detector.left_out()

    def _unstored_checkpoint(self, state: State) -> list[str]:
        return [
            _PREFIX + path
            for path, found in self._checkpoint_dir(state, set()).items()
            if found.is_file and self._last.share.get(path, (None,))[0] != found
        ]

    def _checkpoint_dir(self, state: State, left_out: set[str]) -> State:
        """The checkpoint folder's files, by their paths in it. Only its owner stores them."""
        return {
            path[len(_PREFIX) :]: found
            for path, found in state.items()
            if self._owns_checkpoint_dir
            and path.startswith(_PREFIX)
            and not is_within(path, left_out)
        }

    def _upload_checkpoint_dir(
        self, part: wire.SavePart, copies: Copies, left_out: set[str]
    ) -> Share:
        state = self._checkpoint_dir(copies.state, left_out)
        sources = {path: copies.source(_PREFIX + path) for path in state}
        return self._files.checkpoint_upload.upload(part.id, state, sources, self._last.share)

    def _describe(
        self, part: wire.SavePart, state: State, left_out: set[str], share: Share, stored: Stored
    ) -> None:
        for path, error in stored.errors.items():
            if not is_within(path, left_out):
                raise error
        listed = [
            entry
            for entry in stored.entries
            if entry.origin != Origin.SNAPSHOT and not is_within(entry.path, left_out)
        ]
        own = [replace(entry, path=_PREFIX + path) for path, (_, entry) in share.items()]
        digests = self._digests([*listed, *own])
        part.files.extend(
            to_message(entry)
            for _, entry in share.values()
            if not (self._omits_restored and entry.origin == Origin.RESTORED)
        )
        part.left_out.extend(map(os.fsencode, sorted(left_out)))
        part.changed = digests.everything != self._last.digests.everything
        part.state_changed = digests.without_logs != self._last.digests.without_logs
        if listed:
            part.listing.CopyFrom(stored.id)
            part.listing_sha256 = digests.everything
            # What was only restored is on every worker, and counts once.
            counted = (e for e in listed if e.origin == Origin.WRITTEN or not self._worker)
            part.listing_bytes = sum(entry.size_bytes for entry in counted)
        captured = {path: found for path, found in state.items() if not is_within(path, left_out)}
        self._unpublished[part.id.repeat] = _Capture(captured, share, digests)

    def settled(self, save: wire.SaveId, order: wire.WorkerOrder) -> None:
        capture = self._unpublished.pop(save.repeat, None)
        if capture and save in order.published_saves:
            # What another worker had not finished is in no checkpoint, for any of them.
            left_out = set(map(os.fsdecode, order.left_out))
            share = {p: e for p, e in capture.share.items() if not is_within(_PREFIX + p, left_out)}
            self._last = capture._replace(share=share)
            self._files.before_next_look.append(lambda: self._detector.checkpointed(capture.state))

    def _digests(self, entries: Iterable[Entry]) -> _Digests:
        everything, without_logs = hashlib.sha256(), hashlib.sha256()
        for entry in sorted(entries, key=lambda entry: entry.path):
            if top_of(entry.path) in self._files.resumed_folders:
                line = ascii((entry.path, entry.mode, *entry.content)).encode()
                everything.update(line)
                if entry.kind != Kind.FOLDER and not names.is_log(entry.path):
                    without_logs.update(line)
        return _Digests(everything.hexdigest(), without_logs.hexdigest())
