"""Sweeps as text for people."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from yarn_gpu.base.output import table
from yarn_gpu.base.units import counted, format_duration
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.v1.spec_pb2 import DIRECTION_MAX
from yarn_gpu.v1.sweep_pb2 import Sweep, SweepJob

if TYPE_CHECKING:
    from yarn_gpu import spec

_VALUE_WIDTH = 32


def headline(sweep: Sweep) -> list[str]:
    return [f"Sweep {sweep.id}: {state_name(sweep.state)}. {sweep.message}"]


def status(sweep: Sweep) -> list[str]:
    rows = [
        ("Sweep", sweep.id),
        ("Name", sweep.name),
        ("State", f"{state_name(sweep.state)}. {sweep.message}"),
        *(("Warning", warning) for warning in sweep.warnings),
        ("Owner", sweep.owner),
        ("Cap", f"{sweep.max_running} at once" if sweep.max_running else ""),
        ("Best", _best(sweep)),
    ]
    return [*table(row for row in rows if row[1]), "", *_jobs(sweep)]


def change(job: SweepJob) -> str:
    params = " ".join(f"{name}={_value(job.params, name)}" for name in sorted(job.params))
    state = state_name(job.state)
    reason = f" ({job.reason})" if job.reason not in ("", state) else ""
    return f"Job {job.id}{f' ({params})' if params else ''}: {state}{reason}"


def expansion(sweep: "spec.Sweep", jobs: Sequence["spec.JobSpec"]) -> list[str]:
    """Return a table of the jobs that a submit would queue."""
    names = sweep.names
    cap = f", at most {sweep.max_running} running at once" if sweep.max_running else ""
    rows = [
        (str(number), *(_value(job.params, name) for name in names))
        for number, job in enumerate(jobs, 1)
    ]
    return [f"The sweep has {counted(sweep.size, 'job')}{cap}:", *table([("", *names), *rows])]


def _best(sweep: Sweep) -> str:
    if not sweep.best.metric:
        return "not ranked; add --min METRIC or --max METRIC to `yarn-gpu status`"
    if not sweep.best_job_id:
        return f"no job has reported {sweep.best.metric}"
    extreme = "highest" if sweep.best.direction == DIRECTION_MAX else "lowest"
    return f"{sweep.best_job_id}, with the {extreme} {sweep.best.metric}"


def _jobs(sweep: Sweep) -> list[str]:
    names = sorted({name for job in sweep.jobs for name in job.params})
    metrics = [sweep.best.metric] if sweep.best.metric else []
    header = ("JOB", "STATE", *names, *metrics, "STEP", "RUN TIME", "REASON")
    return table([header, *(_row(job, names, metrics) for job in sweep.jobs)])


def _row(job: SweepJob, names: Sequence[str], metrics: Sequence[str]) -> Sequence[str]:
    progress = job.progress
    step = f"{progress.step}/{progress.total_steps}" if progress.total_steps else progress.step
    return (
        job.id,
        state_name(job.state),
        *(_value(job.params, name) for name in names),
        *(f"{progress.metrics[name]:.5g}" if name in progress.metrics else "-" for name in metrics),
        str(step) if job.HasField("progress") else "-",
        format_duration(job.run_time.seconds) if job.HasField("run_time") else "-",
        job.reason,
    )


def _value(params: Mapping[str, str], name: str) -> str:
    if name not in params:
        return "-"
    text = params[name]
    if len(text) > _VALUE_WIDTH:
        # Paths tend to differ at their ends.
        text = f"{text[:10]}...{text[13 - _VALUE_WIDTH :]}"
    return text if text and " " not in text else shlex.quote(text)
