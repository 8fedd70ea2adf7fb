"""Tells whether a program that knows nothing of us is in the middle of saving.

A program's files are fit to resume from only between two of its saves. Four signs show a save in
progress: a file is open for writing; a file has changed a moment ago; the newest numbered folder
lacks files that the one before has; or files were deleted and nothing has been written since.
Logs are open, or grow, all the time, and are no such sign.
"""

import fnmatch
import os
import posixpath
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping

from yarn_gpu.storage.entries import folders_of, is_within, printable
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Found, State
from yarn_gpu.worker.processes import OpenFile

# After so long with no change, a save has ended.
QUIET_S = 2.0
# The same, where a file that the program rewrites has not had its turn in this save.
_LONG_QUIET_S = 10.0
# A program that is never that quiet is caught late in its longest pause of so many seconds.
_WINDOW_S = 15.0
_OF_LONGEST_PAUSE = 0.75
# A file with a log's name that is open for less than this is being rewritten.
_LOG_OPEN_S = 1.0
# Weights that stay open at one size for this long, while other files are saved, are a memory map.
_MAPPED_S = 60.0
# A handler that returns from our signal goes on saving. One that exits closes its file at once.
_HANDLER_S = 1.0
_NS = 10**9
# From creating a small file to writing it.
_WRITE_NS = 20 * 10**6


class UnfinishedError(Exception):
    """The files are in the middle of a save, and the state before it is no longer there."""


