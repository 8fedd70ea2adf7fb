"""The three folders that a worker keeps, and what the job has written in them. Calls block."""

import os
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from yarn_gpu.base.system import System
from yarn_gpu.bundles.snapshot.gitignore import last_match, rules_of
from yarn_gpu.storage.entries import CHECKPOINT, OUTPUT, WORK, Entry, Kind, Origin, top_of

_CACHES = {
    "__pycache__",
    ".cache",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".venv",
}
_BYTECODE = (".pyc", ".pyo")
# A folder that has one of these is a virtualenv, a conda environment or a cache.
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Found(msgspec.Struct, frozen=True, gc=False):
    """What a scan saw at one path. A file that is found equal twice has not changed."""

    mode: int
    size_bytes: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0
    # These two mean the same as in an Entry.
    target: str = ""
    kept_target: str = ""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def entry(self, path: str, origin: Origin = Origin.WRITTEN) -> Entry:
        """The entry for this file, as yet without a checksum or a stored path."""
        return Entry(
            path,
            _KINDS[stat.S_IFMT(self.mode)],
            origin,
            stat.S_IMODE(self.mode),
            self.size_bytes,
            self.modified_ns,
            target=self.target,
            kept_target=self.kept_target,
        )


_KINDS = {
    stat.S_IFREG: Kind.FILE,
    stat.S_IFDIR: Kind.FOLDER,
    stat.S_IFLNK: Kind.LINK,
    0: Kind.REMOVED,
}
REMOVED = Found(0)
# By kept path, such as "work/out/model.pt": all that the folders have beyond the job's snapshot.
State = dict[str, Found]
# Whether to leave out a kept path, given its absolute path and what is there.
_Skip = Callable[[str, str, Found], bool]


class Scratch:
    """Says which files of the working folder are never stored.

    The job's `scratch` patterns add to the defaults, or with `!` undo one.
    """

    def __init__(self, patterns: Sequence[str], own_paths: Collection[str] = ()) -> None:
        """`own_paths` are left out whatever the patterns say."""
        self._rules = rules_of(patterns)
        self._own_paths = own_paths

    def covers(self, path: str, file: str, *, is_folder: bool) -> bool:
        """`path` starts at the working folder, and `file` is the same as an absolute path."""
        if path in self._own_paths:
            return True
        if self._rules and (rule := last_match(self._rules, f"/{path}", is_folder=is_folder)):
            return not rule.negated
        if not is_folder:
            return path.endswith(_BYTECODE)
        is_named = path.rpartition("/")[2] in _CACHES
        return is_named or any(os.access(f"{file}/{mark}", os.F_OK) for mark in _MARKS)


