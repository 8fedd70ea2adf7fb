"""Tells a file that is being saved from one that stays open for the whole run. Pure."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Found, State
from yarn_gpu.worker.processes.procfs import OpenFile

# A log, or a program's output, that is open for less than this is a small file being rewritten.
_LOG_OPEN_S = 1.0
# No file of one save is finished this long after another of them was opened, or last grew.
_SAME_SAVE_S = 60.0


@dataclass
class _Open:
    """What has been seen of a file since it was opened."""

    found: Found
    since_s: float
    size_since_s: float
    is_stream: bool = False
    changes_in_place: int = 0
    # How often each other file was finished since it was opened, and since it last grew.
    saves: Counter[str] = field(default_factory=Counter)
    saves_at_this_size: Counter[str] = field(default_factory=Counter)
    last_save_s: float = 0


class OpenFiles:
    """Sorts the files that are open for writing into streams and files that are being saved.

    A stream stays open, as a log does, and is usable as it is at any moment.
    """

    def __init__(self, has_name_of_save: Callable[[str], bool]) -> None:
        self.being_saved: set[str] = set()
        self._has_name_of_save = has_name_of_save
        self._open: dict[str, _Open] = {}
        self._streams: set[str] = set()
        self._seen_closed: set[str] = set()

    def is_stream(self, path: str) -> bool:
        return path in self._streams or names.is_log(path) or names.is_database(path)

    def looks_like_a_save(self, path: str) -> bool:
        return path in self._seen_closed or self._has_name_of_save(path)

    def note_finished(self, path: str, at_s: float) -> None:
        """The program has written a file and closed it."""
        self._seen_closed.add(path)
        if not self.is_stream(path):
            is_numbered = names.is_numbered_save(names.name_of(path)) and not names.is_shard(path)
            save = names.without_numbers(path) if is_numbered else path
            for each in self._open.values():
                if at_s > each.since_s:
                    each.last_save_s = max(each.last_save_s, at_s)
                    each.saves[save] += 1
                    each.saves_at_this_size[save] += at_s > each.size_since_s

    def follow(self, open_files: Mapping[str, OpenFile], state: State, now_s: float) -> None:
        before, self._open, self.being_saved = self._open, {}, set()
        for path, file in open_files.items():
            if not ((found := state.get(path)) and found.is_file):
                continue
            seen = before.get(path)
            if seen is None or seen.found.inode != found.inode:
                seen = _Open(found, now_s, now_s)
            elif seen.found.size_bytes != found.size_bytes:
                seen.size_since_s = now_s
                seen.saves_at_this_size.clear()
            elif seen.found.modified_ns != found.modified_ns:
                seen.changes_in_place += 1
            seen.found, self._open[path] = found, seen
            seen.is_stream = seen.is_stream or self._stays_open(path, file, seen, now_s)
            if seen.is_stream:
                self._streams.add(path)
            else:
                self._streams.discard(path)
                self.being_saved.add(path)

    def _stays_open(self, path: str, file: OpenFile, seen: _Open, now_s: float) -> bool:
        if file.appends or names.is_database(path):
            return True
        # A memory map, or a store such as shelve's, is changed where it lies.
        has_lasted = now_s >= seen.since_s + _LOG_OPEN_S
        if has_lasted and (file.is_mapped or (file.also_reads and seen.changes_in_place >= 2)):
            return True
        if self.looks_like_a_save(path):
            # Only a program that goes on saving other files shows that it is not stuck in this.
            saves = seen.saves if file.also_reads else seen.saves_at_this_size
            return seen.last_save_s >= seen.size_since_s + _SAME_SAVE_S or _has_repeats(path, saves)
        if names.is_log(path) or file.is_output:
            return has_lasted
        has_outlasted_a_save = seen.last_save_s >= seen.since_s + _SAME_SAVE_S
        is_text = path.endswith(".txt") and bool(seen.saves)
        return is_text or has_outlasted_a_save or _has_repeats(path, seen.saves)


def _has_repeats(path: str, saves: Counter[str]) -> bool:
    """Whether another file was saved twice. Files named like `path` may be other ranks' shards."""
    return any(count >= 2 for save, count in saves.items() if save != names.without_numbers(path))
