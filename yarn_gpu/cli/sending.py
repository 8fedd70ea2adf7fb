"""Reports a job that `submit` or `resume` has queued, and follows it if asked to."""

import click

from yarn_gpu.base import output
from yarn_gpu.cli import following
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import Client
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.job_pb2 import Job


def finish(
    client: Client, job: Job, *, follow: bool, local: bool, as_json: bool, first_attempt: int = 1
) -> None:
    if not follow:
        _acknowledge(job, as_json)
        return
    with following.detachable(job.id, local=local):
        _acknowledge(job, as_json)
        with following.narrated(client, job.id):
            batches = client.logs(job.id, follow=True)
            new = ([line for line in lines if line.attempt >= first_attempt] for lines in batches)
            following.print_logs(new, as_json=as_json)
            job = client.wait(job.id)
    if as_json:
        output.json_line(to_plain(job))
    following.warn_of_lost_work(a for a in job.attempts if a.number >= first_attempt)
    output.note("\n".join(render_jobs.outcome(job)))
    raise click.exceptions.Exit(following.exit_code(job))


def _acknowledge(job: Job, as_json: bool) -> None:
    if as_json:
        output.json_line(to_plain(job))
    else:
        output.show([job.id])
    for warning in job.warnings:
        output.note(f"Warning: {warning}")
