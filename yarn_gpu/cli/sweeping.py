"""What the commands do when they are given a sweep in place of a job."""

from typing import NoReturn

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.cli.render import sweeps as render_sweeps
from yarn_gpu.client import Client, has_ended
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.job_pb2 import JOB_STATE_PENDING, JOB_STATE_SUCCEEDED, Job
from yarn_gpu.v1.sweep_pb2 import Sweep

lowest = click.option(
    "--min", "lowest", metavar="METRIC", callback=options.text, help="Rank a sweep, lowest first."
)
highest = click.option(
    "--max", "highest", metavar="METRIC", callback=options.text, help="Rank a sweep, highest first."
)


def find(client: Client, text: str, lowest: str | None, highest: str | None) -> Job | Sweep:
    """Return the job or sweep that `text` names. With a metric, a job stands for its sweep."""
    if lowest and highest:
        raise BadInputError("A sweep is ranked by one metric. Give only one of --min and --max.")
    if metric := lowest or highest:
        # Imported here because the spec is slow to import, and a plain `status` does not need it.
        from yarn_gpu.spec import Ranking

        best = Ranking(metric=metric, direction="min" if lowest else "max")
        return client.get_sweep(text, best=best)
    return client.get_job_or_sweep(text)


def show(sweep: Sweep, as_json: bool) -> None:
    if as_json:
        output.json_document(to_plain(sweep))
    else:
        output.show(render_sweeps.status(sweep))


def wait(client: Client, sweep: Sweep, *, timeout_s: float, as_json: bool) -> NoReturn:
    sweep = client.wait_for_sweep(sweep.id, timeout_s=timeout_s)
    for job in client.list_jobs(sweep_id=sweep.id):
        for warning in render_jobs.work_warnings(job.attempts):
            output.note(f"Job {job.id}: Warning: {warning}")
    show(sweep, as_json)
    _exit(sweep)


def cancel(client: Client, sweep: Sweep, *, timeout_s: float, local: bool, as_json: bool) -> None:
    client.cancel_sweep(sweep.id)
    *_, sweep = client.watch_sweep(sweep.id, timeout_s=timeout_s)
    if as_json:
        output.json_document(to_plain(sweep))
    else:
        output.show(render_sweeps.headline(sweep))
    if not has_ended(sweep):
        wait = f"yarn-gpu wait {sweep.id} --local" if local else f"yarn-gpu wait {sweep.id}"
        output.note(f"Some jobs are still stopping. `{wait}` returns when they have ended.")


def submitted(client: Client, first: Job, *, follow: bool, local: bool, as_json: bool) -> None:
    # The id must come out even if the scheduler goes away now.
    if not as_json:
        output.show([first.sweep_id])
    for warning in first.warnings:
        output.note(f"Warning: {warning}")
    if as_json:
        output.json_line(to_plain(client.get_sweep(first.sweep_id)))
    if not follow:
        return
    try:
        sweep = _follow(client, first.sweep_id)
    except KeyboardInterrupt:
        target = f"{first.sweep_id} --local" if local else first.sweep_id
        output.note(
            f"\nDetached. Sweep {first.sweep_id} carries on.\n"
            f"  Watch it:  yarn-gpu list --watch --sweep {target}\n"
            f"  Cancel it: yarn-gpu cancel {target}"
        )
        raise
    if as_json:
        output.json_line(to_plain(sweep))
    output.note("\n".join(["", *render_sweeps.status(sweep)]))
    _exit(sweep)


def _follow(client: Client, sweep_id: str) -> Sweep:
    """Report each job's changes of state. The jobs' output together would be too much to read."""
    shown: dict[str, int] = {}
    for sweep in client.watch_sweep(sweep_id, every_s=1):
        if not shown:
            output.note("\n".join(render_sweeps.headline(sweep)))
        for job in sweep.jobs:
            if job.state != shown.get(job.id, JOB_STATE_PENDING):
                output.note(render_sweeps.change(job))
            shown[job.id] = job.state
    return sweep


def _exit(sweep: Sweep) -> NoReturn:
    # A sweep with pruned jobs does not count as a success, because their outcomes are unknown.
    whole = len(sweep.jobs) == sweep.size
    raise click.exceptions.Exit(0 if sweep.state == JOB_STATE_SUCCEEDED and whole else 1)
