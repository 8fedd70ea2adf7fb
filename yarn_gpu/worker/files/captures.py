"""Checkpoints of a command that does not use the library: its own files, between two saves.

While a checkpoint or a stop is due, each worker watches its folders. Once all are quiet, all pause
their ranks, so the files of the whole gang are those of one moment. The workers then note that
state for the upload, or signal the ranks, and let them go on.
"""

import asyncio
import contextlib
import hashlib
import os
import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.storage.checkpoint_files import to_message
from yarn_gpu.storage.entries import CHECKPOINT, Entry, Kind, Origin, is_within, top_of
from yarn_gpu.storage.uploads import ChangedError
from yarn_gpu.threads import in_thread
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import ListingId
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.checkpoint_upload import Share
from yarn_gpu.worker.files.copies import Copies
from yarn_gpu.worker.files.folders import State
from yarn_gpu.worker.files.job_files import JobFiles
from yarn_gpu.worker.files.keeper import Moment, Stored
from yarn_gpu.worker.files.save_detector import QUIET_S, UnfinishedError
from yarn_gpu.worker.preparation import Setting
from yarn_gpu.worker.processes import OpenFile
from yarn_gpu.worker.shims import Shims

_POLL_S = 0.05
# How long a worker tries to pause its ranks between two saves, while the others' are paused.
_CATCH_S = 3.0
# How long ranks that are being ended, with no stop to save for, may go on with a save.
_LAST_SAVE_S = QUIET_S + 2
# A periodic checkpoint waits this long for a save to end, but no longer than the checkpoints' own
# interval, before it settles for the state before that save.
_LEAST_WAIT_S, _MOST_WAIT_S = 10.0, 120.0
_PREFIX = f"{CHECKPOINT}/"


class _Digests(NamedTuple):
    """Over a worker's files, to tell what has changed since the last checkpoint."""

    everything: str
    without_logs: str


class _Capture(NamedTuple):
    state: State
    share: Share
    digests: _Digests


