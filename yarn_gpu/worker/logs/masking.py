"""Hides a job's secrets in what it prints, however a program has spelled or wrapped them."""

import base64
import html
import json
import re
import shlex
from collections.abc import Callable, Iterable
from urllib.parse import quote, quote_plus

MASK = "***"
# A secret shorter than this would blot out ordinary text, and its masking would give it away.
_SHORTEST = 4
# The same goes for a part of a secret, and for one that is matched without its spaces.
_SHORTEST_WRAPPED = 8
# What a program may put where it breaks a line: indentation, quotes, and the sides of a box.
_GAPS = " \t\r\n'\"\\|│┃"
_WITHOUT_GAPS = str.maketrans("", "", _GAPS)


def _escaped(characters: str) -> Callable[[str], str]:
    return lambda text: re.sub(characters, r"\\\g<0>", text)


def _in_yaml_quotes(text: str) -> str:
    escaped = text.encode("unicode_escape").decode().replace('"', '\\"')
    return re.sub(r"(\\\\)|(\\[xuU])((?<=x)..|(?<=u)....|.{8})", _with_capital_digits, escaped)


def _with_capital_digits(escape: re.Match[str]) -> str:
    return escape[1] or escape[2] + escape[3].upper()


# How text is written inside a string, and so again when that string is printed inside another.
_QUOTINGS: tuple[Callable[[str], str], ...] = (
    str,
    # repr() escapes an apostrophe only if the text around the secret has a double quote too.
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'{text}"')[1:-2],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
    lambda text: repr(f'{text}"'.encode())[2:-2],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
)
_ENCODINGS: tuple[Callable[[str], str], ...] = (
    str,
    quote,
    quote_plus,
    lambda text: quote(text, safe=""),
    # As JavaScript's encodeURIComponent and the library `requests` leave them.
    lambda text: quote(text, safe="!'()*"),
    lambda text: quote(text, safe="!#$%&'()*+,/:;=?@[]"),
    lambda text: re.sub("%..", lambda code: code[0].lower(), quote(text, safe="")),
    lambda text: shlex.quote(f" {text}")[2:-1],
    # As a shell's `set -x`, `declare -p` and `printf %q` write them, and as YAML and SQL do.
    lambda text: text.replace("'", "'\\''"),
    _escaped(r'["$`\\]'),
    _escaped(r"[^\w@%+=:./#~-]"),
    lambda text: text.replace("'", "''"),
    _in_yaml_quotes,
    html.escape,
    lambda text: base64.b64encode(text.encode()).decode().rstrip("="),
)


class Secrets:
    """Masks each secret in all the ways in which programs commonly quote or encode text."""

    def __init__(self, values: Iterable[str]) -> None:
        whole = {value.strip() for value in values}
        lines = {line.strip() for value in whole for line in value.splitlines()}
        spellings: set[str] = set()
        for text in whole | lines:
            if len(text) >= _SHORTEST:
                once = {spell(text) for spell in (*_QUOTINGS, *_ENCODINGS)}
                spellings |= {quoting(each) for each in once for quoting in _QUOTINGS}
        # The lines of a secret are masked one by one, so that the log keeps its line ends.
        single = (spelling for spelling in spellings if "\n" not in spelling)
        self._spellings = sorted(single, key=lambda spelling: (-len(spelling), spelling))
        squeezed = {spelling.translate(_WITHOUT_GAPS) for spelling in spellings}
        self.wrappable = [each for each in squeezed if len(each) >= _SHORTEST_WRAPPED]

    def mask(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        return text


class WrappedSecrets:
    """Follows one stream, and masks a secret that a program has wrapped over several lines."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets.wrappable
        self._longest = max(map(len, self._secrets), default=0)
        # The end of the earlier lines, without gaps.
        self._earlier = ""

    def mask(self, lines: list[str]) -> list[str]:
        if not (self._secrets and lines):
            return lines
        text, skipped = "\n".join(lines), len(self._earlier)
        squeezed = self._earlier + text.translate(_WITHOUT_GAPS)
        self._earlier = squeezed[-self._longest :]
        hidden = {
            index - skipped
            for start, end in self._find(squeezed)
            for index in range(max(start, skipped), end)
        }
        if not hidden:
            return lines
        places = [place for place, character in enumerate(text) if character not in _GAPS]
        characters, last = list(text), 0
        for index in sorted(hidden):
            place = places[index]
            if index - 1 in hidden and "\n" not in text[last:place]:
                characters[last + 1 : place + 1] = [""] * (place - last)
            else:
                characters[place] = MASK
            last = place
        return "".join(characters).split("\n")

    def _find(self, squeezed: str) -> Iterable[tuple[int, int]]:
        for secret in self._secrets:
            head, start = secret[:_SHORTEST_WRAPPED], -1
            while (start := squeezed.find(head, start + 1)) >= 0:
                # At the end of the text its start is enough, since the rest may follow later.
                if secret.startswith(found := squeezed[start : start + len(secret)]):
                    yield start, start + len(found)
