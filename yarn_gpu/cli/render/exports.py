"""Jobs' metrics as CSV and JSON."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping

from yarn_gpu.base import output
from yarn_gpu.base.text import escape_formula
from yarn_gpu.v1.metric_pb2 import Series

# This maps each job's id to its series, in pieces.
Jobs = Mapping[str, Iterable[Series]]

_PLAIN = re.compile(r"[\w./-]*")


def print_csv(jobs: Jobs) -> None:
    output.verbatim(["job,metric,step,value,time,attempt"])
    for job_id, pieces in jobs.items():
        for piece in pieces:
            head = f"{_cell(job_id)},{_cell(piece.name)},"
            rows = zip(piece.steps, _values(piece), piece.times, piece.attempts, strict=True)
            output.verbatim(f"{head}{s},{v},{t:.3f},{a}" for s, v, t, a in rows)


def print_json(jobs: Jobs) -> None:
    """Print only after all the data has come, so that an error is the only document."""
    found = [
        {
            "id": job_id,
            "series": [
                _joined(name, same) for name, same in itertools.groupby(pieces, lambda p: p.name)
            ],
        }
        for job_id, pieces in jobs.items()
    ]
    output.json_line({"jobs": found})


def _joined(name: str, pieces: Iterable[Series]) -> dict[str, object]:
    whole = Series()
    for piece in pieces:
        whole.MergeFrom(piece)
    return {
        "name": name,
        "steps": list(whole.steps),
        "values": _values(whole),
        "times": [round(time, 3) if math.isfinite(time) else None for time in whole.times],
        "attempts": list(whole.attempts),
    }


def _values(series: Series) -> list[float | str]:
    """Return the values, with NaN and infinities as words that Python and JavaScript can read."""
    return [value if math.isfinite(value) else json.dumps(value) for value in series.values]


def _cell(text: str) -> str:
    text = escape_formula(output.printable(text))
    return text if _PLAIN.fullmatch(text) else '"' + text.replace('"', '""') + '"'
