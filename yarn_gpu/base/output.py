"""Writing to the terminal. Results go to stdout, and everything else to stderr."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TextIO

# This matches an escape sequence, a control character, or a character that reorders text.
_CONTROL = re.compile(
    r"\x1b\[([0-?]{0,100})([ -/]{0,9}[@-~])|[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
# This allows colours and bold, faint, italic, underlined and inverse text, but not hidden text.
_COLOUR = (
    r"[345]8[;:](?:5[;:]\d+|2[;:]:?\d+[;:]\d+[;:]\d+)|0*[0-47]?|2[2-7]|[34][0-79]|(?:9|10)[0-7]"
)
_COLOURS = re.compile(rf"(?>(?:{_COLOUR})(?:;|\Z))+")
_RESET = "\x1b[0m"


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the reader's terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode()
        for char in text.expandtabs(4)
    )


def only_colours(line: str) -> str:
    """Keep a line's colours, drop its other escape sequences, and spell out control characters."""

    def replace(control: re.Match[str]) -> str:
        if not control[2]:
            return control[0].encode("unicode_escape").decode()
        return control[0] if control[2] == "m" and _COLOURS.fullmatch(control[1]) else ""

    line = _CONTROL.sub(replace, line)
    # Without a reset, a colour would continue into the next rank's line and the reader's prompt.
    is_left_on = "\x1b" in line and not line[line.rindex("\x1b") :].startswith(_RESET)
    return line + _RESET if is_left_on else line


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show(lines: Iterable[str]) -> None:
    verbatim(map(printable, lines))


def verbatim(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print lines unchanged to a pipe or a file. A terminal gets only their text and colours."""
    stream = stream or sys.stdout
    if stream.isatty():
        lines = (only_colours(part) for line in lines for part in line.split("\n"))
    print("".join(f"{line}\n" for line in lines), end="", file=stream, flush=True)


def note(text: str) -> None:
    # The note is written at once, so that notes from two threads do not mix.
    safe = "".join(f"{printable(line)}\n" for line in text.split("\n"))
    print(safe, end="", file=sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"Warning: {warning}")


def json_document(value: object) -> None:
    verbatim([json.dumps(value, indent=2)])


def json_line(value: object) -> None:
    json_lines([value])


def json_lines(values: Iterable[object]) -> None:
    verbatim(map(json.dumps, values))


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
