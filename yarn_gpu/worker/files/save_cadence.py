"""Learns how long a program rests between its saves, by watching it. Pure."""

import itertools
from collections import Counter, deque

from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import State

# Pauses are remembered for this long, so that one slow step does not set the threshold for good.
_WINDOW_S = 15.0
# After this long the pauses alone decide, since some programs' file times never allow a capture.
_FILE_TIMES_S = 60.0
# Three changes of one file span a whole save and the pause after it.
_REPEATS = 3
_JUST_NOW_S = 0.01
# A program that has made new files of one kind at so many looks is writing a result at each step.
_NEW_FILES = 8


class SaveCadence:
    """Measures the pauses between a program's writes while a checkpoint or a stop is due.

    It learns only during such a watch, since looks come too seldom at other times.
    """

    def __init__(self) -> None:
        self._since_s: float | None = None
        self._now_s = 0.0
        self._changes: Counter[str] = Counter()
        self._new_files: dict[str, set[float]] = {}
        self._has_many_new = False
        self._pauses: deque[tuple[float, float]] = deque()

    def begin_watch(self, now_s: float) -> None:
        if self._since_s is None:
            self._since_s = self._now_s = now_s

    def end_watch(self) -> None:
        self._since_s = None
        self._changes.clear()
        self._new_files.clear()
        self._has_many_new = False
        self._pauses.clear()

    def note_change(self, path: str, *, deleted: bool) -> None:
        if self._since_s is not None:
            # A program that numbers its saves deletes one for each that it makes.
            self._changes[names.without_numbers(path) if deleted else path] += 1

    def note_new(self, path: str, *, is_save: bool) -> None:
        """A new numbered save, or a new file that is no part of one."""
        if self._since_s is not None:
            looks = self._new_files.setdefault(names.without_numbers(path), set())
            looks.add(self._now_s)
            self._has_many_new |= len(looks) >= (_REPEATS if is_save else _NEW_FILES)

    def note_look(self, now_s: float, quiet_s: float | None) -> None:
        """`quiet_s` is how long nothing has changed, or None if a save is clearly in progress."""
        self._now_s = now_s
        if self._since_s is not None and quiet_s is not None:
            self._pauses.append((now_s, quiet_s))
        while self._pauses and self._pauses[0][0] < now_s - _WINDOW_S:
            self._pauses.popleft()

    @property
    def watched_s(self) -> float:
        return 0 if self._since_s is None else self._now_s - self._since_s

    @property
    def is_known(self) -> bool:
        repeats = max(self._changes.values(), default=0) >= _REPEATS
        return repeats or self._has_many_new or self.watched_s >= _WINDOW_S

    @property
    def never_rests(self) -> bool:
        """Whether most looks find the program's one file just replaced.

        Its few pauses are then waits for a busy CPU. With several files, a save that takes most of
        the time would look the same.
        """
        if sum(not names.is_temporary(names.name_of(path)) for path in self._changes) != 1:
            return False
        busy = sum(quiet_s < _JUST_NOW_S for _, quiet_s in self._pauses)
        return busy >= max(_REPEATS, 0.6 * len(self._pauses))

    def long_enough_s(self, state: State) -> float:
        """How long a pause must have lasted to be the one between two saves."""
        if self.never_rests:
            return 0
        # A program with uneven pauses seldom gets late into its longest, so the threshold drops.
        enough_s = self.longest_pause_s * (0.75 if self.watched_s < _WINDOW_S / 2 else 0.55)
        if self.watched_s >= _FILE_TIMES_S:
            return enough_s
        # Our looks may have missed the long pause, but the files' times do not. In the middle of a
        # save it lies between the files that are still old and those that are already new.
        rewritten = (path for path, count in self._changes.items() if count > 1 and path in state)
        times_ns = sorted(state[path].changed_ns for path in rewritten)
        gaps_s = [(b - a) / 1e9 for a, b in itertools.pairwise(times_ns)]
        if self.watched_s >= _WINDOW_S:
            # A gap of several pauses belongs to a file that only some saves rewrite.
            gaps_s = [gap_s for gap_s in gaps_s if gap_s < _REPEATS * self.longest_pause_s]
        return max([enough_s, *gaps_s])

    @property
    def longest_pause_s(self) -> float:
        return max((quiet_s for _, quiet_s in self._pauses), default=0)
