"""Tells whether a program that knows nothing of us is in the middle of saving.

A program's files are fit to resume from only between two of its saves. Four signs show a save in
progress: a file is open for writing; a file has changed a moment ago; the newest numbered folder
lacks files that the one before has; or files were deleted and nothing has been written since.
Logs are open, or grow, all the time, and are no such sign.
"""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping

from yarn_gpu.storage.entries import folders_of, is_within
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Found, State
from yarn_gpu.worker.files.names import shown
from yarn_gpu.worker.files.numbered_saves import NumberedSaves
from yarn_gpu.worker.files.open_files import OpenFiles
from yarn_gpu.worker.files.save_cadence import SaveCadence
from yarn_gpu.worker.processes.procfs import OpenFile

# After so long with no change, a save has ended.
QUIET_S = 2.0
# The wait is longer if a file that the program rewrites has not changed in this save.
_LONG_QUIET_S = 10.0
# The wait is shorter at a stop, if the program handles the signal that its job file names.
_HANDLED_QUIET_S = 0.25
# A handler that returns from our signal goes on saving. One that exits closes its file at once.
_HANDLER_S = 1.0
_NS = 10**9
# The time from creating a small file to writing it.
_WRITE_NS = 20 * 10**6


class UnfinishedError(Exception):
    """The files are in the middle of a save, and the state before it is no longer there."""


