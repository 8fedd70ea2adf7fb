"""Writing to the terminal. Results go to stdout, and everything else to stderr."""

import json
import sys
import time
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the reader's terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode()
        for char in text.expandtabs(4)
    )


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show(lines: Iterable[str]) -> None:
    verbatim(map(printable, lines))


def verbatim(lines: Iterable[str]) -> None:
    print("".join(f"{line}\n" for line in lines), end="", flush=True)


def note(text: str) -> None:
    # One write, so that notes from two threads do not mix.
    safe = "".join(f"{printable(line)}\n" for line in text.split("\n"))
    print(safe, end="", file=sys.stderr, flush=True)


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
