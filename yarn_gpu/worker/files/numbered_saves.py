"""Saves that get a new name each time, such as checkpoint-500, and whether the newest is whole."""

import fnmatch
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from yarn_gpu.storage.entries import folders_of
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Found, State

# How many files of each name a folder has, with the numbers taken out of the names.
_Shape = Counter[str]


class _Newest(NamedTuple):
    folder: str
    shape: _Shape
    # Empty if the program has deleted the folder before.
    previous_shape: _Shape


class NumberedSaves:
    """A series is the folders of one parent whose names differ only in their numbers."""

    def __init__(self, pattern: str, restored: State, *, alone: bool) -> None:
        """Unless the worker is `alone`, restored folders also have the other workers' files."""
        self._pattern = names.name_of(pattern.rstrip("/"))
        self._restored = restored
        self._alone = alone
        self._newest: dict[str, _Newest] = {}
        self._whole_shapes: dict[str, _Shape] = {}
        self.follow(restored)
        self.note_whole(restored)

    def is_save(self, path: str) -> bool:
        name = names.name_of(path)
        matches = bool(self._pattern) and fnmatch.fnmatchcase(name, self._pattern)
        return "/" in path and (matches or names.is_numbered_save(name))

    def folder_around(self, path: str) -> str:
        """The innermost such folder above it; or ""."""
        return next(filter(self.is_save, reversed([*folders_of(path)])), "")

    def follow(self, state: State) -> None:
        files: dict[str, list[tuple[str, Found]]] = {
            path: [] for path, found in state.items() if found.is_folder and self.is_save(path)
        }
        for path, found in state.items() if files else ():
            if found.is_file and (self._alone or self._restored.get(path) != found):
                for folder in filter(files.__contains__, folders_of(path)):
                    files[folder].append((names.without_numbers(path[len(folder) :]), found))

        def age(folder: str) -> tuple[float, list[int]]:
            newest_ns = max((found.modified_ns for _, found in files[folder]), default=float("inf"))
            return newest_ns, names.numbers_in(folder)

        def shape(folder: str) -> _Shape:
            return Counter(name for name, _ in files.get(folder, ()))

        own = (folder for folder in files if files[folder] or folder not in self._restored)
        self._newest = {}
        for series, folders in _by_series(own).items():
            *_, previous, last = "", *sorted(folders, key=age)
            self._newest[series] = _Newest(last, shape(last), shape(previous))

    def note_whole(self, state: State) -> None:
        """The newest folders that this state has are whole."""
        for series, newest in self._newest.items():
            if newest.folder in state and newest.shape:
                self._whole_shapes[series] = newest.shape

    def incomplete(self) -> Iterator[str]:
        """The newest folders that lack files of the one before, and have no others instead."""
        for series, newest in self._newest.items():
            if newest.shape < (newest.previous_shape or self._whole_shapes.get(series, Counter())):
                yield newest.folder


def _by_series(folders: Iterable[str]) -> dict[str, list[str]]:
    by_series: dict[str, list[str]] = {}
    for folder in folders:
        parent, name = posixpath.split(folder)
        by_series.setdefault(f"{parent}/{names.without_numbers(name)}", []).append(folder)
    return by_series
