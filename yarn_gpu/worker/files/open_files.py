"""Tells a file that is being saved from one that stays open for the whole run. Pure."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import State
from yarn_gpu.worker.processes import OpenFile

# A file with a log's name that is open for less than this is being rewritten.
_LOG_OPEN_S = 1.0
# The files of one save may be finished this long after one of them was seen open.
_SAME_SAVE_S = 0.1
# A save that stays open at one size for this long, while others are finished, is a memory map.
_MAPPED_S = 60.0


class _Seen(NamedTuple):
    inode: int
    since_s: float
    size_bytes: int
    size_since_s: float
    is_stream: bool


class OpenFiles:
    """A stream is a file that stays open, such as a log. It is usable as it is at any moment."""

    def __init__(self, looks_like_a_save: Callable[[str], bool]) -> None:
        self.being_saved: set[str] = set()
        self._looks_like_a_save = looks_like_a_save
        self._seen: dict[str, _Seen] = {}
        self._streams: set[str] = set()

    def is_stream(self, path: str) -> bool:
        return path in self._streams or names.is_log(path) or names.is_database(path)

    def follow(
        self, open_files: Mapping[str, OpenFile], state: State, now_s: float, last_save_s: float
    ) -> None:
        """`last_save_s` is when the program last finished any file but a stream."""
        before, self._seen, self.being_saved = self._seen, {}, set()
        for path, file in open_files.items():
            if not ((found := state.get(path)) and found.is_file):
                continue
            seen = before.get(path)
            if seen is None or seen.inode != found.inode:
                seen = _Seen(found.inode, now_s, found.size_bytes, now_s, is_stream=False)
            elif seen.size_bytes != found.size_bytes:
                seen = seen._replace(size_bytes=found.size_bytes, size_since_s=now_s)
            if seen.is_stream or names.is_database(path):
                is_stream = True
            elif names.is_log(path):
                is_stream = file.appends or now_s >= seen.since_s + _LOG_OPEN_S
            elif self._looks_like_a_save(path):
                is_stream = last_save_s >= seen.size_since_s + _MAPPED_S
            else:
                is_stream = file.appends or last_save_s >= seen.since_s + _SAME_SAVE_S
            self._seen[path] = seen._replace(is_stream=is_stream)
            if is_stream:
                self._streams.add(path)
            else:
                self._streams.discard(path)
                self.being_saved.add(path)
