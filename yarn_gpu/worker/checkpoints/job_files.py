"""Stores a worker's kept folders during an attempt, with each save, and at the attempt's end.

The kept folders are the working, output and checkpoint folders. A look is one scan of them,
together with the list of files that are open for writing.
"""

import asyncio
import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from yarn_gpu.base.threads import in_thread
from yarn_gpu.storage.checkpoints.files import to_message
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.checkpoints.local_copies import FOLDERS, SAVED
from yarn_gpu.storage.entries import CHECKPOINT, OUTPUT, WORK, Origin, printable, top_of
from yarn_gpu.storage.listings import Header, Listings
from yarn_gpu.storage.store import is_unreachable
from yarn_gpu.storage.uploads import Source, Uploader
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import ListingId
from yarn_gpu.worker.files.checkpoint_upload import CheckpointUpload, Share
from yarn_gpu.worker.files.copies import Copies
from yarn_gpu.worker.files.file_clock import FileClock
from yarn_gpu.worker.files.folder_sync import FolderSync, PendingListing, Stored
from yarn_gpu.worker.files.folders import State
from yarn_gpu.worker.files.names import shown
from yarn_gpu.worker.files.save_detector import SaveDetector
from yarn_gpu.worker.files.size_limit import downloaded_data, within_limit
from yarn_gpu.worker.processes.procfs import OpenFile
from yarn_gpu.worker.processes.shims import Shims
from yarn_gpu.worker.setup.preparation import WorkerContext

_log = logging.getLogger(__name__)
# Looks and uploads begin often, and slow down to these as the attempt gets older.
_LOOK_EVERY_S = 10.0
_STORE_EVERY_S = 30.0
# Whatever the size of the folders, looking and uploading take at most these shares of the time.
_LOOK_SHARE = 0.03
_STORE_SHARE = 0.25
# How much longer than its own files a save of the library's waits for the kept folders.
_LISTING_WAIT_S = 5.0
_LISTING_POLL_S = 1.0
_MAX_WARNINGS = 10


