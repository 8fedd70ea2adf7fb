"""Hadoop's globs, with `**` added for any number of folders. Pure."""

import fnmatch
import re

from yarn_gpu.errors import BadInputError

_SPECIAL = re.compile(r"[*?\[{\\]")
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_BRACES = re.compile(r"(?<!\\)\{((?:\\.|[^{}\\])*)\}", re.DOTALL)
_COMMA = re.compile(r"(?<!\\),")
_MAX_ALTERNATIVES = 1000


def is_glob(text: str) -> bool:
    return bool(_SPECIAL.search(text))


def split(url: str) -> tuple[str, str]:
    """Return the folder before the first wildcard, with its slash, and the rest."""
    match = _SPECIAL.search(_ESCAPED.sub("__", url))
    end = url.rfind("/", 0, match.start() if match else None) + 1
    return _ESCAPED.sub(r"\1", url[:end]), url[end:]


def alternatives(pattern: str) -> list[str]:
    """Expand each `{a,b}`, since its choices may span several folders."""
    expanded: list[str] = []
    due = [pattern]
    while due:
        if match := _BRACES.search(each := due.pop()):
            due += (each[: match.start()] + c + each[match.end() :] for c in _COMMA.split(match[1]))
        else:
            expanded.append(each)
        if len(expanded) + len(due) > _MAX_ALTERNATIVES:
            raise BadInputError(f"its braces give over {_MAX_ALTERNATIVES:,} choices. Use *")
    return sorted(set(expanded))


def matches(name: str, part: str) -> bool:
    """Whether a file's name matches one part of a pattern that has no braces."""
    literal = _ESCAPED.sub(
        lambda m: f"[{m[1]}]" if m[1] in "*?[" else m[1], part.replace("[^", "[!")
    )
    return fnmatch.fnmatchcase(name, literal)
