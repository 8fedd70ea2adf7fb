"""Text that users save with an editor, or open in a spreadsheet."""

import json
import re

# Where the list separator is a semicolon, a cell may begin after one.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\t\r]|[\s"]*[-=+@])')


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, as `json.loads` does."""
    return data.decode(json.detect_encoding(data), errors)


def escape_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return _FORMULA.sub("'", cell)
