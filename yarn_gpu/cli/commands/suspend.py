import itertools

import click

from yarn_gpu.cli import following, options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.v1.job_pb2 import JOB_STATE_STOPPING, Job


def _until_stopped(cli: Invocation, job: Job) -> Job:
    """Wait for the job to stop, and report what delays it, such as a store that is down."""
    shown = None
    for seen in itertools.chain([job], cli.client.watch(job.id)):
        if seen.state != JOB_STATE_STOPPING:
            break
        if seen.message != shown:
            cli.note("\n".join(render_jobs.headline(seen)))
            shown = seen.message
    return seen


@click.command("suspend")
@options.job
@with_invocation
def command(cli: Invocation, job_id: str) -> None:
    """Have a job save and give up its GPUs, until `resume`. Returns once it has."""
    with following.detachable(cli, job_id):
        job = cli.client.suspend(job_id)
        if job.state == JOB_STATE_STOPPING:
            job = _until_stopped(cli, job)
            following.warn_of_lost_work(cli, job.attempts[-1:])
    cli.show(job, render_jobs.headline)
