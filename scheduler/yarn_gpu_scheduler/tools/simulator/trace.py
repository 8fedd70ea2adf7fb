"""Reads a trace from a CSV file that has a row for each job."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu_scheduler.tools.simulator import sacct
from yarn_gpu_scheduler.tools.simulator.cells import (
    AmbiguousError,
    decimal_mark,
    parse_date_s,
    parse_number,
)
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob
from yarn_gpu_scheduler.tools.simulator.table import bad_file, bad_line, read_table

_REQUIRED = ("job", "submit_s", "duration_s", "gpus")
_NUMBERS = ("submit_s", "duration_s", "gpus", "time_limit_s")
# Exports and other schedulers use these words to say that a job has no time limit.
_NO_LIMIT = {"", "-", "-1", "#n/a", "\\n", "inf", "n/a", "na", "nan", "none", "null", "unlimited"}
_NO_LIMIT |= {"partition_limit", "invalid"}
_TOTALS = {"total", "totals", "grand total", "sum"}
# This many seconds are three centuries, so a larger time must be in the wrong unit.
_MAX_VALUE = 1e10


def read_trace(path: str | Path, note: Callable[[str], None] = lambda _: None) -> list[TraceJob]:
    """Returns the jobs in the order of the file, and raises BadInputError rather than guess.

    `note` is told of any jobs that are left out.
    """
    path = Path(path)
    table = read_table(path, _REQUIRED, sacct.ID_COLUMNS)
    if not table.rows:
        raise bad_file(path, "has a header but no jobs. Add a row for each job.")
    if not set(_REQUIRED) <= set(table.columns):
        return sacct.read_sacct(path, table, note)
    for column in table.columns:
        if "timelimit" in column.replace("_", "") and "time_limit_s" not in table.columns:
            raise bad_file(path, f"has a column {column}. Name it time_limit_s, in seconds.")
    numbers = [[row.cells.get(column, "") for row in table.rows] for column in _NUMBERS]
    mark = decimal_mark(numbers, table.delimiter)
    jobs: list[TraceJob] = []
    lines: dict[str, int] = {}
    for row in table.rows:
        if row is table.rows[-1] and jobs and row.cells["job"].lower().strip(":") in _TOTALS:
            break
        try:
            jobs.append(job := _job(row.cells, mark))
            if lines.setdefault(job.name, row.line) != row.line:
                raise ValueError(
                    f"job {job.name!r} is on line {lines[job.name]} too. Give each its own name."
                )
        except ValueError as error:
            raise bad_line(path, row.line, str(error)) from None
    return jobs


def _job(cells: dict[str, str], mark: str | None) -> TraceJob:
    for column in _REQUIRED:
        if not cells[column]:
            raise ValueError(f"{column} is empty. Fill it in, or delete the row if it is no job.")
    gpus = _number(cells, "gpus", mark)
    if not gpus.is_integer():
        raise ValueError(f"gpus is {cells['gpus']!r}. Write a whole number.")
    has_limit = cells.get("time_limit_s", "").lower() not in _NO_LIMIT
    return TraceJob(
        name=cells["job"],
        submit_s=_number(cells, "submit_s", mark),
        duration_s=_number(cells, "duration_s", mark),
        gpus=int(gpus),
        user=cells.get("user", ""),
        queue=cells.get("queue", ""),
        time_limit_s=(_number(cells, "time_limit_s", mark) or None) if has_limit else None,
    )


def _number(cells: dict[str, str], column: str, mark: str | None) -> float:
    text = cells[column]
    said = f"{column} is {text[:40]!r}"
    try:
        value = float(text) if text.isascii() and text.isdigit() else parse_number(text, mark)
    except AmbiguousError as readings:
        raise ValueError(
            f"{said}, which could be {readings}. Save the file with plain numbers: "
            "commas between cells, decimal points and no thousands separators."
        ) from None
    except ValueError:
        if column == "gpus":
            raise ValueError(f"{said}. Write a whole number.") from None
        with contextlib.suppress(ValueError):
            if (value := parse_duration_s(text)) <= _MAX_VALUE:
                return value
        if column == "submit_s":
            with contextlib.suppress(ValueError):
                return parse_date_s(text)
            raise ValueError(
                f"{said}. Write a number of seconds, or 2024-03-01T10:00:00."
            ) from None
        raise ValueError(f"{said}. Write a number of seconds.") from None
    if value < 0:
        raise ValueError(f"{said}. Write 0 or more, or delete the row.")
    if value > _MAX_VALUE:
        raise ValueError(f"{said}, which is too large. Check its unit: times are in seconds.")
    return value