class SaveDetector:
    """Follows one worker's folders from look to look. Times are those of a `FileClock`."""

    def __init__(
        self,
        restored: State,
        pattern: str,
        local: Callable[[str], str],
        *,
        alone: bool,
        steady_ns: Callable[[int], int] = int,
    ) -> None:
        """`pattern` is the job's own, and `local` gives a kept path's place on the disk.

        `steady_ns` puts a time from the disk on our clock.
        """
        # The program is about to get a signal that it was written to handle.
        self.expects_handler = False
        self.cadence = SaveCadence()
        self.open_files = OpenFiles(self._has_name_of_save)
        self._numbered = NumberedSaves(pattern, restored, alone=alone)
        self._local = local
        self._steady_ns = steady_ns
        self._state = restored
        self._now_s = self._changed_s = 0.0
        self._last_changed = ""
        self._rewritten: set[str] = set()
        self._restored_weights = set(filter(names.is_weights, restored))
        # Files that a signal cut short: what was there, and until when a change is only a close.
        self._cut: dict[str, tuple[Found, float]] = {}
        self._may_be_streams: set[str] = set()
        self._signalled_s: float | None = None
        self._checkpointed: Collection[str] = restored
        # The saved files when no save was last in progress, and when fewer were first seen.
        self._last_complete = self._saved_files(restored)
        self._fewer_s: float | None = None

    def look(self, state: State, open_files: Mapping[str, OpenFile], now_s: float) -> None:
        before, self._state, self._now_s = self._state, state, now_s
        changed = {path for path, found in state.items() if before.get(path) != found}
        changed.update(path for path in before if path not in state)
        were_open = self.open_files.being_saved
        finished = (path for path in changed if path in state and path not in open_files)
        for path in filter(lambda path: state[path].is_file, finished):
            self.open_files.note_finished(path, state[path].changed_ns / _NS)
        self.open_files.follow(open_files, state, now_s)
        for path in sorted(changed | (were_open - self.open_files.being_saved)):
            if not self.open_files.is_stream(path):
                self._note_change(path, before.get(path), was_open=path in were_open)
        for path, (then, until_s) in list(self._cut.items()):
            found = state.get(path)
            has_gone_on = found and found != then and found.changed_ns / _NS >= until_s
            # A handler that saves other files was not stuck in this one.
            is_beside = path in self._may_be_streams and self._has_handled_signal()
            if found is None or has_gone_on or is_beside:
                del self._cut[path]
        if changed or were_open != self.open_files.being_saved:
            self._numbered.follow(state)
            has_fewer = len(self._saved_files(state)) < len(self._last_complete)
            self._fewer_s = (self._fewer_s or now_s) if has_fewer else None
        self.cadence.note_look(now_s, None if self._in_the_way() else self._quiet_s)
        if self._quiet_s >= _LONG_QUIET_S and not (self._unfinished() or self._lost_save()):
            self._note_complete(state)

    def _has_handled_signal(self) -> bool:
        since_s = self._signalled_s or float("inf")
        others = self._saved_files(self._state) - self._cut.keys()
        return any(self._state[path].changed_ns / _NS > since_s for path in others)

    @property
    def has_seen_writes(self) -> bool:
        return bool(self._changed_s or self.open_files.being_saved)

    def was_paused(self, seconds: float) -> None:
        """Do not count time in which the program was paused as time in which it was quiet."""
        if self._changed_s and self._quiet_s < _LONG_QUIET_S:
            self._changed_s += seconds

    def is_between_saves(self, *, or_before_this_save: bool = False) -> bool:
        """With `or_before_this_save`, it is enough that the state before the save is intact."""
        if not self._is_quiet() or (self._in_the_way() and not or_before_this_save):
            return False
        try:
            self.left_out()
        except UnfinishedError:
            return False
        return True

    @property
    def is_saving_constantly(self) -> bool:
        cadence = self.cadence
        return cadence.is_known and max(self._quiet_s, cadence.longest_pause_s) < QUIET_S

    def obstacle(self) -> str:
        """What shows a save in progress, other than a recent change; or ""."""
        if unfinished := self._in_the_way():
            return f"{shown(min(unfinished))} is still being written"
        lost = self._lost_save()
        return lost and f"{shown(lost)} was deleted, and nothing has replaced it"

    def signalled(self) -> None:
        """Note that the program gets our signal now, in the state of the last look."""
        for path in self.open_files.being_saved:
            self._cut[path] = (self._state[path], self._now_s + _HANDLER_S)
            if not self.open_files.looks_like_a_save(path):
                self._may_be_streams.add(path)
        is_as_before = self._signalled_s is not None and self._changed_s <= self._signalled_s
        # A short grace leaves no time to wait for more.
        has_rested = 0 < self.cadence.watched_s / 2 <= self._quiet_s
        if not (is_as_before or has_rested or self._is_quiet()):
            self.crashed(self._now_s)
        # The look's time is from just before the ranks were paused.
        newest_ns = max((found.changed_ns for found in self._state.values()), default=0)
        self._signalled_s = max(self._now_s, newest_ns / _NS)

    def writer_died(self) -> None:
        """A file that was open at the last look, and has not changed since, is cut short."""
        for path in self.open_files.being_saved:
            self._cut.setdefault(path, (self._state[path], 0))

    def crashed(self, at_s: float) -> None:
        """The program died then, so the files that it wrote last may be cut short."""
        temporary = {
            path
            for path, found in self._state.items()
            if found.is_file and names.is_temporary(names.name_of(path))
        }
        for path in self._saved_files(self._state) | temporary:
            if self._state[path].modified_ns >= (at_s - QUIET_S) * _NS:
                self._cut.setdefault(path, (self._state[path], 0))
        self._signalled_s = None

    def left_out(self) -> set[str]:
        """The files and folders of the unfinished save. The rest is as it was before that began.

        Raises UnfinishedError.
        """
        left_out: set[str] = set()
        for path in sorted(self._unfinished()):
            if is_within(path, left_out):
                continue
            if not (save := self._new_save_around(path)):
                raise UnfinishedError(f"{shown(path)} was still being written")
            left_out |= save
        if lost := self._lost_save(left_out):
            raise UnfinishedError(f"{shown(lost)} was deleted, and nothing had replaced it yet")
        return left_out

    def checkpointed(self, state: State) -> None:
        self._checkpointed = state
        self._note_complete(state)

    def _note_complete(self, state: State) -> None:
        self._last_complete, self._fewer_s = self._saved_files(state), None
        self._numbered.note_whole(state)

    def _note_change(self, path: str, before: Found | None, *, was_open: bool) -> None:
        found = self._state.get(path)
        if found and before and before != found and before.is_file and not was_open:
            self._rewritten.add(path)
        if path in self.open_files.being_saved:
            return
        # Only a file says when it changed. Otherwise, and for a close, we use the look's time.
        at_s = self._now_s
        if found and found.is_file and found != before:
            at_s = min(at_s, found.changed_ns / _NS)
        if found and (before is None or was_open):
            is_part = names.is_shard(path) or self._numbered.folder_around(path)
            is_save = self._numbered.is_save(path, is_folder=found.is_folder)
            if not is_part and (found.is_file or is_save):
                self.cadence.note_new(path, is_save=is_save)
        if at_s >= self._changed_s:
            self._changed_s, self._last_changed = at_s, path
        if found is None or found.is_file:
            self.cadence.note_change(path, deleted=found is None)

    @property
    def _quiet_s(self) -> float:
        return max(0, self._now_s - self._changed_s)

    def _is_quiet(self) -> bool:
        needed_s = _LONG_QUIET_S if self._expects_more() else QUIET_S
        if self.expects_handler:
            needed_s = _HANDLED_QUIET_S
        if self.cadence.is_known:
            needed_s = min(needed_s, self.cadence.long_enough_s(self._state))
        return self._quiet_s >= needed_s

    def _expects_more(self) -> bool:
        """Files are missing, a first save may go on, or a file that is rewritten is still old."""
        if self._fewer_s is not None or self._numbered.is_in_first_save(self._last_changed):
            return True
        return any(
            path in self._state
            and self._state[path].changed_ns / _NS < self._changed_s - QUIET_S
            and not self._save_around(path)
            for path in self._rewritten | self._restored_weights
        )

    def _unfinished(self) -> set[str]:
        folders = {folder for folder in self._numbered.incomplete() if not self._is_trusted(folder)}
        return self.open_files.being_saved | self._cut.keys() | folders

    def _in_the_way(self) -> set[str]:
        """The unfinished paths, less the temporary file that a constant saver always has."""
        if not self.cadence.is_known:
            return self._unfinished()
        return {path for path in self._unfinished() if not self._temporary_around(path)}

    def _is_trusted(self, folder: str) -> bool:
        """Whether the folder is as a checkpoint had it, or the handler of our signal wrote it."""
        inside = [path for path in self._state if f"{path}/".startswith(f"{folder}/")]
        newest_s = max((self._state[path].changed_ns for path in inside), default=0) / _NS
        if self._signalled_s is not None and newest_s > self._signalled_s:
            return True
        return all(path in self._checkpointed for path in inside)

    def _has_name_of_save(self, path: str) -> bool:
        return bool(
            names.is_weights(path) or self._save_around(path) or self._temporary_around(path)
        )

    def _save_around(self, path: str) -> str:
        """The numbered save that `path` is, or the new one that it is part of, or ""."""
        if (folder := self._numbered.folder_around(path)) and self._is_new(folder):
            return folder
        is_folder = path in self._state and self._state[path].is_folder
        return path if self._numbered.is_save(path, is_folder=is_folder) else ""

    def _temporary_around(self, path: str) -> str:
        if names.is_temporary(names.name_of(path)) and path not in self._checkpointed:
            return path
        folders = (each for each in folders_of(path) if names.is_temporary(names.name_of(each)))
        return next(filter(self._is_new, folders), "")

    def _is_new(self, folder: str) -> bool:
        """Whether the folder is a new save. One whose files are rewritten holds a whole run."""
        has_rewrites = any(path.startswith(f"{folder}/") for path in self._rewritten)
        return folder not in self._checkpointed and not has_rewrites

    def _new_save_around(self, path: str) -> set[str]:
        """What to leave out with an unfinished path. Empty if it has replaced an older file."""
        if temporary := self._temporary_around(path):
            return {temporary}
        if path in self._checkpointed or path in self._rewritten:
            return set()
        if save := self._save_around(path):
            return {save, *self._new_with_same_number(save)}
        if names.is_log(path):
            return {path}
        # The file can be new only if its folder got an entry after all else was finished.
        others = self._saved_files(self._state) - self._cut.keys()
        newest_ns = max((self._state[other].changed_ns for other in others), default=0)
        may_be_new = self._folder_changed_ns(path) + _WRITE_NS >= newest_ns
        is_only_copy = names.is_weights(path) and not names.numbers_in(names.name_of(path))
        return {path} if may_be_new and not (is_only_copy or names.is_shard(path)) else set()

    def _new_with_same_number(self, save: str) -> list[str]:
        """Files such as model-20.pt and optimizer-20.pt are one save."""
        folder, name = posixpath.split(save)
        numbers = names.numbers_in(name)
        return [
            path
            for path in (self._state if numbers else ())
            if posixpath.dirname(path) == folder
            and path not in self._checkpointed
            and names.numbers_in(names.name_of(path)) == numbers
        ]

    def _lost_save(self, left_out: Collection[str] = ()) -> str:
        """A file that was deleted, if there are fewer than before and none is newer than that."""
        if not (self._fewer_s or left_out):
            return ""
        saved = {path for path in self._saved_files(self._state) if not is_within(path, left_out)}
        if len(saved) >= len(self._last_complete):
            return ""
        lost = max(self._last_complete - saved)
        deleted_ns = min((self._fewer_s or self._now_s) * _NS, self._folder_changed_ns(lost))
        went_on = any(self._state[path].changed_ns >= deleted_ns for path in saved)
        saves = [path for path in saved if self._has_name_of_save(path)]
        # It may have written its new save first, or have deleted only data that it is done with.
        has_new = any(path not in self._last_complete for path in saves)
        was_data = saves and not any(map(self._has_name_of_save, self._last_complete - saved))
        return "" if went_on or has_new or was_data else lost

    def _saved_files(self, state: State) -> set[str]:
        return {
            path
            for path, found in state.items()
            if found.is_file
            and path not in self.open_files.being_saved
            and not (self.open_files.is_stream(path) or names.is_temporary(names.name_of(path)))
        }

    def _folder_changed_ns(self, path: str) -> int:
        """When the nearest folder above it last got or lost an entry."""
        for folder in reversed([*folders_of(path)]):
            try:
                return self._steady_ns(os.stat(self._local(folder)).st_mtime_ns)
            except OSError:
                continue
        return 0
