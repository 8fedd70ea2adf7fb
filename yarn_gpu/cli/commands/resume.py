import click

from yarn_gpu.cli import connection, options, sending


@click.command("resume")
@options.job
@options.overrides
@click.option("--update-code", is_flag=True, help="Take a new snapshot of the job's workdir.")
@options.follow
@options.request_id
@options.local
@options.as_json
def command(
    job_id: str,
    overrides: tuple[str, ...],
    update_code: bool,
    follow: bool,
    request_id: str | None,
    local: bool,
    as_json: bool,
) -> None:
    """Queue a suspended or ended job again, to go on from its last checkpoint."""
    client = click.get_current_context().with_resource(connection.connect(local=local))
    before = client.get_job(job_id)
    job = client.resume(before, overrides=overrides, update_code=update_code, request_id=request_id)
    # With a repeated request id, the attempt that it asked for may be running already.
    running = bool(before.attempts) and not before.attempts[-1].HasField("end_time")
    sending.finish(
        client,
        job,
        follow=follow,
        local=local,
        as_json=as_json,
        first_attempt=len(before.attempts) + (not running),
    )
