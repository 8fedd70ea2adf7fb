"""Reports a replay as summary figures and as a schedule."""

import csv
import io
import math
import statistics
from dataclasses import dataclass

from yarn_gpu.base.text import escape_formula
from yarn_gpu_scheduler.tools.simulator.engine import JobResult, Result


@dataclass(frozen=True)
class Summary:
    """The figures by which policies are compared."""

    jobs: int
    mean_completion_s: float
    # The time for which a job held no GPUs.
    mean_wait_s: float
    mean_delay_s: float
    # The same for the jobs that can checkpoint, and for the others. Each is None with no such job.
    mean_delay_saving_s: float | None
    mean_delay_not_saving_s: float | None
    p95_delay_s: float
    max_delay_s: float
    stops: int
    # The share of all GPU time, from the first submit to the last end, that jobs held.
    utilisation: float


def delay_s(job: JobResult) -> float:
    """Returns the completion time minus the run time. Stops and a smaller size add to it."""
    return max(0.0, round(job.end_s - job.submit_s - job.duration_s, 6))


def _mean_delay_s(jobs: list[JobResult]) -> float | None:
    return round(statistics.fmean(map(delay_s, jobs)), 3) if jobs else None


def summarise(result: Result, gpus: int) -> Summary:
    jobs = result.jobs
    delays = sorted(map(delay_s, jobs))
    span_s = max(job.end_s for job in jobs) - min(job.submit_s for job in jobs)
    held = sum(row.gpus * (row.end_s - row.start_s) for row in result.schedule)
    return Summary(
        jobs=len(jobs),
        mean_completion_s=round(statistics.fmean(job.end_s - job.submit_s for job in jobs), 3),
        mean_wait_s=round(
            statistics.fmean(max(0, j.end_s - j.submit_s - j.placed_s) for j in jobs), 3
        ),
        mean_delay_s=round(statistics.fmean(delays), 3),
        mean_delay_saving_s=_mean_delay_s([job for job in jobs if job.can_save]),
        mean_delay_not_saving_s=_mean_delay_s([job for job in jobs if not job.can_save]),
        p95_delay_s=round(delays[math.ceil(0.95 * len(delays)) - 1], 3),
        max_delay_s=round(delays[-1], 3),
        stops=sum(job.stops for job in jobs),
        utilisation=round(held / (gpus * span_s), 4) if span_s else 0.0,
    )


def schedule_csv(result: Result) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("job", "attempt", "node", "gpus", "start_s", "end_s"))
    writer.writerows(
        (
            escape_formula(job),
            attempt,
            escape_formula(node),
            gpus,
            _seconds(start_s),
            _seconds(end_s),
        )
        for job, attempt, node, gpus, start_s, end_s in result.schedule
    )
    return text.getvalue().encode()


def _seconds(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")
