"""Saves that get a new name each time, such as checkpoint-500, and whether the newest is whole."""

import fnmatch
import functools
import operator
import posixpath
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from yarn_gpu.storage.entries import folders_of
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Found, State

# How many files of each name a save has, with the numbers taken out of the names.
_Shape = Counter[str]
# The newest save must have the files that this many earlier saves had in common.
_COMPARED = 2
# Numbered files that were written closer together than this are shares of one save.
_APART_NS = 2 * 10**9


class _Save(NamedTuple):
    """A folder, or the files of one folder that have the same number. It sorts by its age."""

    newest_ns: float
    numbers: list[int]
    # The folder, or one of the files.
    path: str
    shape: _Shape


class NumberedSaves:
    """Compares the newest save of each series with earlier ones, to see whether it lacks files.

    A series is the saves in one folder whose names differ only in their numbers.
    """

    def __init__(self, pattern: str, restored: State, *, alone: bool) -> None:
        """Unless the worker is `alone`, restored saves also have the other workers' files."""
        self._pattern = names.name_of(pattern.rstrip("/"))
        self._restored = restored
        self._alone = alone
        # By series: the newest save, and the whole ones before it, deleted or not.
        self._newest: dict[str, _Save] = {}
        self._earlier: dict[str, dict[str, _Save]] = {}
        self.follow(restored)
        self.note_whole(restored)

    def is_save(self, path: str, *, is_folder: bool = False) -> bool:
        parent, name = posixpath.split(path)
        if not parent or (self._pattern and fnmatch.fnmatchcase(name, self._pattern)):
            return bool(parent)
        if name.isdecimal():
            return names.holds_saves(names.name_of(parent)) and "/" in parent
        return names.is_numbered_save(name, is_folder=is_folder)

    def folder_around(self, path: str) -> str:
        """The innermost numbered save that `path` lies in, or ""."""
        folders = reversed([*folders_of(path)])
        return next((folder for folder in folders if self.is_save(folder, is_folder=True)), "")

    def follow(self, state: State) -> None:
        own = {
            path: found
            for path, found in state.items()
            if found.is_file and (self._alone or self._restored.get(path) != found)
        }
        by_series: dict[str, list[_Save]] = {}
        for series, save in (*self._folders(state, own), *self._groups_of_files(own)):
            by_series.setdefault(series, []).append(save)
        self._newest = {}
        for series, saves in by_series.items():
            *earlier, self._newest[series] = sorted(saves, key=lambda save: save[:3])
            # A save that the program is deleting has been seen with more files.
            known = self._earlier.get(series, {})
            for save in earlier[-_COMPARED:]:
                if save.path not in known or known[save.path].shape < save.shape:
                    self._remember(series, save)

    def note_whole(self, state: State) -> None:
        """Remember the newest saves that `state` has as complete."""
        for series, save in self._newest.items():
            if save.path in state:
                self._remember(series, save)

    def _remember(self, series: str, save: _Save) -> None:
        if save.shape:
            saves = {**self._earlier.get(series, {}), save.path: save}.values()
            newest = sorted(saves, key=lambda each: each[:3])[-_COMPARED - 1 :]
            self._earlier[series] = {each.path: each for each in newest}

    def incomplete(self) -> Iterator[str]:
        """The newest saves that lack files of those before, and have no others instead."""
        for series, save in self._newest.items():
            earlier = self._before(series, save)
            if earlier and save.shape < functools.reduce(operator.and_, earlier):
                yield save.path

    def is_in_first_save(self, path: str) -> bool:
        """Whether `path` is in the first save of its series, whose files are not yet known."""
        return any(
            (path == save.path or path.startswith(f"{save.path}/"))
            and not self._before(series, save)
            for series, save in self._newest.items()
        )

    def _before(self, series: str, save: _Save) -> list[_Shape]:
        known = self._earlier.get(series, {})
        earlier = [each for path, each in known.items() if path != save.path]
        if series.endswith("/"):
            earlier = [each for each in earlier if each.newest_ns < save.newest_ns - _APART_NS]
        return [each.shape for each in earlier[-_COMPARED:]]

    def _folders(self, state: State, own: State) -> Iterator[tuple[str, _Save]]:
        files: dict[str, list[tuple[str, Found]]] = {
            path: []
            for path, found in state.items()
            if found.is_folder and self.is_save(path, is_folder=True)
        }
        for path, found in own.items() if files else ():
            for folder in filter(files.__contains__, folders_of(path)):
                files[folder].append((path[len(folder) :], found))
        for folder, inside in files.items():
            if inside or folder not in self._restored:
                parent, name = posixpath.split(folder)
                yield f"{parent}/{names.without_numbers(name)}", _save(folder, inside)

    def _groups_of_files(self, own: State) -> Iterator[tuple[str, _Save]]:
        """Saves such as model-20.pt with optimizer-20.pt. Their folder names their series."""
        groups: dict[tuple[str, int], list[tuple[str, Found]]] = {}
        for path, found in own.items():
            if names.is_weights(path) and not self.folder_around(path):
                parent, name = posixpath.split(path)
                for number in names.numbers_in(name)[:1]:
                    groups.setdefault((parent, number), []).append((path, found))
        for (parent, _), files in groups.items():
            if saves := [path for path, _ in files if self.is_save(path)]:
                yield f"{parent}/", _save(min(saves), files)


def _save(path: str, files: list[tuple[str, Found]]) -> _Save:
    newest_ns = max((found.modified_ns for _, found in files), default=float("inf"))
    needed = (name for name, _ in files if not names.is_report(name))
    shape = Counter(map(names.without_numbers, needed))
    return _Save(newest_ns, names.numbers_in(path), path, shape)
