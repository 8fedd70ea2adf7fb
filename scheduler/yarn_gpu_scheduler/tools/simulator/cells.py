"""Reads dates and numbers as spreadsheets write them, where 1,234 may mean 1234 or 1.234."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime

# The year must come first, since 01/02 has two meanings.
_DATE_AND_TIME = re.compile(r"([0-9]{4})[-/]([0-9]{2})[-/]([0-9]{2})[T ]([0-9]{1,2})(:[0-9].*)")
_OTHER = {".": ",", ",": "."}
# Digits may be grouped in threes or, as in India, in twos before the last three.
_FORMS = {
    decimal: re.compile(
        rf"[+-]?(?=[{decimal}]?[0-9])"
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{2,3}})*[{group} '][0-9]{{3}})"
        rf"(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?"
    )
    for decimal, group in _OTHER.items()
}
_LOOKALIKES = str.maketrans("\u00a0\u202f\u2009\u2019\u2212", "   '-")


class AmbiguousError(ValueError):
    """A number has two readings, and the file does not show which one is meant."""


def parse_date_s(text: str) -> float:
    """Returns a date as seconds since 1970, or raises ValueError.

    A date with no time zone is read as UTC, so that every machine gives the same result.
    """
    if not (match := _DATE_AND_TIME.fullmatch(text)):
        raise ValueError(text)
    year, month, day, hour, rest = match.groups()
    moment = datetime.fromisoformat(f"{year}-{month}-{day}T{hour:0>2}{rest}")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str) -> str | None:
    """Returns the decimal mark that a file's numbers use, or None if they do not show it."""
    shown: set[str] = set()
    hinted: set[str] = set()
    for cells in columns:
        has_plain = any(map(str.isdigit, cells))
        for cell in cells:
            readings = {} if cell.isdigit() else _readings(cell)
            if len(readings) == 1:
                shown.update(readings)
            # No number format writes 3,600 for 3.6 in a column where 97 has no decimals.
            elif len(set(readings.values())) == 2 and has_plain and cell.endswith("0"):
                hinted.add("." if "," in cell else ",")
    # Plain CSV has decimal points.
    if not shown and delimiter == "," and not any("," in c for cells in columns for c in cells):
        return "."
    marks = shown or hinted
    return marks.pop() if len(marks) == 1 else None


def parse_number(text: str, mark: str | None) -> float:
    """Returns the number, or raises ValueError.

    The file's decimal `mark` matters only if the text has two readings.
    """
    readings = _readings(text)
    values = set(readings.values())
    if not values:
        raise ValueError(text)
    if len(values) == 1:
        return values.pop()
    if mark is None:
        raise AmbiguousError(" or ".join(f"{value:g}" for value in sorted(values)))
    return readings[mark]


def _readings(text: str) -> dict[str, float]:
    """Returns the value of `text` under each decimal mark that allows it."""
    text = text.translate(_LOOKALIKES)
    readings = {}
    for decimal, form in _FORMS.items():
        if form.fullmatch(text):
            value = float(re.sub(f"[{_OTHER[decimal]} ']", "", text).replace(",", "."))
            if math.isfinite(value):
                readings[decimal] = value
    return readings
