"""Reads the rows of a CSV file, however a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.base.text import decode
from yarn_gpu.base.yamlfile.suggest import closest
from yarn_gpu.errors import BadInputError

_DELIMITERS = ",;\t|"
# Programs that use these delimiters seldom quote cells, so a quote may be part of a name.
_UNQUOTED = "\t|"
# sacct prints these columns as users wrote them, including any bars and line ends.
_FREE_TEXT = ("jobname", "submitline", "comment", "constraints", "workdir")
# The header must be within this many lines, which leaves room for a title above it.
_HEADER_WITHIN = 50
_NOT_CSV = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
}


@dataclass(frozen=True)
class Row:
    line: int
    # The cells are keyed by column. A short row gets empty cells.
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    delimiter: str
    # The names are in lower case, with underscores between the words.
    columns: list[str]
    rows: list[Row]


def read_table(path: Path, required: Sequence[str], or_any_of: Sequence[str] = ()) -> Table:
    """Reads the rows below the first line that names every `required` column.

    A line that names hardly any of them, but one in `or_any_of`, is a header too.
    """
    lines = io.StringIO(_text(path), newline=None).readlines()
    start, delimiter, columns = _find_header(path, lines, required, or_any_of)
    for name in columns:
        if name and columns.count(name) > 1:
            raise bad_line(path, start + 1, f"two columns are named {name}. Rename or delete one.")
    rows = []
    for line, cells in _records(path, lines, start + 1, delimiter, columns):
        # Files that were joined repeat their header.
        if not any(cells) or (_column(cells[0]) == columns[0] and _columns(cells) == columns):
            continue
        if any(cells[len(columns) :]):
            raise bad_line(
                path,
                line,
                f"it has {len(cells)} cells, but the header has {len(columns)}. "
                f"Put quotes around a value that contains {delimiter!r}.",
            )
        cells += [""] * (len(columns) - len(cells))
        rows.append(Row(line, dict(zip(columns, cells, strict=False))))
    return Table(delimiter, columns, rows)


def bad_line(path: Path, line: int, problem: str) -> BadInputError:
    return BadInputError(f"{path}, line {line}: {problem}", reason="BAD_TRACE")


def bad_file(path: Path, problem: str) -> BadInputError:
    return BadInputError(f"{path} {problem}", reason="BAD_TRACE")


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise bad_file(path, f"cannot be read: {error.strerror}. Name a CSV file.") from None
    for start, kind in _NOT_CSV.items():
        if data.startswith(start):
            raise bad_file(path, f"is {kind}.")
    try:
        text = decode(data)
    except UnicodeDecodeError:
        # Excel on Windows saves CSV in this code page.
        text = data.decode("cp1252", "backslashreplace")
    if "\0" in text:
        raise bad_file(path, "is not text. Save it as CSV in UTF-8.")
    # Joined files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def _find_header(
    path: Path, lines: Sequence[str], required: Sequence[str], or_any_of: Sequence[str]
) -> tuple[int, str, list[str]]:
    best: tuple[int, int, list[str]] = (0, 0, [])
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            text = line[: csv.field_size_limit()]
            columns = _columns(next(csv.reader([text], delimiter=delimiter), []))
            found = len(set(required) & set(columns))
            is_other = found < 2 <= len(columns) and not set(or_any_of).isdisjoint(columns)
            if found == len(required) or is_other:
                return index, delimiter, columns
            if found > best[0]:
                best = found, index, columns
    found, index, columns = best
    needed = f"It needs a header with the columns {', '.join(required)}, or that of `sacct -P`."
    if not found:
        raise bad_file(path, f"{'has no header' if any(lines) else 'is empty'}. {needed}")
    missing = next(name for name in required if name not in columns)
    meant = closest(missing, set(columns) - set(required))
    advice = f"If {meant} is that column, rename it." if meant else needed
    raise bad_line(path, index + 1, f"there is no column {missing}. {advice}")


def _records(
    path: Path, lines: Sequence[str], start: int, delimiter: str, columns: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line number, and its cells."""
    free_text = next((columns.index(name) for name in _FREE_TEXT if name in columns), None)
    is_raw = delimiter == "|" and free_text is not None and '"' not in lines[start - 1]
    at = start
    while at < len(lines):
        cells, count = lines[at].split(delimiter), 1
        if '"' in lines[at] and (delimiter not in _UNQUOTED or len(cells) != len(columns)):
            try:
                cells, count = _quoted_record(lines, at, delimiter, len(columns))
            except csv.Error as error:
                if not is_raw:
                    problem = f"it is not valid CSV ({error}). Check its quotes."
                    raise bad_line(path, at + 1, problem) from None
        elif '"' in lines[at]:
            cells = [_without_quotes(cell.strip()) for cell in cells]
        if is_raw and free_text is not None and count == 1:
            cells, count = _rejoined(cells, lines, at, free_text, len(columns))
        yield at + 1, [_cell(cell) for cell in cells]
        at += count


def _quoted_record(
    lines: Sequence[str], at: int, delimiter: str, width: int
) -> tuple[list[str], int]:
    """Returns the cells of the record that begins at line `at`, and how many lines it takes."""
    padded = re.compile(rf'(?<=") +(?=$|{re.escape(delimiter)})')
    tidy = (padded.sub("", lines[index]) for index in range(at, len(lines)))
    # Without `strict`, a quote that is never closed would swallow the rest of the file.
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells = next(reader, [])
    taken = lines[at : at + reader.line_num]
    if len(taken) > 1 and all(line.count(delimiter) >= width - 1 for line in taken):
        raise csv.Error(f"a quote joins it to line {at + len(taken)}, which is a whole row too")
    return cells, len(taken)


def _rejoined(
    cells: list[str], lines: Sequence[str], at: int, free_text: int, width: int
) -> tuple[list[str], int]:
    """Rejoins the cell `free_text` where bars and line ends inside it have split it."""
    end = at + 1
    while free_text < len(cells) < width and any(map(str.strip, cells)) and end < len(lines):
        first, *others = lines[end].split("|")
        if len(cells) + len(others) > width:
            break
        cells, end = [*cells[:-1], cells[-1] + first, *others], end + 1
    if (extra := len(cells) - width) > 0:
        after = free_text + extra + 1
        cells = [*cells[:free_text], "|".join(cells[free_text:after]), *cells[after:]]
    return cells, end - at


def _without_quotes(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def _cell(text: str) -> str:
    text = text.strip().strip("\u200b")
    # Exports write ="007" to keep a spreadsheet from reading an id as a number.
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


def _columns(cells: Sequence[str]) -> list[str]:
    return [_column(cell) for cell in cells]


def _column(text: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", text.casefold()))