class SaveDetector:
    """Follows one worker's folders from look to look. Times are those of the files' clock."""

    def __init__(
        self, restored: State, pattern: str, local: Callable[[str], str], *, alone: bool
    ) -> None:
        """`alone` says that the gang has no other worker, whose files would come back here too."""
        self._pattern = names.name_of(pattern.rstrip("/"))
        self._local = local
        self._state = restored
        self._restored = restored
        self._restored_weights = set(filter(names.is_weights, restored))
        self._alone = alone
        self._now_s = self._changed_s = 0.0
        self._last_changed = ""
        self._last_finished_s = 0.0
        # Of each open file: its inode and size, and since when each has been seen.
        self._open: dict[str, tuple[int, float, int, float]] = {}
        self._writing: set[str] = set()
        # Open for good, although their names are not those of logs.
        self._streams: set[str] = set()
        self._seen_closed: set[str] = set()
        self._rewritten: set[str] = set()
        # Files that a signal cut short: what was there, and until when a change is only a close.
        self._cut: dict[str, tuple[Found | None, float]] = {}
        self._signalled_s: float | None = None
        self._checkpointed: Collection[str] = restored
        # The saved files when no save was last in progress, and when fewer were first seen.
        self._settled = self._saved_files(restored)
        self._fewer_s: float | None = None
        self._shapes: dict[str, Counter[str]] = {}
        self._watch_s: float | None = None
        self._changes: Counter[str] = Counter()
        self._pauses: deque[tuple[float, float]] = deque()
        self._newest_folders = self._numbered_folders()

    def begin_watch(self, now_s: float) -> None:
        """From now on looks come often enough to learn the program's rhythm."""
        if self._watch_s is None:
            self._watch_s = now_s

    def end_watch(self) -> None:
        self._watch_s = None
        self._changes.clear()
        self._pauses.clear()

    def look(self, state: State, open_files: Mapping[str, OpenFile], now_s: float) -> None:
        before, self._state, self._now_s = self._state, state, now_s
        changed = [path for path, found in state.items() if before.get(path) != found]
        gone = [path for path in before if path not in state]
        was_writing = self._writing
        self._follow_open_files(open_files)
        for path in {*changed, *gone, *(was_writing - self._writing)}:
            if not self.is_stream(path):
                self._note_change(path, before.get(path), path in was_writing)
        for path, (found, until_s) in list(self._cut.items()):
            now = state.get(path)
            if now is None or (now != found and now.changed_ns / _NS >= until_s):
                del self._cut[path]
        if changed or gone:
            self._newest_folders = self._numbered_folders()
        if changed or gone or was_writing != self._writing:
            fewer = len(self._saved_files(state)) < len(self._settled)
            self._fewer_s = (self._fewer_s or now_s) if fewer else None
        if self._watch_s is not None and not self._blocking():
            self._pauses.append((now_s, self._quiet_s))
            while self._pauses[0][0] < now_s - _WINDOW_S:
                self._pauses.popleft()
        if self._quiet_s >= _LONG_QUIET_S and not (self._unfinished() or self._lost_a_save()):
            self._settle(state)

    def was_paused(self, seconds: float) -> None:
        """The program could not write meanwhile, so that time shows nothing."""
        if self._quiet_s < _LONG_QUIET_S:
            self._changed_s += seconds

    @property
    def _knows_rhythm(self) -> bool:
        """It has been watched for a whole save and the pause after it, or for long."""
        if self._watch_s is None:
            return False
        repeats = max(self._changes.values(), default=0) >= 3
        return repeats or self._now_s - self._watch_s >= _WINDOW_S

    @property
    def is_saving_constantly(self) -> bool:
        return self._knows_rhythm and self._quiet_s < QUIET_S and self.longest_pause_s < QUIET_S

    def obstacle(self) -> str:
        """What shows a save in progress, other than a recent change; or ""."""
        if unfinished := self._blocking():
            return f"{_shown(min(unfinished))} is still being written"
        lost = self._lost_a_save()
        return lost and f"{_shown(lost)} was deleted, and nothing has replaced it"

    @property
    def longest_pause_s(self) -> float:
        return max((quiet_s for _, quiet_s in self._pauses), default=0)

    def is_between_saves(self, *, or_before_this_save: bool = False) -> bool:
        """With the option, it is enough that the state before the save in progress is there."""
        if not self._is_quiet() or (self._blocking() and not or_before_this_save):
            return False
        try:
            self.left_out()
        except UnfinishedError:
            return False
        return True

    def signalled(self) -> None:
        """We signal the program now, in the state of the last look."""
        self._cut |= {path: (self._state[path], self._now_s + _HANDLER_S) for path in self._writing}
        watched_s = 0 if self._watch_s is None else self._now_s - self._watch_s
        is_unchanged = self._signalled_s is not None and self._changed_s <= self._signalled_s
        if not (is_unchanged or self._is_quiet() or 0 < watched_s / 2 <= self._quiet_s):
            self.crashed(self._now_s)
        self._signalled_s = self._now_s

    def crashed(self, at_s: float) -> None:
        """The program died then, so the files that it wrote last may be cut short."""
        since_ns = (at_s - QUIET_S) * _NS
        for path in self._saved_files(self._state):
            if self._state[path].modified_ns >= since_ns:
                self._cut.setdefault(path, (self._state[path], 0))
        self._signalled_s = None

    def left_out(self) -> set[str]:
        """The files and folders of the unfinished save. The rest is as it was before that began.

        Raises UnfinishedError.
        """
        left_out = set()
        for path in sorted(self._unfinished()):
            if not (save := self._new_save_around(path)):
                raise UnfinishedError(f"{_shown(path)} was still being written")
            left_out |= save
        if lost := self._lost_a_save(left_out):
            raise UnfinishedError(f"{_shown(lost)} was deleted, and nothing had replaced it yet")
        return left_out

    def checkpointed(self, state: State) -> None:
        self._checkpointed = state
        self._settle(state)

    def _settle(self, state: State) -> None:
        self._settled, self._fewer_s = self._saved_files(state), None
        for kind, (folder, shape, _) in self._newest_folders.items():
            if folder in state and shape:
                self._shapes[kind] = shape

    def _follow_open_files(self, open_files: Mapping[str, OpenFile]) -> None:
        now_s, before = self._now_s, self._open
        self._open, self._writing = {}, set()
        for path, file in open_files.items():
            if not ((found := self._state.get(path)) and found.is_file):
                continue
            inode, since_s, size, sized_s = before.get(path, (0, now_s, 0, now_s))
            if inode != found.inode:
                since_s = now_s
            if (inode, size) != (found.inode, found.size_bytes):
                sized_s = now_s
            self._open[path] = (found.inode, since_s, found.size_bytes, sized_s)
            if names.is_log(path):
                is_stream = file.appends or now_s - since_s >= _LOG_OPEN_S
            elif self._looks_like_a_save(path):
                is_stream = self._last_finished_s >= sized_s + _MAPPED_S
            else:
                is_stream = file.appends or self._last_finished_s >= since_s + _LOG_OPEN_S / 10
            if is_stream or names.is_database(path):
                self._streams.add(path)
            elif path not in self._streams or path not in before:
                self._streams.discard(path)
                self._writing.add(path)

    def _looks_like_a_save(self, path: str) -> bool:
        is_named = names.is_weights(path) or self._save_around(path) or self._temporary_around(path)
        return bool(is_named) or path in self._seen_closed

    def is_stream(self, path: str) -> bool:
        return path in self._streams or names.is_log(path) or names.is_database(path)

    def _note_change(self, path: str, before: Found | None, was_writing: bool) -> None:
        found = self._state.get(path)
        if found and before and before != found and before.is_file and not was_writing:
            self._rewritten.add(path)
        if path in self._writing:
            return
        at_s = self._now_s
        if found and found.is_file:
            if not was_writing or found != before:
                at_s = min(at_s, found.changed_ns / _NS)
            self._seen_closed.add(path)
            self._last_finished_s = max(self._last_finished_s, at_s)
        if at_s >= self._changed_s:
            self._changed_s, self._last_changed = at_s, path
        if self._watch_s is not None:
            if found is None:
                # Rotation deletes one save for each that it makes.
                self._changes[names.without_numbers(path)] += 1
            elif found.is_file:
                self._changes[path] += 1

    @property
    def _quiet_s(self) -> float:
        return self._now_s - self._changed_s

    def _is_quiet(self) -> bool:
        needed_s = _LONG_QUIET_S if self._expects_more() else QUIET_S
        if self._knows_rhythm:
            needed_s = min(needed_s, _OF_LONGEST_PAUSE * self.longest_pause_s)
        return self._quiet_s >= needed_s

    def _expects_more(self) -> bool:
        folder, earlier_ns = posixpath.dirname(self._last_changed), self._changed_s - QUIET_S
        return self._fewer_s is not None or any(
            posixpath.dirname(path) == folder
            and not self._save_around(path)
            and path in self._state
            and self._state[path].changed_ns / _NS < earlier_ns
            for path in self._rewritten | self._restored_weights
        )

    def _unfinished(self) -> set[str]:
        folders = set()
        for kind, (folder, shape, earlier) in self._newest_folders.items():
            if shape < (earlier or self._shapes.get(kind, Counter())) and not self._is_trusted(
                folder
            ):
                folders.add(folder)
        return self._writing | self._cut.keys() | folders

    def _blocking(self) -> set[str]:
        """A program that saves without pause always has a temporary file open."""
        if not self._knows_rhythm:
            return self._unfinished()
        return {path for path in self._unfinished() if not self._temporary_around(path)}

    def _is_trusted(self, folder: str) -> bool:
        """It is as a checkpoint had it, or our signal's handler wrote it."""
        inside = {
            path: found for path, found in self._state.items() if path.startswith(f"{folder}/")
        }
        newest_s = max((found.changed_ns for found in inside.values()), default=0) / _NS
        if self._signalled_s is not None and newest_s > self._signalled_s:
            return True
        return folder in self._checkpointed and all(path in self._checkpointed for path in inside)

    def _numbered_folders(self) -> dict[str, tuple[str, Counter[str], Counter[str]]]:
        """For each kind of numbered save: the newest folder, its files, and the previous one's."""
        files: dict[str, list[tuple[str, Found]]] = {
            path: []
            for path, found in self._state.items()
            if found.is_folder and self._is_save(path)
        }
        for path, found in self._state.items() if files else ():
            own = self._alone or self._restored.get(path) != found
            if found.is_file and own and path not in self._streams:
                for folder in folders_of(path):
                    if folder in files:
                        files[folder].append((names.without_numbers(path[len(folder) :]), found))
        by_kind: dict[str, list[str]] = {}
        for folder in files:
            if files[folder] or folder not in self._restored:
                parent, name = posixpath.split(folder)
                by_kind.setdefault(f"{parent}/{names.without_numbers(name)}", []).append(folder)

        def age(folder: str) -> tuple[float, list[int]]:
            newest_ns = max((found.modified_ns for _, found in files[folder]), default=float("inf"))
            return newest_ns, names.numbers_in(folder)

        def shape(folder: str) -> Counter[str]:
            return Counter(name for name, _ in files.get(folder, ()))

        newest = {}
        for kind, folders in by_kind.items():
            *_, previous, last = "", *sorted(folders, key=age)
            newest[kind] = (last, shape(last), shape(previous))
        return newest

    def _is_save(self, path: str) -> bool:
        name = names.name_of(path)
        matches = bool(self._pattern) and fnmatch.fnmatchcase(name, self._pattern)
        return "/" in path and (matches or names.is_numbered_save(name))

    def _save_around(self, path: str) -> str:
        """The innermost numbered save that it is part of; or ""."""
        folder = next((each for each in reversed([*folders_of(path)]) if self._is_save(each)), "")
        if folder and folder not in self._checkpointed and not self._has_rewrites(folder):
            return folder
        return path if self._is_save(path) else ""

    def _has_rewrites(self, folder: str) -> bool:
        return any(path.startswith(f"{folder}/") for path in self._rewritten)

    def _temporary_around(self, path: str) -> str:
        parts = (each for each in (*folders_of(path), path) if each not in self._checkpointed)
        return next((each for each in parts if names.is_temporary(names.name_of(each))), "")

    def _new_save_around(self, path: str) -> set[str]:
        """What to leave out with an unfinished path. Empty if it has replaced an older file."""
        if temporary := self._temporary_around(path):
            return {temporary}
        if path in self._checkpointed or path in self._rewritten:
            return set()
        if save := self._save_around(path):
            # Files such as model-20.pt and optimizer-20.pt are one save.
            folder, numbers = posixpath.dirname(save), names.numbers_in(names.name_of(save))
            return {save} | {
                other
                for other in self._state
                if posixpath.dirname(other) == folder
                and other not in self._checkpointed
                and numbers
                and names.numbers_in(names.name_of(other)) == numbers
            }
        if names.is_log(path):
            return {path}
        # It can be new only if its folder got an entry after all else was finished.
        others = self._saved_files(self._state) - self._cut.keys()
        newest_ns = max((self._state[other].changed_ns for other in others), default=0)
        is_new = (
            not names.is_weights(path) and self._folder_changed_ns(path) + _WRITE_NS >= newest_ns
        )
        return {path} if is_new else set()

    def _lost_a_save(self, left_out: Collection[str] = ()) -> str:
        """A file that was deleted, if there are fewer than before and none is newer than that."""
        if not (self._fewer_s or left_out):
            return ""
        saved = {path for path in self._saved_files(self._state) if not is_within(path, left_out)}
        if len(saved) >= len(self._settled):
            return ""
        lost = max(self._settled - saved)
        deleted_ns = min((self._fewer_s or self._now_s) * _NS, self._folder_changed_ns(lost))
        went_on = any(self._state[path].changed_ns >= deleted_ns for path in saved)
        # A program may also write its new save first, and then delete more than that has.
        is_new = any(path not in self._settled and names.is_weights(path) for path in saved)
        return "" if went_on or is_new else lost

    def _saved_files(self, state: State) -> set[str]:
        return {
            path
            for path, found in state.items()
            if found.is_file
            and path not in self._writing
            and not (self.is_stream(path) or names.is_temporary(names.name_of(path)))
        }

    def _folder_changed_ns(self, path: str) -> int:
        """When the nearest folder above it last got or lost an entry."""
        for folder in reversed([*folders_of(path)]):
            try:
                return os.stat(self._local(folder)).st_mtime_ns
            except OSError:
                continue
        return 0


def _shown(path: str) -> str:
    return printable(path.partition("/")[2])[:300]
