"""What the commands do when they are given a sweep in place of a job."""

from typing import NoReturn

import click

from yarn_gpu.base import output
from yarn_gpu.cli.connection import Invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.cli.render import sweeps as render_sweeps
from yarn_gpu.client import has_ended
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.job_pb2 import JOB_STATE_PENDING, JOB_STATE_SUCCEEDED, Job
from yarn_gpu.v1.sweep_pb2 import Sweep


def wait(cli: Invocation, sweep: Sweep, *, timeout_s: float) -> NoReturn:
    sweep = cli.client.wait_for_sweep(sweep.id, timeout_s=timeout_s)
    for job in cli.client.list_jobs(sweep_id=sweep.id):
        for warning in render_jobs.work_warnings(job.attempts):
            cli.note(f"Job {job.id}: Warning: {warning}")
    cli.show(sweep, render_sweeps.status)
    _exit(sweep)


def cancel(cli: Invocation, sweep: Sweep, *, timeout_s: float) -> None:
    cli.client.cancel_sweep(sweep.id)
    *_, sweep = cli.client.watch_sweep(sweep.id, timeout_s=timeout_s)
    cli.show(sweep, render_sweeps.headline)
    if not has_ended(sweep):
        cli.note(
            f"Some jobs are still stopping. `yarn-gpu wait {sweep.id}` returns when they have "
            "ended."
        )


def report_queued(cli: Invocation, first: Job, *, follow: bool) -> None:
    # The id must come out even if the scheduler goes away now.
    if not cli.as_json:
        output.show([first.sweep_id])
    cli.warn(first.warnings)
    if cli.as_json:
        output.json_line(to_plain(cli.client.get_sweep(first.sweep_id)))
    if not follow:
        return
    try:
        sweep = _follow(cli, first.sweep_id)
    except KeyboardInterrupt:
        target = cli.target(first.sweep_id)
        cli.note(
            f"\nDetached. Sweep {first.sweep_id} carries on.\n"
            f"  Watch it:  yarn-gpu list --watch --sweep {target}\n"
            f"  Cancel it: yarn-gpu cancel {target}"
        )
        raise
    if cli.as_json:
        output.json_line(to_plain(sweep))
    cli.note("\n".join(["", *render_sweeps.status(sweep)]))
    _exit(sweep)


def _follow(cli: Invocation, sweep_id: str) -> Sweep:
    """Report each job's changes of state. The jobs' output together would be too much to read."""
    shown: dict[str, int] = {}
    for sweep in cli.client.watch_sweep(sweep_id, every_s=1):
        if not shown:
            cli.note("\n".join(render_sweeps.headline(sweep)))
        for job in sweep.jobs:
            if job.state != shown.get(job.id, JOB_STATE_PENDING):
                cli.note(render_sweeps.change(job))
            shown[job.id] = job.state
    return sweep


def _exit(sweep: Sweep) -> NoReturn:
    # A sweep with pruned jobs does not count as a success, because their outcomes are unknown.
    whole = len(sweep.jobs) == sweep.size
    raise click.exceptions.Exit(0 if sweep.state == JOB_STATE_SUCCEEDED and whole else 1)
