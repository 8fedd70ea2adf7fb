import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options, sweeping
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.sweep_pb2 import Sweep


@click.command("status")
@options.job
@sweeping.lowest
@sweeping.highest
@options.local
@options.as_json
def command(
    job_id: str, lowest: str | None, highest: str | None, local: bool, as_json: bool
) -> None:
    """Show a job's state, its cause and its attempts, or rank a sweep's jobs.

    Wherever a command takes JOB, it may be an id, the number before the dash, the name of your
    newest such job, `last`, or SWEEP/best.
    """
    with connection.connect(local=local) as client:
        job = sweeping.find(client, job_id, lowest, highest)
    if isinstance(job, Sweep):
        sweeping.show(job, as_json)
    elif as_json:
        output.json_document(to_plain(job))
    else:
        output.show(render_jobs.status(job))
