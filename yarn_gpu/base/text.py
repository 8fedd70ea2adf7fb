"""Text that passes between us, editors and spreadsheets."""

import codecs
import re

# UTF-32 goes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# Where the list separator is a semicolon, a cell may begin after one.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\t\r]|[\s"]*[-=+@])')


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, if a byte-order mark says so."""
    return next((name for name, marks in _MARKS.items() if data.startswith(marks)), None)


def escape_formula(cell: str) -> str:
    """A spreadsheet would run text that begins like a formula."""
    return _FORMULA.sub("'", cell)
