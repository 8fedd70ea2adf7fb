"""Matches a job's `include` patterns one name at a time, so that a walk knows where to look."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple


class Includes(NamedTuple):
    """The `include` patterns, each with the names that it must still match below one path."""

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
