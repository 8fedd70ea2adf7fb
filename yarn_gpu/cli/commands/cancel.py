import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options, sweeping
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import has_ended
from yarn_gpu.protocol.plain import state_name, to_plain
from yarn_gpu.v1.job_pb2 import JOB_STATE_CANCELLED
from yarn_gpu.v1.sweep_pb2 import Sweep

_WAIT_S = 15


@click.command("cancel")
@options.job
@options.local
@options.as_json
def command(job_id: str, local: bool, as_json: bool) -> None:
    """Cancel a job or a whole sweep, and wait briefly for it to end."""
    with connection.connect(local=local) as client:
        found = client.get_job_or_sweep(job_id)
        if isinstance(found, Sweep):
            sweeping.cancel(client, found, timeout_s=_WAIT_S, local=local, as_json=as_json)
            return
        job = client.cancel(found)
        if not has_ended(job):
            *_, job = client.watch(job.id, timeout_s=_WAIT_S)
    if as_json:
        output.json_document(to_plain(job))
    elif has_ended(job) and job.state != JOB_STATE_CANCELLED:
        output.show([f"Job {job.id} had already ended: {state_name(job.state)}."])
    else:
        output.show(render_jobs.headline(job))
    if not has_ended(job):
        target = f"{job.id} --local" if local else job.id
        output.note(f"It is still stopping. `yarn-gpu wait {target}` returns when it has ended.")
