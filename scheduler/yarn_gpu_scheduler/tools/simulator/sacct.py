"""Reads a trace from the output of Slurm's `sacct -P`."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.tools.simulator.cells import parse_date_s
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob
from yarn_gpu_scheduler.tools.simulator.table import Table, bad_file, bad_line

COMMAND = "sacct -aXP -S DATE -o JobID,User,Partition,Submit,Elapsed,Timelimit,AllocTRES"
ID_COLUMNS = ("jobid", "jobidraw")
# Older releases of Slurm list GPUs under GRES. The columns for what was granted are preferred to
# those for what was requested.
_GRANTED = ("alloctres", "allocgres")
_RESOURCES = (*_GRANTED, "reqtres", "reqgres")
_GPUS = re.compile(r"(?:gres[/:])?gpu(:[^=]+?)??(?:[=:]([0-9]{1,9}))?(?:\(.*)?")
_SPAN = re.compile(r"(?:([0-9]{1,6})-)?(?:([0-9]{1,6}):)?([0-9]{1,2}):([0-9]{2}(?:\.[0-9]+)?)")
_NO_LIMIT = {"", "unlimited", "partition_limit", "invalid"}
_NO_DATE = {"", "none", "unknown"}


def read_sacct(path: Path, table: Table, note: Callable[[str], None]) -> list[TraceJob]:
    """Returns the jobs that ran on GPUs. `note` is told how many were left out, and why."""
    _check_columns(path, set(table.columns))
    jobs: list[TraceJob] = []
    runs: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    for row in table.rows:
        cells = row.cells
        name = cells.get("jobid") or cells.get("jobidraw", "")
        # A step, such as 42.batch, uses the GPUs of the job that has its own row.
        if "." in name:
            continue
        try:
            if not name:
                raise ValueError("JobID is empty. Delete the row if it is no job.")
            if not _has_started(cells):
                left_out["that never started"] += 1
            elif not (gpus := _gpus(cells)):
                left_out["with no GPU"] += 1
            else:
                # With --duplicates, a job that was requeued has a row for each run.
                runs[name] += 1
                jobs.append(_job(name if runs[name] == 1 else f"{name}#{runs[name]}", gpus, cells))
        except ValueError as error:
            raise bad_line(path, row.line, str(error)) from None
    if not jobs:
        raise bad_file(path, f"has no job that ran on a GPU. Export it with `{COMMAND}`.")
    if left_out:
        parts = (f"{counted(count, 'job')} {why}" for why, count in left_out.items())
        note(f"Left out {' and '.join(parts)}.")
    return jobs


def _check_columns(path: Path, columns: set[str]) -> None:
    has = {
        "Submit": "submit" in columns,
        "Elapsed": bool(columns & {"elapsed", "elapsedraw"}) or {"start", "end"} <= columns,
        "AllocTRES": bool(columns.intersection(_RESOURCES)),
    }
    if missing := [name for name, is_there in has.items() if not is_there]:
        raise bad_file(path, f"has JobID but not {', '.join(missing)}. Export it with `{COMMAND}`.")


def _has_started(cells: dict[str, str]) -> bool:
    if "start" in cells and cells["start"].lower() in _NO_DATE:
        return False
    if cells.get("state", "").upper() in ("PENDING", "PD"):
        return False
    # Every job that has run was granted a CPU.
    return cells.get("alloctres") != ""


def _gpus(cells: dict[str, str]) -> int:
    column = next(column for column in _RESOURCES if column in cells)
    items = [item.strip() for item in cells[column].split(",")]
    listed = [item for item in items if re.match(r"(gres[/:])?gpu\b", item)]
    found = [match for item in listed if (match := _GPUS.fullmatch(item))]
    if len(found) < len(listed) or (column.endswith("tres") and items[0] and "=" not in items[0]):
        raise ValueError(f"{column} is {cells[column][:80]!r}. Leave it as sacct printed it.")
    # `gres/gpu=4` is the total of entries such as `gres/gpu:a100=4`, where both are listed.
    total = [match for match in found if not match[1]] or found
    count = sum(int(match[2] or 1) for match in total)
    if column == "reqgres" and cells.get("nnodes", "").isdigit():
        return count * int(cells["nnodes"])
    return count


def _job(name: str, gpus: int, cells: dict[str, str]) -> TraceJob:
    return TraceJob(
        name=name,
        submit_s=_date_s(cells, "submit"),
        duration_s=_duration_s(cells),
        gpus=gpus,
        user=cells.get("user", ""),
        queue=cells.get("partition", ""),
        time_limit_s=_time_limit_s(cells) or None,
    )


def _duration_s(cells: dict[str, str]) -> float:
    if "elapsedraw" in cells:
        return _whole_number(cells, "elapsedraw")
    if "elapsed" in cells:
        return _span_s(cells, "elapsed")
    if cells["end"].lower() in _NO_DATE:
        raise ValueError("the job has not ended. Add Elapsed to sacct's --format.")
    return max(0, _date_s(cells, "end") - _date_s(cells, "start"))


def _time_limit_s(cells: dict[str, str]) -> float:
    if cells.get("timelimit", "").lower() not in _NO_LIMIT:
        return _span_s(cells, "timelimit")
    if cells.get("timelimitraw", "").lower() not in _NO_LIMIT:
        return 60 * _whole_number(cells, "timelimitraw")
    return 0


def _span_s(cells: dict[str, str], column: str) -> float:
    if not (match := _SPAN.fullmatch(cells[column])):
        raise ValueError(f"{column} is {cells[column][:40]!r}. Write it as [DD-]HH:MM:SS.")
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _whole_number(cells: dict[str, str], column: str) -> float:
    if not re.fullmatch("[0-9]{1,10}", cells[column]):
        raise ValueError(f"{column} is {cells[column][:40]!r}. Write a plain whole number.")
    return float(cells[column])


def _date_s(cells: dict[str, str], column: str) -> float:
    # SLURM_TIME_FORMAT=%s gives seconds since 1970.
    if cells[column].isdigit():
        return _whole_number(cells, column)
    try:
        return parse_date_s(cells[column])
    except ValueError:
        raise ValueError(
            f"{column} is {cells[column][:40]!r}. Write it as 2024-03-01T10:00:00, which sacct "
            "does when SLURM_TIME_FORMAT is not set."
        ) from None
