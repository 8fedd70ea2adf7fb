import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, following, options
from yarn_gpu.cli.render import jobs as render_jobs

_MAX_NUMBER = 2**31 - 1


@click.command("logs")
@options.job
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has ended.")
@click.option("--rank", type=click.IntRange(0, _MAX_NUMBER), metavar="N", help="Only this rank.")
@click.option(
    "--attempt", type=click.IntRange(1, _MAX_NUMBER), metavar="N", help="Only this attempt."
)
@click.option(
    "--tail", "-n", type=click.IntRange(0, _MAX_NUMBER), metavar="N", help="Only the last N lines."
)
@options.local
@options.as_json
def command(
    job_id: str,
    follow: bool,
    rank: int | None,
    attempt: int | None,
    tail: int | None,
    local: bool,
    as_json: bool,
) -> None:
    """Print a job's output, tagged by attempt and rank."""
    with connection.connect(local=local) as client:
        job = client.get_job(job_id)
        batches = client.logs(job.id, follow=follow, rank=rank, attempt=attempt, tail=tail)
        if follow:
            with following.detachable(job.id, local=local), following.narrated(client, job.id):
                following.print_logs(batches, as_json=as_json)
                job = client.get_job(job.id)
        else:
            following.print_logs(batches, as_json=as_json)
    # With no attempt there is no output, and the state says why.
    if follow or not job.attempts:
        output.note("\n".join(render_jobs.headline(job)))
