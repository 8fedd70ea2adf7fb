"""The files of a job's metrics, a stored format.

`metrics/ATTEMPT-WORKER-START-END-DIGEST.points` holds what one worker was given from its START-th
point until its END-th. Where files overlap, the longer is used. DIGEST is a hash of the names.

A file is a line of JSON, then each series' summary, then each series' points. Both are three
little-endian columns of 8 bytes a point: steps, values and times. So the head of a file is enough
to draw an outline of its curves.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import IO, Annotated, Literal, NamedTuple

import msgspec

from yarn_gpu.storage.metrics.limits import MAX_METRICS, MAX_NAME_CHARACTERS
from yarn_gpu.storage.metrics.points import POINT_BYTES, Points, extremes

FOLDER = "metrics"
MAX_FILE_POINTS = 1 << 19
_NAME = re.compile(r"(\d{1,9})-(\d{1,9})-(\d{1,18})-(\d{1,18})-([0-9a-f]{16})\.points", re.ASCII)
_MAX_HEADER_BYTES = 128 << 10
_STRETCH_POINTS = 256
_MIN_STRETCHES = 64

_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_FILE_POINTS)]


class File(NamedTuple):
    attempt: int
    worker: int
    start: int
    end: int
    digest: str

    @property
    def path(self) -> str:
        return f"{FOLDER}/{'-'.join(map(str, self))}.points"


class _Entry(msgspec.Struct, array_like=True):
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARACTERS)]
    points: _Count
    summary_points: _Count


class _Header(msgspec.Struct):
    format: Literal[1]
    series: Annotated[list[_Entry], msgspec.Meta(max_length=MAX_METRICS)]


class Summary(NamedTuple):
    """A few points that outline a series, among them its first and its last."""

    points: Points
    # How many points the whole series has.
    total: int


def digest_of(names: Iterable[str]) -> str:
    return hashlib.sha256(msgspec.json.encode(sorted(names))).hexdigest()[:16]


def current_files(names: Iterable[str]) -> list[File]:
    """The files that a longer one has not replaced, sorted by attempt, worker and start."""
    matches = filter(None, map(_NAME.fullmatch, names))
    files = [File(int(m[1]), int(m[2]), int(m[3]), int(m[4]), m[5]) for m in matches]
    current: list[File] = []
    for file in sorted(files, key=lambda file: (file[:3], -file.end)):
        if not current or current[-1][:2] != file[:2] or current[-1].end < file.end:
            current.append(file)
    return current


def encode(series: Mapping[str, Points]) -> bytes:
    summaries = {name: _summary(points) for name, points in series.items()}
    entries = [_Entry(name, len(points), len(summaries[name])) for name, points in series.items()]
    columns = (points.to_bytes() for points in (*summaries.values(), *series.values()))
    return b"".join((msgspec.json.encode(_Header(1, entries)), b"\n", *columns))


def read_summaries(source: IO[bytes]) -> dict[str, Summary]:
    """Raises ValueError for a file that is none of ours, as does `read_points`."""
    return {e.name: Summary(_read(source, e.summary_points), e.points) for e in _entries(source)}


def read_points(source: IO[bytes]) -> dict[str, Points]:
    entries = _entries(source)
    _read(source, sum(entry.summary_points for entry in entries))
    return {entry.name: _read(source, entry.points) for entry in entries}


def _summary(points: Points) -> Points:
    size = min(_STRETCH_POINTS, len(points) // _MIN_STRETCHES)
    return extremes(points, range(size, len(points) + size, size)) if size > 2 else points


def _entries(source: IO[bytes]) -> list[_Entry]:
    try:
        entries = msgspec.json.decode(source.readline(_MAX_HEADER_BYTES), type=_Header).series
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ValueError("it is damaged, or from a newer yarn-gpu") from None
    if sum(max(entry.points, entry.summary_points) for entry in entries) > MAX_FILE_POINTS:
        raise ValueError("it claims too many points")
    return entries


def _read(source: IO[bytes], count: int) -> Points:
    data = source.read(count * POINT_BYTES)
    if len(data) != count * POINT_BYTES:
        raise ValueError("it is cut short")
    return Points.from_bytes(data)