class JobFiles:
    """Decides when the kept folders are scanned and uploaded, and reports what is stored."""

    def __init__(
        self, context: WorkerContext, shims: Shims, attempt: int, mask: Callable[[str], str]
    ) -> None:
        task, restored, policy = context.task, context.restored_files, context.policy
        opener, report, system = context.retries.open_store, context.report, context.system
        self.folders = context.folders
        self.local_copies = context.local_copies
        self._context = context
        self._shims = shims
        self._report = report
        self._mask = mask
        # Each uploader has its own threads, so that a save never queues behind a large folder.
        self._uploaders = [Uploader(context.on_bytes, system, restored.samples) for _ in range(2)]
        for_folders, for_saves = self._uploaders
        listed = {path: each for path, each in restored.kept.items() if not each[1].place}
        owner = ListingId(attempt=attempt, worker=report.worker)
        self.sync = FolderSync(
            Listings(opener(task.folder)), for_folders, self.folders, owner, listed
        )
        self.checkpoint_upload = CheckpointUpload(
            CheckpointLayout(task, opener), for_saves, report.worker, own_dir=bool(policy.dir)
        )
        # Without `checkpoint`, the working and output folders are no part of what a job resumes.
        self.resumed_folders = (
            (WORK, OUTPUT, CHECKPOINT) if context.spec.checkpoint else (CHECKPOINT,)
        )
        self.clock = FileClock(resumed := self._resumed(restored.state), system)
        self.detector = SaveDetector(
            self.clock.steady_state(resumed),
            policy.pattern or "",
            self.folders.file,
            alone=len(task.slots) == 1,
            steady_ns=self.clock.steady_ns,
        )
        # Hold this lock to look at the folders, and to ask the detector.
        self.lock = system.condition()
        # Calls of the detector from the event loop, which must not wait for a long look.
        self.before_next_look: deque[Callable[[], None]] = deque()
        # While the ranks are paused the detector's clock stands still.
        self.paused_at_s: float | None = None
        self._ever_mapped: set[str] = set()
        self.state = self._restored = restored.state
        self.over_limit = ""
        self._writing: Mapping[str, OpenFile] = {}
        self._advised: set[str] = set()
        # A save of the library's has its own folder, and YARN_GPU_CHECKPOINT_DIR is then kept like
        # the other two. For any other command that folder is the checkpoint itself.
        self.saves_by_library = context.resumes_from_library
        self._last_save: Share = {path: (None, entry) for path, entry in restored.saved.items()}
        self._unpublished: dict[tuple[int, int], Share] = {}
        self._last_save_listing: ListingId | None = None
        self._storing: asyncio.Future[None] | None = None
        # The last listing of the attempt.
        self.final: asyncio.Future[Stored] | None = None
        report.warnings.extend(restored.warnings)

    def close(self) -> None:
        for uploader in self._uploaders:
            uploader.close()

    def look(self, open_files: Mapping[str, OpenFile] | None = None, at_s: float = 0) -> State:
        """Scan the folders. It blocks.

        After the ranks were killed, the arguments say what they had open then, and when that was.
        """
        with self.lock:
            while self.before_next_look:
                self.before_next_look.popleft()()
            # The time is read before the scan, since the program may write again meanwhile.
            now_s = at_s or self.paused_at_s or self.clock.now_s()
            state = self.folders.scan()
            if open_files is None:
                open_files = self.open_files() if state else {}
            self.state, self.over_limit = within_limit(state, self._context.task)
            self._writing = open_files
            self._ever_mapped.update(path for path, file in open_files.items() if file.also_reads)
            if not self.saves_by_library:
                resumed = self.clock.steady_state(self._resumed(self.state))
                self.detector.look(resumed, open_files, now_s)
            return self.state

    def begin_listing(self, copies: Copies | None = None) -> PendingListing:
        """Begin a listing of the last look. It blocks. Hold the lock from that look on."""
        # A write through a memory map changes the file's time only if its page was on the disk.
        for path in (path for path, file in self._writing.items() if file.also_reads):
            with contextlib.suppress(OSError), open(self.folders.file(path), "rb") as file:
                os.fsync(file.fileno())
        return self.sync.begin(self.listed(self.state), copies)

    def open_files(self) -> dict[str, OpenFile]:
        found = self._shims.files_being_written(self.folders.kept_path)
        return {self.folders.kept_path(file): each for file, each in found.items()}

    def _resumed(self, state: State) -> State:
        folders = self.resumed_folders
        return {path: found for path, found in state.items() if top_of(path) in folders}

    def listed(self, state: State) -> State:
        """The part of `state` that belongs in this worker's listings."""
        if self.saves_by_library and self._context.checkpoint_dir.is_owner:
            return state
        return {path: found for path, found in state.items() if top_of(path) != CHECKPOINT}

    def header(self, *, finished: bool = False, warnings: list[str] | None = None) -> Header:
        return Header(
            finished=finished,
            has_output_dir=self._context.spec.output_dir is not None,
            is_over_limit=bool(self.over_limit),
            warnings=warnings or [],
        )

    async def keep_storing(self) -> None:
        """Upload now and then, so that a stop has little to send and `outputs` works meanwhile."""
        monotonic_s = self._context.system.monotonic_s
        start_s = store_at_s = monotonic_s()
        look_s = 0.0
        self._context.system.start_thread(self.local_copies.tidy)

        async def store() -> None:
            nonlocal store_at_s
            began_s = monotonic_s()
            await in_thread(self._store_meanwhile)
            now_s = monotonic_s()
            pause_s = min(_STORE_EVERY_S, (now_s - start_s) / 4)
            store_at_s = now_s + max(pause_s, (now_s - began_s) * (1 / _STORE_SHARE - 1))

        while True:
            age_s = monotonic_s() - start_s
            await asyncio.sleep(max(1, min(_LOOK_EVERY_S, age_s / 4), look_s / _LOOK_SHARE))
            if self.final:
                return
            if self.paused_at_s:
                # The pauser has looked, and the detector must keep what it saw until the signal.
                continue
            began_s = monotonic_s()
            state = await in_thread(self.look)
            look_s = monotonic_s() - began_s
            await self._describe(state)
            is_idle = self._storing is None or self._storing.done()
            if is_idle and monotonic_s() >= store_at_s and not self.final:
                self._storing = asyncio.ensure_future(store())

    def _store_meanwhile(self) -> None:
        with self.lock:
            if self.final:
                return
            pending = self.begin_listing()
            being_saved = [
                path for path in self._writing if not self.detector.open_files.is_stream(path)
            ]
        try:
            self.sync.store(pending, self.header(), skip=being_saved)
        except OSError as error:
            _log.warning("The job's files could not be stored for now: %s", error)
        self.sync.collect_garbage()

    async def _describe(self, state: State) -> None:
        """Put the number and size of the kept files into the report, for `status`."""

        def measure() -> tuple[list[int], int, str]:
            listed = self.listed(state)
            # What was only restored is on every worker, and counts once.
            restored = self._restored if self._report.worker else {}
            sizes = [f.size_bytes for p, f in listed.items() if f.is_file and restored.get(p) != f]
            unstored = sum(listed[path].size_bytes for path in self.sync.unstored(listed))
            return sizes, unstored, "" if "data" in self._advised else downloaded_data(state)

        sizes, unstored_bytes, data = await in_thread(measure) if state else ([], 0, "")
        kept = self._report.kept_files
        kept.count, kept.size_bytes, kept.unstored_bytes = len(sizes), sum(sizes), unstored_bytes
        self._report.wrote_checkpoint_dir = self._has_files(state, CHECKPOINT, self._restored)
        self._warn_once("limit", self.over_limit)
        self._warn_once("data", data)

    def _warn_once(self, topic: str, warning: str) -> None:
        if warning and topic not in self._advised:
            self._advised.add(topic)
            self._report.warnings.append(self._mask(warning))
            self._context.changed()

    def _has_files(self, state: State, folder: str, ignored: State) -> bool:
        """Whether the job has written a file in `folder`, other than those in `ignored`."""
        return any(
            top_of(path) == folder
            and found.is_file
            and found != ignored.get(path)
            and self.folders.origin(path, found) == Origin.WRITTEN
            for path, found in state.items()
        )

    def begin_save(self) -> PendingListing | None:
        """Begin to store the kept folders as they are now, beside a library save. It blocks."""
        self.saves_by_library = True
        if not self._context.spec.checkpoint:
            return None
        with self.lock:
            self.look()
            pending = self.begin_listing()
        self._last_save_listing = pending.id
        # Without a copy, a file is read where it lies.
        with contextlib.suppress(OSError):
            pending.copies.make(self.sync.unstored(pending.state))
        self._context.system.start_thread(lambda: self._store_beside_save(pending))
        return pending

    def _store_beside_save(self, pending: PendingListing) -> None:
        try:
            self.sync.store(pending, self.header(), for_checkpoint=True)
        except OSError as error:
            _log.warning("The job's files could not be stored with its save: %s", error)
        finally:
            pending.copies.remove()

    def upload_save(
        self, folder: Path, part: wire.SavePart, beside: Future[PendingListing | None]
    ) -> None:
        """Upload the folder of a `checkpoint()` block. It blocks, and raises OSError."""
        state = self.folders.scan_save(folder)
        sources = {
            path: Source(f"{folder}/{path}", found.entry(path)) for path, found in state.items()
        }
        share = self.checkpoint_upload.upload(part.id, state, sources, self._last_save)
        saved = ((entry, sources[path].file) for path, (_, entry) in share.items())
        self.local_copies.keep(SAVED, part.id, saved)
        self._unpublished[part.id.step, part.id.repeat] = share
        part.files.extend(to_message(entry) for _, entry in share.values())
        if pending := beside.result():
            self._wait_for_listing(pending)
            part.listing.CopyFrom(pending.id)

    def _wait_for_listing(self, pending: PendingListing) -> None:
        """Wait briefly for a large folder, but through an outage for the small files."""
        waited_s = 0.0
        while waited_s < _LISTING_WAIT_S and not pending.has_listing.wait(_LISTING_POLL_S):
            if not (pending.copies.made and self._context.retries.cause):
                waited_s += _LISTING_POLL_S
        if pending.error and is_unreachable(pending.error):
            raise pending.error

    def save_settled(self, save: wire.SaveId, order: wire.WorkerOrder) -> None:
        share = self._unpublished.pop((save.step, save.repeat), None)
        if share is not None and save in order.published_saves:
            self._last_save = {path: (None, entry) for path, (_, entry) in share.items()}

    async def finish(self, *, finished: bool, ends_with_save: bool) -> None:
        """Begin the last upload, once no rank is left and the last look is taken.

        With `ends_with_save`, no step followed the library's last save. What the ranks wrote or
        flushed on their way out then belongs to that save.
        """
        # Some file systems never show a write through a memory map, so such files are read again.
        for path in self._ever_mapped & self.state.keys():
            self.state[path] = replace(found := self.state[path], changed_ns=found.changed_ns + 1)
        await self._describe(self.state)
        report = self._report
        report.over_limit = self._mask(self.over_limit)
        result_folders = (OUTPUT, CHECKPOINT)
        report.has_results = any(self._has_files(self.state, top, {}) for top in result_folders)
        with_save = self._last_save_listing if ends_with_save else None
        self.final = asyncio.ensure_future(in_thread(self._store_last, finished, with_save))
        self.final.add_done_callback(self._report_end)

    def _store_last(self, finished: bool, with_save: ListingId | None) -> Stored:
        with self.lock:
            state = self.listed(self.state)
            pending = self.sync.begin(state)
        unreadable = [
            f"{shown(path)} was not kept: {why}." for path, why in self.folders.errors.items()
        ]
        links = [
            f"{shown(path)} was not kept: it is a link out of the folders that are stored."
            for path, found in state.items()
            if top_of(path) == OUTPUT and found.target and not found.is_file
            if found.kept_target not in state
        ]
        warnings = [self._mask(text) for text in (*unreadable, *links)[:_MAX_WARNINGS]]
        stored = self.sync.store(pending, self.header(finished=finished, warnings=warnings))
        if with_save:
            self.sync.repeat_as(with_save)
        self.sync.collect_garbage(at_end=True)
        self._leave_local_copies(stored, finished=finished)
        errors = {path: OSError(why) for path, why in self.folders.errors.items()} | stored.errors
        return stored._replace(errors=errors)

    def _leave_local_copies(self, stored: Stored, *, finished: bool) -> None:
        if finished:
            self.local_copies.job_ended()
            return
        resumed = (
            (entry, self.folders.file(entry.path))
            for entry in stored.entries
            if top_of(entry.path) in self.resumed_folders and entry.origin != Origin.SNAPSHOT
        )
        self.local_copies.keep(FOLDERS, wire.SaveId(), resumed)
        # It looks at the whole cache, for which no stop should wait.
        self._context.system.start_thread(self.local_copies.tidy)

    def _report_end(self, final: asyncio.Future[Stored]) -> None:
        if final.cancelled():
            return
        report, cause = self._report, ""
        if error := final.exception():
            if not isinstance(error, OSError):
                _log.error("The job's files could not be stored", exc_info=error)
            cause, report.files_outage = explained(error), is_unreachable(error)
        elif errors := final.result().errors:
            others = f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else ""
            cause = f"{shown(min(errors))}{others}: {explained(errors[min(errors)])}"
        else:
            report.kept_files.unstored_bytes = 0
            for warning in final.result().warnings[:1]:
                report.warnings.append(f"could not store all its outputs. {warning}")
        if cause:
            report.files_error = self._mask(f"could not store its files: {cause.rstrip('.')}.")
            report.warnings.append(report.files_error)
        report.storing_files = False
        self._context.changed()


def explained(error: BaseException) -> str:
    return printable(getattr(error, "strerror", None) or str(error))[:500]
