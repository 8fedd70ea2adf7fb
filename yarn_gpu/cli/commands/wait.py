import math

import click

from yarn_gpu.cli import following, options, sweeping
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.v1.sweep_pb2 import Sweep


def _seconds(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float:
    if value is None:
        return math.inf
    if math.isnan(value) or value < 0:
        raise click.BadParameter("it must be 0 or more.")
    return value


@click.command("wait")
@options.job
@click.option(
    "--timeout",
    "timeout_s",
    type=float,
    metavar="SECONDS",
    callback=_seconds,
    help="Give up after this long, with exit code 4. The job carries on.",
)
@with_invocation
def command(cli: Invocation, job_id: str, timeout_s: float) -> None:
    """Wait for a job, or all of a sweep's, to end. Exit 0 only if they succeeded."""
    found = cli.client.get_job_or_sweep(job_id)
    if isinstance(found, Sweep):
        sweeping.wait(cli, found, timeout_s=timeout_s)
    job = cli.client.wait(found, timeout_s=timeout_s)
    following.warn_of_lost_work(cli, job.attempts)
    cli.show(job, render_jobs.outcome)
    raise click.exceptions.Exit(following.exit_code(job))
