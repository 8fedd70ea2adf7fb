"""Walks a job's `workdir`, and decides for each path whether it is shipped. Reads no content."""

import contextlib
import heapq
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from yarn_gpu.bundles.snapshot import gitignore
from yarn_gpu.bundles.snapshot.repository import Repository, repository_at

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# Nobody misses these, so they are not reported as left out.
_NEVER_SHIPPED = (".git", "__pycache__")


class Includes(NamedTuple):
    """Matches a job's `include` patterns one name at a time, so that a walk knows where to look."""

    # Each pattern, with the names that it must still match below the current path.
    remaining: frozenset[tuple[str, tuple[str, ...]]] = frozenset()

    @classmethod
    def of(cls, patterns: Iterable[str]) -> "Includes":
        return cls(frozenset((pattern, _names(pattern)) for pattern in patterns))

    def below(self, name: str, *, only_if_named: bool = False) -> "Includes":
        """Return the patterns that remain one level down, at `name`.

        With `only_if_named`, only a pattern that spells out `name` matches it.
        """
        following = set()
        for pattern, names in self.remaining:
            if not only_if_named and names[:1] in ((), ("**",)):
                following.add((pattern, names))
            while names[:1] == ("**",):
                names = names[1:]
                if not names and not only_if_named:
                    following.add((pattern, ()))
            if names and (names[0] == name or (not only_if_named and fnmatchcase(name, names[0]))):
                following.add((pattern, names[1:]))
        return Includes(frozenset(following))

    @property
    def matched(self) -> set[str]:
        """The patterns that match this path, or a folder above it."""
        return {pattern for pattern, names in self.remaining if not names}


def _names(pattern: str) -> tuple[str, ...]:
    names = tuple(name for name in pattern.split("/") if name not in ("", "."))
    # As in .gitignore, `*.so` matches at any depth. A plain name such as `.env` is one path.
    is_anywhere = "/" not in pattern.rstrip("/") and any(mark in pattern for mark in "*?")
    return ("**", *names) if is_anywhere else names


class Entry(NamedTuple):
    """One file, folder or link of a snapshot."""

    name: str  # relative to the workdir
    mode: int
    size: int
    # This is its path on this machine. A link's content may be outside the workdir.
    source: str
    # Only a link has a target.
    target: str = ""


class _Scope(NamedTuple):
    """The rules that decide which entries of one folder are shipped."""

    repository: Repository | None = None
    # Where git is not asked, these are the rules of the .gitignore files seen so far.
    rules: list[gitignore.Rule] | None = None
    includes: Includes = Includes()
    # Why the folder is left out, if it is only entered for its tracked or included files.
    cause: str | None = None


