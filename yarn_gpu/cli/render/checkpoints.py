"""Checkpoints and progress as text for people."""

from collections.abc import Iterable, Mapping

from yarn_gpu.base.output import local_time, table
from yarn_gpu.base.units import counted, format_bytes, format_duration
from yarn_gpu.v1.api_pb2 import ListCheckpointsResponse
from yarn_gpu.v1.job_pb2 import Job

_METRICS_IN_A_ROW = 6


def checkpoint_table(listing: ListCheckpointsResponse) -> list[str]:
    rows = [("NAME", "", "STEP", "ATTEMPT", "SIZE", "SAVED", "METRICS", "PLACE")]
    for each in listing.checkpoints:
        marks = [mark for mark in ("last", "best") if getattr(listing, mark) == each.name]
        rows.append(
            (
                each.name,
                ", ".join(marks),
                str(each.step if each.HasField("step") else each.logged_step or "-"),
                str(each.attempt or "-"),
                format_bytes(each.size_bytes),
                local_time(each.create_time.seconds),
                _metrics_in_a_row(each.metrics) or "-",
                each.place,
            )
        )
    return table(rows)


def progress(job: Job) -> str:
    if not job.HasField("progress"):
        return ""
    step, total = job.progress.step, job.progress.total_steps
    text = f"step {step} of {total} ({100 * step // total}%)" if total else f"step {step}"
    # Patterns may find values and no step.
    text = text if step or total or not job.progress.metrics else ""
    return ", ".join(filter(None, (text, _metrics(job.progress.metrics))))


def saving(job: Job) -> str:
    if not (job.HasField("checkpoint") or job.HasField("grace")):
        return ""
    facts = [job.checkpoint.name or "none yet"]
    if job.HasField("unsaved"):
        facts.append(f"{format_duration(job.unsaved.seconds)} of work unsaved")
    if job.HasField("save_time"):
        facts.append(f"a save takes {format_duration(job.save_time.ToMilliseconds() / 1000)}")
    if job.HasField("grace"):
        facts.append(f"grace {format_duration(job.grace.seconds)}")
    return ", ".join(facts)


def kept_files(job: Job) -> str:
    if not (kept := job.kept_files).count:
        return ""
    text = f"{counted(kept.count, 'file')}, {format_bytes(kept.size_bytes)}"
    if kept.unstored_bytes:
        text += f", of which {format_bytes(kept.unstored_bytes)} is not stored"
        text += "" if job.HasField("end_time") else " yet"
    return text


def _metrics(metrics: Mapping[str, float], names: Iterable[str] = ()) -> str:
    return " ".join(f"{name}={metrics[name]:.5g}" for name in names or sorted(metrics))


def _metrics_in_a_row(metrics: Mapping[str, float]) -> str:
    if (more := len(metrics) - _METRICS_IN_A_ROW) <= 0:
        return _metrics(metrics)
    return f"{_metrics(metrics, losses_first(metrics)[:_METRICS_IN_A_ROW])} and {more} more"


def losses_first(names: Iterable[str]) -> list[str]:
    """Sort metrics with the losses first, for places where not all of them can be shown."""
    return sorted(names, key=lambda name: ("loss" not in name.lower(), name))
