import click

from yarn_gpu.base import output
from yarn_gpu.cli import options, sweeping
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import has_ended
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.v1.job_pb2 import JOB_STATE_CANCELLED, Job
from yarn_gpu.v1.sweep_pb2 import Sweep

_WAIT_S = 15


@click.command("cancel")
@options.job
@with_invocation
def command(cli: Invocation, job_id: str) -> None:
    """Cancel a job or a whole sweep, and wait briefly for it to end."""
    found = cli.client.get_job_or_sweep(job_id)
    if isinstance(found, Sweep):
        sweeping.cancel(cli, found, timeout_s=_WAIT_S)
        return
    job = cli.client.cancel(found)
    if not has_ended(job):
        *_, job = cli.client.watch(job.id, timeout_s=_WAIT_S)
    cli.show(job, _lines)
    if not has_ended(job):
        wait = f"yarn-gpu wait {cli.target(job.id)}"
        output.note(f"It is still stopping. `{wait}` returns when it has ended.")


def _lines(job: Job) -> list[str]:
    if has_ended(job) and job.state != JOB_STATE_CANCELLED:
        return [f"Job {job.id} had already ended: {state_name(job.state)}."]
    return render_jobs.headline(job)
