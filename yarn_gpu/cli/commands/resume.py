import click

from yarn_gpu.cli import following, options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.protocol.references import split_checkpoint


@click.command("resume")
@options.job_and_checkpoint
@options.overrides
@click.option("--update-code", is_flag=True, help="Take a new snapshot of the job's workdir.")
@click.option("--from-start", is_flag=True, help="Run it again from nothing. Its checkpoints stay.")
@options.follow
@options.request_id
@with_invocation
def command(
    cli: Invocation,
    reference: str,
    overrides: tuple[str, ...],
    update_code: bool,
    from_start: bool,
    follow: bool,
    request_id: str | None,
) -> None:
    """Queue a suspended or ended job again, to go on from its last checkpoint.

    CHECKPOINT names another one to go on from: a name, `best` or `last`. The newer ones are kept.
    """
    job_id, checkpoint = split_checkpoint(reference)
    before = cli.client.get_job(job_id)
    job = cli.client.resume(
        f"{before.id}:{checkpoint}" if checkpoint else before,
        overrides=overrides,
        update_code=update_code,
        from_start=from_start,
        request_id=request_id,
    )
    # With a repeated request id, the attempt that it asked for may be running already.
    running = bool(before.attempts) and not before.attempts[-1].HasField("end_time")
    first_attempt = len(before.attempts) + (not running)
    following.report_queued(cli, job, follow=follow, first_attempt=first_attempt)
