"""Sizes, durations and counts as people write them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

# The digits are bounded so that no text overflows a float.
_NUMBER = r"(?:[0-9]{1,18}(?:\.[0-9]{1,18})?|\.[0-9]{1,18})"
_BARE = re.compile(_NUMBER)
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgtp])i?b?|b|bytes?)")
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:(?:,? and |, ?| )(?=.))?")
_CLOCK = re.compile(rf"([0-9]{{1,9}}):([0-9]{{1,2}}):({_NUMBER})")
_SLURM = re.compile(r"([0-9]{1,9})-([0-9]{1,2}):([0-9]{1,2})(?::([0-9]{1,2}))?")
_HALF_CLOCK = re.compile(r"([0-9]{1,9}):([0-9]{2})")
_UNIT_MS = {
    word: ms
    for words, ms in [
        ("ms msec msecs millisecond milliseconds", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
        ("w week weeks", 604_800_000),
    ]
    for word in words.split()
}


def parse_size_mib(text: str) -> int:
    """Read `32GiB`, `32G` or `32 gb`, rounding up. All units are binary, as on YARN and Slurm."""
    tidy = _tidy(text)
    if _BARE.fullmatch(tidy):
        raise ValueError(f"{text!r} has no unit; write {tidy}GiB or {tidy}MiB")
    match = _SIZE.fullmatch(tidy)
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 32GiB, 1.5G or 512MiB")
    whole, _, fraction = match[1].partition(".")
    unit_bytes: int = 1024 ** "bkmgtp".index(match[2] or "b")
    divisor: int = 10 ** len(fraction) * 2**20
    return (int(whole + fraction) * unit_bytes + divisor - 1) // divisor


def parse_duration_s(text: str) -> float:
    """Read `90s`, `1h30m`, `2 hours`, `02:00:00` or Slurm's `1-12:00:00`."""
    tidy = _tidy(text)
    if _BARE.fullmatch(tidy):
        raise ValueError(f"{text!r} has no unit; write {tidy}s, {tidy}m or {tidy}h")
    if match := _HALF_CLOCK.fullmatch(tidy):
        large, small = int(match[1]), int(match[2])
        raise ValueError(f"{text!r} is ambiguous; write {large}h{small}m or {large}m{small}s")
    if match := _CLOCK.fullmatch(tidy):
        return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
    if match := _SLURM.fullmatch(tidy):
        days, hours, minutes, seconds = map(int, match.groups("0"))
        return float(days * 86400 + hours * 3600 + minutes * 60 + seconds)

    amounts: dict[int, float] = {}
    at = 0
    while match := _TERM.match(tidy, at):
        unit_ms = _UNIT_MS.get(match[2])
        if unit_ms is None or unit_ms in amounts:
            break
        amounts[unit_ms] = float(match[1])
        at = match.end()
    if not amounts or at < len(tidy):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 1h30m, 3d or 02:00:00")
    return round(sum(unit_ms * amount for unit_ms, amount in amounts.items()) / 1000, 9)


def parse_time_s(text: str) -> int:
    """Read an ISO date or time as Unix time. It is in UTC unless it has an offset."""
    given = datetime.fromisoformat(text)
    return int(given.replace(tzinfo=given.tzinfo or UTC).timestamp())


def format_size(mib: int) -> str:
    """Return a short and exact size: `32GiB`, `1.5GiB`, `1000MiB`."""
    for unit, unit_mib in (("TiB", 2**20), ("GiB", 2**10)):
        if mib >= unit_mib and mib * 4 % unit_mib == 0:
            return f"{_trim(mib / unit_mib)}{unit}"
    return f"{mib}MiB"


def format_bytes(size_bytes: int) -> str:
    """Return a rounded size: `512B`, `1.465KiB`, `100GiB`."""
    power = min(4, max(0, (size_bytes.bit_length() - 1) // 10))
    return f"{size_bytes / 1024**power:.4g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_duration(seconds: float) -> str:
    """Return a duration that is exact to the millisecond: `1h30m`, `2.5s`, `500ms`."""
    ms = round(seconds * 1000)
    if ms < 0:
        return "-" + format_duration(-seconds)
    if 0 < ms < 1000:
        return f"{ms}ms"
    text = ""
    for unit in "dhm":
        count, ms = divmod(ms, _UNIT_MS[unit])
        if count:
            text += f"{count}{unit}"
    return f"{text}{_trim(ms / 1000)}s" if ms or not text else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(names: Iterable[str], most: int = 3) -> str:
    """Join the first few names and count the rest, so that a message stays short."""
    names = list(names)
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def _trim(number: float) -> str:
    return f"{number:.3f}".rstrip("0").rstrip(".")
