import click

from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import explanation


@click.command("why")
@options.job
@with_invocation
def command(cli: Invocation, job_id: str) -> None:
    """Say why a job waits, and when it may start."""
    why = cli.client.explain(job_id)
    cli.show(why, explanation.of_job)