class Captures:
    """Writes into the worker's report, and calls `changed` each time."""

    def __init__(
        self,
        setting: Setting,
        files: JobFiles,
        shims: Shims,
        report: wire.WorkerReport,
        changed: Callable[[], None],
    ) -> None:
        # Called with the ranks paused, once the master orders the job's signal.
        self.on_signal: Callable[[], None] = lambda: None
        self._files = files
        self._detector = files.detector
        self._shims = shims
        self._report = report
        self._changed = changed
        self._is_keeper = setting.checkpoint_dir.is_keeper
        self._wait_s = min(_MOST_WAIT_S, max(_LEAST_WAIT_S, setting.policy.every_s or 0))
        self._order = wire.WorkerOrder()
        self._ordered = asyncio.Event()
        self._ended = asyncio.Event()
        self._watching_s: float | None = None
        self._paused_s: float | None = None
        self._finished = False
        self._crashed_s: float | None = None
        self._killed: tuple[Mapping[str, OpenFile], float] | None = None
        # The program changes large files faster than they upload, so they are copied first.
        self._copies_all = False
        kept = setting.restored_files.kept
        share = {path[len(_PREFIX) :]: each for path, each in kept.items() if each[1].place}
        digests = self._digests(entry for _, entry in kept.values())
        self._last = _Capture({}, dict(share), digests)
        self._unpublished: dict[int, _Capture] = {}

    def obey(self, order: wire.WorkerOrder) -> None:
        self._order = order
        self._ordered.set()

    async def keep_serving(self) -> None:
        """Follows the master's orders to watch, to pause and to signal, until the ranks end."""
        report = self._report.pause
        while not self._shims.stopping:
            self._ordered.clear()
            pause, wait_s = self._order.pause, None
            if pause.number != report.number:
                self._resume()
                report.CopyFrom(wire.PauseReport(number=pause.number))
            if self._order.signal and not self._shims.expects_ranks:
                await in_thread(self._note_signal)
                self.on_signal()
                self._resume()
                return
            if not pause.number:
                self._end_watch()
            elif not pause.hold:
                began_s = time.monotonic()
                is_quiet, obstacle = await in_thread(self._is_quiet, pause)
                self._tell(wire.PAUSE_PHASE_QUIET if is_quiet else 0, obstacle)
                wait_s = _pause_between_looks(began_s, self._watching_s)
            elif report.phase < wire.PAUSE_PHASE_PAUSED:
                is_paused = await in_thread(self._catch, pause, 0 if pause.hurry else _CATCH_S)
                self._tell(wire.PAUSE_PHASE_PAUSED if is_paused else wire.PAUSE_PHASE_MISSED)
                continue
            if self._order.signal:
                # MPI has yet to start some ranks, and may be among the paused.
                self._resume()
                wait_s = _POLL_S
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._ordered.wait()

    def _tell(self, phase: int, obstacle: str = "") -> None:
        report = self._report.pause
        if (report.phase, report.obstacle) != (phase, obstacle):
            report.phase, report.obstacle = wire.PausePhase.ValueType(phase), obstacle
            self._changed()

    def _begin_watch(self) -> None:
        self._watching_s = self._watching_s or time.monotonic()
        self._detector.begin_watch(time.time())

    def _end_watch(self) -> None:
        if self._watching_s is not None:
            self._watching_s = None
            self._detector.end_watch()

    def _is_quiet(self, pause: wire.Pause) -> tuple[bool, str]:
        """Whether a pause is worth trying; and if a file is in the way, which."""
        with self._files.lock:
            if self._is_between_saves(pause):
                return True, ""
            # The pauses of a program that saves all the time are too short to report.
            return self._detector.is_saving_constantly, self._detector.obstacle()

    def _is_between_saves(self, pause: wire.Pause) -> bool:
        with self._files.lock:
            self._begin_watch()
            self._files.look()
            has_waited = time.monotonic() - (self._watching_s or 0) >= self._wait_s
            may_settle = has_waited and not pause.stops
            is_over = self._report.phase >= wire.WORKER_PHASE_SUCCEEDED
            return is_over or self._detector.is_between_saves(or_before_this_save=may_settle)

    def _catch(self, pause: wire.Pause, for_s: float) -> bool:
        """Pause the ranks between two saves. With `pause.hurry` they are paused in any case."""
        give_up_s = time.monotonic() + for_s
        while self._shims.has_ranks:
            began_s = time.monotonic()
            is_last = began_s >= give_up_s
            # Pausing the ranks for each look would slow them, unless nothing else can succeed.
            is_blind = self._detector.is_saving_constantly and self._detector.longest_pause_s < 0.2
            if (is_last and pause.hurry) or is_blind or self._is_between_saves(pause):
                self._pause()
                if self._is_between_saves(pause) or (is_last and pause.hurry):
                    return True
                self._resume()
            if is_last:
                return False
            # At random, or the looks could keep step with the program's saves.
            time.sleep(_pause_between_looks(began_s, None) * random.uniform(0.2, 1))
        self._pause()
        return True

    def _pause(self) -> None:
        if self._paused_s is None:
            self._paused_s = time.monotonic()
            self._shims.pause()

    def _resume(self) -> None:
        paused_s, self._paused_s = self._paused_s, None
        if paused_s is not None:
            self._shims.resume()
            self._detector.was_paused(time.monotonic() - paused_s)

    def _note_signal(self) -> None:
        """Once the signal has killed a program, nothing shows what it was writing."""
        self._pause()
        with self._files.lock:
            self._files.look()
            if self._shims.has_ranks:
                self._detector.signalled()

    async def before_terminating(self) -> None:
        """The ranks are about to get SIGTERM, after a fault or a cancel. They stay paused."""
        if self._is_watched() and self._report.phase < wire.WORKER_PHASE_SUCCEEDED:
            self._resume()
            await in_thread(self._catch, wire.Pause(stops=True, hurry=True), _LAST_SAVE_S)
            await in_thread(self._note_signal)

    def before_killing(self) -> None:
        """The paused ranks are about to get SIGKILL, which must not wait for a look."""
        if self._is_watched() and self._report.phase < wire.WORKER_PHASE_SUCCEEDED:
            self._killed = self._files.open_files(), time.time()

    def _is_watched(self) -> bool:
        return self._shims.has_ranks and not self._files.saves_by_library

    def rank_crashed(self) -> None:
        """A rank died of a signal that was not ours."""
        self._crashed_s = time.time()

    async def ranks_ended(self, *, finished: bool, ends_with_save: bool) -> None:
        """Takes the last look, and begins to store what it shows."""

        def look() -> None:
            with self._files.lock:
                if self._killed:
                    self._files.look(*self._killed)
                    self._detector.signalled()
                self._files.look({})
                if self._crashed_s:
                    self._detector.crashed(self._crashed_s)

        self._finished, self._paused_s = finished, None
        await self._files.while_showing_progress(in_thread(look))
        await self._files.finish(finished=finished, ends_with_save=ends_with_save)
        self._ended.set()

    async def capture(self, part: wire.SavePart, on_noted: Callable[[], None]) -> None:
        """Fills in `part`. Calls `on_noted` once the ranks may go on. Raises OSError."""
        try:
            if self._paused_s is None or self._shims.stopping:
                on_noted()
                await self._capture_at_end(part)
            else:
                await self._capture_paused(part, on_noted)
        except UnfinishedError as error:
            part.unfinished = str(error)
        except ChangedError as error:
            part.unfinished, self._copies_all = str(error), True

    async def _capture_paused(self, part: wire.SavePart, on_noted: Callable[[], None]) -> None:
        files, paused_s = self._files, self._paused_s

        def note() -> tuple[Copies, set[str], Moment]:
            with files.lock:
                # Another worker of this node shares the checkpoint folder, and was paused later.
                if self._shims.has_ranks and not self._is_between_saves(self._order.pause):
                    raise UnfinishedError("a save had just begun")
                state, left_out = files.look(), self._left_out()
                copies = Copies(state, files.folders.file)
                moment = files.keeper.begin(files.listed(state), copies)
            try:
                wanted = [*files.keeper.unstored(moment.state), *self._unstored_checkpoint(state)]
                wanted = [path for path in wanted if top_of(path) in files.resumed_folders]
                copies.make(
                    (path for path in wanted if not is_within(path, left_out)),
                    whatever_the_size=self._copies_all,
                )
                if self._paused_s != paused_s:
                    raise UnfinishedError("its ranks were being ended")
            except BaseException:
                files.keeper.end(moment)
                copies.remove()
                raise
            return copies, left_out, moment

        def store(moment: Moment, left_out: set[str]) -> Stored:
            if len(files.resumed_folders) == 1:
                files.keeper.end(moment)
                return Stored([], {})
            skip = [path for path in moment.state if is_within(path, left_out)]
            return files.keeper.store(moment, files.header(), skip, for_checkpoint=True)

        copies, left_out, moment = await in_thread(note)
        on_noted()
        storing = asyncio.ensure_future(in_thread(store, moment, left_out))
        try:
            share = await in_thread(self._upload_checkpoint_dir, part, copies, left_out)
        finally:
            await asyncio.wait([storing])
            await in_thread(copies.remove)
        await in_thread(
            self._describe, part, copies.state, left_out, share, moment.id, storing.result()
        )

    async def _capture_at_end(self, part: wire.SavePart) -> None:
        await self._ended.wait()
        files = self._files
        assert files.final
        left_out = await in_thread(self._left_out)
        copies = Copies(files.state, files.folders.file)
        share = await in_thread(self._upload_checkpoint_dir, part, copies, left_out)
        listing, stored = ListingId(), Stored([], {})
        if len(files.resumed_folders) > 1:
            listing, stored, _ = await asyncio.shield(files.final)
        await in_thread(self._describe, part, files.state, left_out, share, listing, stored)

    def _left_out(self) -> set[str]:
        with self._files.lock:
            return set() if self._finished else self._detector.left_out()

    def _unstored_checkpoint(self, state: State) -> list[str]:
        return [
            _PREFIX + path
            for path, found in self._checkpoint_dir(state, set()).items()
            if found.is_file and self._last.share.get(path, (None,))[0] != found
        ]

    def _checkpoint_dir(self, state: State, left_out: set[str]) -> State:
        """By the paths in that folder. Of the workers that share it, only one stores it."""
        return {
            path[len(_PREFIX) :]: found
            for path, found in state.items()
            if self._is_keeper and path.startswith(_PREFIX) and not is_within(path, left_out)
        }

    def _upload_checkpoint_dir(
        self, part: wire.SavePart, copies: Copies, left_out: set[str]
    ) -> Share:
        state = self._checkpoint_dir(copies.state, left_out)
        sources = {path: copies.source(_PREFIX + path) for path in state}
        return self._files.checkpoint_upload.upload(part.id, state, sources, self._last.share)

    def _describe(
        self,
        part: wire.SavePart,
        state: State,
        left_out: set[str],
        share: Share,
        listing: ListingId,
        stored: Stored,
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
        part.files.extend(to_message(entry) for _, entry in share.values())
        part.left_out.extend(map(os.fsencode, sorted(left_out)))
        part.changed = digests.everything != self._last.digests.everything
        part.state_changed = digests.without_logs != self._last.digests.without_logs
        if listed:
            part.listing.CopyFrom(listing)
            part.listing_sha256 = digests.everything
            # What was only restored is on every worker, and counts once.
            counted = (e for e in listed if e.origin == Origin.WRITTEN or not self._report.worker)
            part.listing_bytes = sum(entry.size_bytes for entry in counted)
        captured = {path: found for path, found in state.items() if not is_within(path, left_out)}
        self._unpublished[part.id.repeat] = _Capture(captured, share, digests)

    def settled(self, save: wire.SaveId, *, published: bool) -> None:
        capture = self._unpublished.pop(save.repeat, None)
        if capture and published:
            # What another worker had not finished is in no checkpoint, for any of them.
            left_out = set(map(os.fsdecode, self._order.left_out))
            share = {p: e for p, e in capture.share.items() if not is_within(_PREFIX + p, left_out)}
            self._last = capture._replace(share=share)
            self._detector.checkpointed(capture.state)

    def _digests(self, entries: Iterable[Entry]) -> _Digests:
        everything, without_logs = hashlib.sha256(), hashlib.sha256()
        for entry in sorted(entries, key=lambda entry: entry.path):
            if top_of(entry.path) in self._files.resumed_folders:
                line = ascii((entry.path, entry.mode, *entry.content)).encode()
                everything.update(line)
                if entry.kind != Kind.FOLDER and not names.is_log(entry.path):
                    without_logs.update(line)
        return _Digests(everything.hexdigest(), without_logs.hexdigest())


def _pause_between_looks(look_began_s: float, watching_since_s: float | None) -> float:
    """Looks take at most half of a core, and become rare if a save never seems to end."""
    now_s = time.monotonic()
    watched_s = 0 if watching_since_s is None else now_s - watching_since_s
    return max(_POLL_S, now_s - look_began_s, min(5, watched_s / 200))
