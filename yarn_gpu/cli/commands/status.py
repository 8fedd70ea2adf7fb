import click

from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.cli.render import sweeps as render_sweeps
from yarn_gpu.errors import BadInputError
from yarn_gpu.v1.sweep_pb2 import Sweep


@click.command("status")
@options.job
@click.option(
    "--min", "lowest", metavar="METRIC", callback=options.text, help="Rank a sweep, lowest first."
)
@click.option(
    "--max", "highest", metavar="METRIC", callback=options.text, help="Rank a sweep, highest first."
)
@with_invocation
def command(cli: Invocation, job_id: str, lowest: str | None, highest: str | None) -> None:
    """Show a job's state, its cause and its attempts, or rank a sweep's jobs.

    Wherever a command takes JOB, it may be an id, the number before the dash, the name of your
    newest such job, `last`, or SWEEP/best.
    """
    if lowest and highest:
        raise BadInputError("A sweep is ranked by one metric. Give only one of --min and --max.")
    if metric := lowest or highest:
        # Imported here because the spec is slow to import, and a plain `status` does not need it.
        from yarn_gpu.spec import Ranking

        best = Ranking(metric=metric, direction="min" if lowest else "max")
        cli.show(cli.client.get_sweep(job_id, best=best), render_sweeps.status)
    elif isinstance(found := cli.client.get_job_or_sweep(job_id), Sweep):
        cli.show(found, render_sweeps.status)
    else:
        cli.show(found, render_jobs.status)