class Walk:
    """One walk over a workdir, which yields the entries to ship and notes what is left out."""

    def __init__(
        self, workdir: str, home: str, environments: Sequence[str], stack: contextlib.ExitStack
    ) -> None:
        """All paths must be real paths. Closing `stack` ends the git processes."""
        self._workdir = workdir
        self._home = home
        self._environments = environments
        self._stack = stack
        self._repositories: dict[str, Repository | None] = {}
        # This maps a path on this machine to its name in the snapshot.
        self._names = {workdir: "."}
        # The links are a heap, ordered by the depth of their targets. A linked folder is thus
        # shipped before anything in it, and a second link to a file does not move it from its
        # neighbours.
        self._links: list[tuple[int, Entry, Includes]] = []
        self.left_out: dict[str, str] = {}
        # This gives the target of each link whose content is not shipped.
        self.outside_links: dict[str, str] = {}
        self.matched_patterns: set[str] = set()

    def entries(self, include: Sequence[str]) -> Iterator[Entry]:
        yield from self._content(self._workdir, "", self._top(self._workdir, Includes.of(include)))
        # Links come last, because a link to something that is shipped anyway can stay a link.
        while self._links:
            _, link, includes = heapq.heappop(self._links)
            yield from self._link(link, includes)

    def _top(self, folder: str, includes: Includes) -> _Scope:
        """Return the scope of a folder that the user chose, as the workdir or by linking to it."""
        repository = next(self._repositories_above(folder), None)
        if repository is None:
            return _Scope(None, [], includes)
        if repository.top != folder and repository.ignoring_rule(folder):
            # git ignores this whole folder, so only the .gitignore files inside it apply.
            return _Scope(repository, [], includes)
        gitignore.read(Path(repository.top, ".git/info/exclude"))
        for parent in Path(folder).parents:
            if parent.is_relative_to(repository.top):
                gitignore.read(parent / ".gitignore")
        return _Scope(repository, None, includes)

    def _content(self, folder: str, prefix: str, scope: _Scope) -> Iterator[Entry]:
        if scope.cause is None:
            if repository := self._repository_at(folder):
                scope = _Scope(repository, None, scope.includes)
            if scope.rules is None:
                gitignore.read(Path(folder, ".gitignore"))
            else:
                scope = scope._replace(rules=scope.rules + gitignore.rules_in(Path(folder)))
        with os.scandir(folder) as listing:
            children = sorted(listing, key=lambda child: child.name)
        for child in children:
            if child.name not in _NEVER_SHIPPED:
                yield from self._child(child, prefix + child.name, scope)

    def _child(self, child: os.DirEntry[str], name: str, scope: _Scope) -> Iterator[Entry]:
        path, is_folder = child.path, child.is_dir(follow_symlinks=False)
        if cause := self._why_never(child):
            self.left_out[name] = cause
            return
        is_environment = is_folder and _is_environment(path)
        includes = scope.includes.below(child.name, only_if_named=is_environment)
        is_tracked = bool(scope.repository and scope.repository.tracks(path))
        self.matched_patterns |= includes.matched
        cause = None
        if not includes.matched and (is_folder or not is_tracked):
            cause = scope.cause or _why_ignored(path, scope, is_folder=is_folder)
            if is_environment:
                cause = "is a Python environment"
            elif is_tracked and self._repository_at(path):
                cause = None  # a submodule
        inner = scope._replace(includes=includes, cause=cause)
        if cause is None:
            yield from self._add(path, name, inner)
        elif is_folder and (is_tracked or (includes.remaining and os.access(path, os.R_OK))):
            yield from self._part_of(path, name, inner)
        else:
            self.left_out[name] = cause

    def _part_of(self, folder: str, name: str, scope: _Scope) -> Iterator[Entry]:
        """Yield the tracked or included files of a folder that is otherwise left out."""
        assert scope.cause
        before = len(self.left_out), len(self._links)
        content = self._content(folder, f"{name}/", scope)
        first = next(content, None)
        if first or len(self._links) > before[1]:
            self._names[folder] = name
            yield Entry(name, stat.S_IFDIR | 0o755, 0, folder)
            yield from filter(None, [first])
            yield from content
        else:
            while len(self.left_out) > before[0]:
                self.left_out.popitem()
            self.left_out[name] = scope.cause

    def _add(self, path: str, name: str, scope: _Scope) -> Iterator[Entry]:
        status = os.lstat(path)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        entry = Entry(name, status.st_mode, size, path)
        if path in self._names:
            # A second way to one file or folder stays a link, which also ends every cycle.
            yield _as_link(entry, _relative(self._names[path], name))
            return
        self._names[path] = name
        if stat.S_ISLNK(entry.mode):
            depth = len(Path(os.path.realpath(path)).parts)
            heapq.heappush(self._links, (depth, entry, scope.includes))
            return
        yield entry
        if stat.S_ISDIR(entry.mode):
            yield from self._content(path, f"{name}/", scope)

    def _link(self, link: Entry, includes: Includes) -> Iterator[Entry]:
        real = os.path.realpath(link.source)
        # This is the link's direct target, which may be a link itself.
        named = os.path.normpath(
            os.path.join(os.path.dirname(link.source), os.readlink(link.source))
        )
        if os.path.realpath(named) != real:
            named = real
        if known := self._names.get(named) or self._names.get(real):
            yield _as_link(link, _relative(known, link.name))
        elif _inside(named, self._workdir) and self._is_in_environment(named):
            # The worker puts the job's environment in that place.
            yield _as_link(link, _relative(os.path.relpath(named, self._workdir), link.name))
        elif self._is_shipped_for_a_link(real):
            scope = self._top(real, includes) if os.path.isdir(real) else _Scope()
            yield from self._add(real, link.name, scope)
        elif not os.path.exists(real) and (name := self._future_name(real)):
            # The job may be about to create it.
            yield _as_link(link, _relative(name, link.name))
        else:
            # The target is absolute, because the job's folder has other neighbours than the
            # workdir.
            target = real if _inside(named, self._workdir) else named
            self.outside_links[link.name] = target
            yield _as_link(link, target)

    def _future_name(self, path: str) -> str | None:
        """Return the name that a missing path would have, if a folder above it is shipped."""
        for folder in map(str, Path(path).parents):
            if folder in self._names:
                return posixpath.join(self._names[folder], os.path.relpath(path, folder))
        return None

    def _is_shipped_for_a_link(self, real: str) -> bool:
        if not (os.path.isfile(real) or os.path.isdir(real)) or _inside(real, self._home):
            return False
        if ".git" in real.split("/") or self._is_in_environment(real) or _is_environment(real):
            return False
        if _inside(real, self._workdir):
            return True
        for depth, repository in enumerate(self._repositories_above(self._workdir)):
            if _inside(real, repository.top):
                # An outer repository, such as one for a home folder's settings, may hold data.
                is_own = depth == 0 and not repository.ignoring_rule(self._workdir)
                return is_own or repository.tracks(real)
        return False

    def _why_never(self, child: os.DirEntry[str]) -> str | None:
        if child.path == self._home:
            return "holds yarn-gpu's own keys"
        if child.path in self._environments:
            return "is the job's environment"
        if not (child.is_symlink() or child.is_file() or child.is_dir()):
            return "is a socket, pipe or device"
        return None

    def _is_in_environment(self, path: str) -> bool:
        return any(_inside(path, environment) for environment in self._environments)

    def _repositories_above(self, folder: str) -> Iterator[Repository]:
        """Yield the repositories at or above `folder`, nearest first."""
        return filter(None, map(self._repository_at, [folder, *map(str, Path(folder).parents)]))

    def _repository_at(self, folder: str) -> Repository | None:
        if folder not in self._repositories:
            self._repositories[folder] = self._stack.enter_context(repository_at(folder))
        return self._repositories[folder]


def _why_ignored(path: str, scope: _Scope, *, is_folder: bool) -> str | None:
    if scope.rules is None:
        assert scope.repository
        source = scope.repository.ignoring_rule(path)
    else:
        rule = gitignore.last_match(scope.rules, path, is_folder=is_folder)
        source = rule.source if rule and not rule.negated else None
    return f"is ignored by {source}" if source else None


def _is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{mark}") for mark in _ENVIRONMENT_MARKS)


def _inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(os.path.join(folder, ""))


def _relative(target_name: str, link_name: str) -> str:
    return posixpath.relpath(f"/{target_name}", posixpath.dirname(f"/{link_name}"))


def _as_link(entry: Entry, target: str) -> Entry:
    return entry._replace(mode=stat.S_IFLNK | 0o777, size=0, target=target)