class Folders:
    """The working folder, the output folder and YARN_GPU_CHECKPOINT_DIR, as one tree of paths."""

    def __init__(
        self, work: Path, output: Path, checkpoint: Path, scratch: Scratch, system: System
    ) -> None:
        """What the folders hold now is the snapshot and our own files, and counts as unwritten."""
        # The output folder may be inside the working folder, so it has to come first.
        self._spelled = {OUTPUT: output, CHECKPOINT: checkpoint, WORK: work}
        self._real = {top: os.path.realpath(path) for top, path in self._spelled.items()}
        self._scratch = scratch
        self._system = system
        # By kept path, why the last scan could not look there.
        self.errors: dict[str, str] = {}
        self._snapshot: State = {}
        self._snapshot = dict(self._walk_all((OUTPUT, WORK), self.errors))
        self._expected = set(self._snapshot)

    def local(self, path: str) -> Path:
        return Path(self.file(path))

    def file(self, path: str) -> str:
        top, slash, rest = path.partition("/")
        return self._real[top] + slash + rest

    def kept_path(self, file: str) -> str:
        """The kept path of a real path, or "" if that is in none of the folders."""
        for top, folder in self._real.items():
            if file == folder or file.startswith(f"{folder}/"):
                return top + file[len(folder) :]
        return ""

    def link_target(self, entry: Entry, link: Path) -> str:
        """What a restored link points to. The folders have other paths in each attempt."""
        top, _, rest = entry.kept_target.partition("/")
        if top not in self._real:
            return entry.target
        if os.path.normpath(link.parent / entry.target) == self.file(entry.kept_target):
            return entry.target
        return str(self._spelled[top] / rest)

    def expect(self, paths: Iterable[str]) -> None:
        """Note restored paths, so that a scan which misses one reports it as removed."""
        self._expected.update(paths)

    def origin(self, path: str, found: Found) -> Origin:
        return Origin.SNAPSHOT if self._snapshot.get(path) == found else Origin.WRITTEN

    def scan(self) -> State:
        state: State = {}
        missing, errors = set(self._expected), dict[str, str]()
        for path, found in self._walk_all(self._real, errors):
            missing.discard(path)
            if self._snapshot.get(path) != found or top_of(path) == OUTPUT:
                state[path] = found
        # A missing path that still exists has become scratch, or cannot be read.
        state.update((path, REMOVED) for path in missing if _is_gone(self.file(path)))
        self._follow_output_links(state)
        self.errors = errors
        return state

    def scan_save(self, folder: Path) -> State:
        """Scan the folder of a `checkpoint()` block, with paths relative to it. Raises OSError."""
        errors: dict[str, str] = {}
        real = os.path.realpath(folder)
        state = {}
        for path, found in self._walk(real, "", lambda *_: False, errors, follow=True):
            if found.target.startswith(("/", "..")) and not found.is_file:
                # The folder comes back under another name.
                target = _one_hop(f"{real}{path}", found.target)
                if target.startswith(f"{real}/"):
                    inside = os.path.relpath(target, os.path.dirname(f"{real}{path}"))
                    found = Found(found.mode, target=inside)
            state[path[1:]] = found
        if errors:
            raise OSError(f"{min(errors)[1:]} cannot be read: {errors[min(errors)]}")
        return state

    def _walk_all(self, tops: Iterable[str], errors: dict[str, str]) -> Iterator[tuple[str, Found]]:
        for top in tops:
            if os.path.islink(self._real[top]):
                errors[top] = "it was replaced by a link"
                continue
            skip = self._is_scratch if top == WORK else lambda *_: False
            yield from self._walk(self._real[top], top, skip, errors, follow=top == CHECKPOINT)

    def _is_scratch(self, path: str, file: str, found: Found) -> bool:
        # Most of a snapshot never changes, and matching patterns is slow.
        if not found.is_folder and self._snapshot.get(path) == found:
            return False
        return (file == self._real[OUTPUT] and found.is_folder) or self._scratch.covers(
            path[len(WORK) + 1 :], file, is_folder=found.is_folder
        )

    def _walk(
        self, top: str, top_path: str, skip: _Skip, errors: dict[str, str], *, follow: bool
    ) -> Iterator[tuple[str, Found]]:
        """Pipes, sockets and devices hold no data, and are passed over."""
        folders, followed = [(top, top_path)], {top}
        while folders:
            folder, folder_path = folders.pop()
            try:
                with os.scandir(folder) as listing:
                    for each in listing:
                        path = f"{folder_path}/{each.name}"
                        try:
                            found = self._found(each.stat(follow_symlinks=False))
                            if stat.S_ISLNK(found.mode):
                                found = self._link(each.path, top if follow else None, followed)
                        except FileNotFoundError:
                            continue
                        if stat.S_IFMT(found.mode) in _KINDS and not skip(path, each.path, found):
                            yield path, found
                            if found.is_folder:
                                folders.append((each.path, path))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                errors[folder_path] = error.strerror or str(error)

    def _link(self, file: str, top: str | None, followed: set[str]) -> Found:
        """With `top`, a link out of that folder is followed if its target may not outlive us."""
        target = os.readlink(file)
        kept_target = self.kept_path(_one_hop(file, target))
        link = Found(stat.S_IFLNK | 0o777, target=target, kept_target=kept_target)
        if top is None or f"{(real := os.path.realpath(file))}/".startswith(f"{top}/"):
            return link
        if os.path.isfile(real):
            return self._with_content(link, real)
        local = (os.path.dirname(self._real[WORK]), tempfile.gettempdir())
        is_local = any(real.startswith(f"{folder}/") for folder in local)
        if is_local and os.path.isdir(real) and not (real in followed or top.startswith(real)):
            followed.add(real)
            return self._found(os.stat(real))
        return link

    def _follow_output_links(self, state: State) -> None:
        """An output may be a link to a file that is scratch, or that the job has not changed."""
        for path, found in state.items():
            if found.kept_target and found.kept_target not in state and top_of(path) == OUTPUT:
                real = os.path.realpath(self.file(path))
                if self.kept_path(real) and os.path.isfile(real):
                    state[path] = self._with_content(found, real)

    def _found(self, status: os.stat_result) -> Found:
        if not stat.S_ISREG(status.st_mode):
            return Found(status.st_mode)
        changed_ns = self._system.changed_ns(status)
        return Found(status.st_mode, status.st_size, status.st_mtime_ns, changed_ns, status.st_ino)

    def _with_content(self, link: Found, file: str) -> Found:
        try:
            content = self._found(os.stat(file))
        except OSError:
            return link
        return msgspec.structs.replace(content, target=link.target, kept_target=link.kept_target)


def _one_hop(link: str, target: str) -> str:
    """The real path of what a link points to, which may itself be a link."""
    folder, name = os.path.split(os.path.join(os.path.dirname(link), target.rstrip("/") or "/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _is_gone(file: str) -> bool:
    try:
        os.lstat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
