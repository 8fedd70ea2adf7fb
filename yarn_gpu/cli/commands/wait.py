import math

import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, following, options, sweeping
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.protocol.plain import to_plain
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
@options.local
@options.as_json
def command(job_id: str, timeout_s: float, local: bool, as_json: bool) -> None:
    """Wait for a job, or all of a sweep's, to end. Exit 0 only if they succeeded."""
    with connection.connect(local=local) as client:
        found = client.get_job_or_sweep(job_id)
        if isinstance(found, Sweep):
            sweeping.wait(client, found, timeout_s=timeout_s, as_json=as_json)
        job = client.wait(found, timeout_s=timeout_s)
    following.warn_of_lost_work(job.attempts)
    if as_json:
        output.json_document(to_plain(job))
    else:
        output.show(render_jobs.outcome(job))
    raise click.exceptions.Exit(following.exit_code(job))
