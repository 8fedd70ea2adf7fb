"""Reads the dates in a trace. The year must come first, since 01/02 has two meanings."""

import re
from datetime import UTC, datetime

_DATE_AND_TIME = re.compile(r"([0-9]{4})[-/]([0-9]{2})[-/]([0-9]{2})[T ]([0-9]{1,2})(:[0-9].*)")


def parse_date_s(text: str) -> float:
    """Returns a date as seconds since 1970, or raises ValueError.

    A date with no time zone is read as UTC, so that every machine gives the same result.
    """
    if not (match := _DATE_AND_TIME.fullmatch(text)):
        raise ValueError(text)
    year, month, day, hour, rest = match.groups()
    moment = datetime.fromisoformat(f"{year}-{month}-{day}T{hour:0>2}{rest}")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
