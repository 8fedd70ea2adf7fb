"""Matches patterns in gitignore's syntax, for folders that are not in a git repository."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from yarn_gpu.errors import BadInputError

# pathspec lets a pattern match all that lies below a folder, while git judges each level alone,
# which matters for `!`. No name has a NUL, so one after both pattern and path pins the match.
_END = "\0"
# pathspec lacks these POSIX character classes.
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class Rule(NamedTuple):
    """One line of a .gitignore."""

    source: str  # file and line
    folder: str  # absolute, ending in a slash
    regex: re.Pattern[str]
    folders_only: bool
    negated: bool


def read(file: Path) -> bytes:
    """Return an ignore file's content, if any. Refuse a file that git would silently misread."""
    if os.path.islink(file) or not os.path.isfile(file):  # git does not follow a link here either
        return b""
    data = file.read_bytes()
    if b"\0" in data:
        raise BadInputError(
            f"{file} is not UTF-8 text, so it would ignore nothing; save it as UTF-8"
        )
    if b"\r" in data.strip() and b"\n" not in data:
        raise BadInputError(
            f"{file} has old Mac line ends, so it would ignore nothing; save it with LF line ends"
        )
    return data


def rules_in(folder: Path) -> list[Rule]:
    """Return the rules of the folder's own .gitignore. A later rule overrides an earlier one."""
    file = folder / ".gitignore"
    lines = read(file).removeprefix(codecs.BOM_UTF8).decode("latin-1").split("\n")
    rules = (_rule(line, f"{file}:{n}", folder) for n, line in enumerate(lines, start=1) if line)
    return [rule for rule in rules if rule]


def rules_of(patterns: Iterable[str]) -> list[Rule]:
    """Return the rules of patterns, as if they were a .gitignore in the root folder."""
    rules = (_rule(_bytewise(pattern), pattern, Path("/")) for pattern in patterns)
    return [rule for rule in rules if rule]


def last_match(rules: list[Rule], path: str, *, is_folder: bool) -> Rule | None:
    path = _bytewise(path) + _END
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.regex.match(path[len(rule.folder) :]):
            return rule
    return None


def _bytewise(path: str) -> str:
    """Turn each byte of a path into one character, because git matches bytes."""
    return os.fsencode(path).decode("latin-1")


def _rule(line: str, source: str, folder: Path) -> Rule | None:
    from pathspec import GitIgnoreSpec  # slow to import, and most workers have no pattern

    # Trailing spaces count only when escaped.
    line = re.sub(r"(\\.)| +\Z", lambda match: match[1] or "", line.removesuffix("\r"))
    pattern = line.removeprefix("!").removesuffix("/")
    if line.startswith("#") or not pattern or re.sub(r"\\.", "", pattern).endswith("\\"):
        return None
    pattern = re.sub(
        r"\[:(\w+):\](?=.*\])", lambda match: _CLASSES.get(match[1], match[0]), pattern
    )
    if pattern.endswith("/**"):
        pattern += "/*"
    # The explicit prefix keeps pathspec from reading a leading space, `#` or `!` as syntax.
    pattern = "/" + pattern.removeprefix("/") if "/" in pattern else "**/" + pattern
    try:
        regex = getattr(GitIgnoreSpec.from_lines([pattern + _END]).patterns[0], "regex", None)
    except (ValueError, re.error):
        regex = None
    if regex is None:  # as in git, a malformed pattern matches nothing
        return None
    # A name may have a newline, and `[!a]` never matches a slash.
    regex = re.compile(regex.pattern.replace("[^", "(?!/)[^"), re.DOTALL)
    prefix = _bytewise(os.path.join(folder, ""))
    return Rule(source, prefix, regex, line.endswith("/"), line.startswith("!"))
