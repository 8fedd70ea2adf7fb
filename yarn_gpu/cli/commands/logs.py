import click

from yarn_gpu.cli import following, options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs

_MAX_NUMBER = 2**31 - 1


@click.command("logs")
@options.job
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has ended.")
@options.some_workers
@click.option("--rank", type=click.IntRange(0, _MAX_NUMBER), metavar="N", help="Only this rank.")
@click.option(
    "--attempt", type=click.IntRange(1, _MAX_NUMBER), metavar="N", help="Only this attempt."
)
@click.option(
    "--tail", "-n", type=click.IntRange(0, _MAX_NUMBER), metavar="N", help="Only the last N lines."
)
@with_invocation
def command(
    cli: Invocation,
    job_id: str,
    follow: bool,
    role: str,
    worker: int | None,
    rank: int | None,
    attempt: int | None,
    tail: int | None,
) -> None:
    """Print a job's output, tagged by attempt and rank."""
    job = cli.client.get_job(job_id)
    batches = cli.client.logs(
        job.id, follow=follow, rank=rank, attempt=attempt, tail=tail, role=role, worker=worker
    )
    if follow:
        with following.detachable(cli, job.id), following.narrated(cli, job.id):
            following.print_logs(batches, as_json=cli.as_json)
            job = cli.client.get_job(job.id)
    else:
        following.print_logs(batches, as_json=cli.as_json)
    # With no attempt there is no output, and the state says why.
    if follow or not job.attempts:
        cli.note("\n".join(render_jobs.headline(job)))
