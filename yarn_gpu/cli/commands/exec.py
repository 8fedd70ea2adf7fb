import click

from yarn_gpu.cli import connection, options, terminal


@click.command("exec")
@options.job
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@options.one_worker
@terminal.pty_option
@options.local
def command(
    job_id: str, argv: tuple[str, ...], role: str, worker: int, pty: bool, local: bool
) -> None:
    """Run a command beside the ranks of your running job, and exit as it does.

    It has their folder, environment and GPUs. For a shell: yarn-gpu exec JOB --pty -- bash
    """
    terminal.check_words(argv)
    with terminal.ExitOnSignal(), connection.connect(local=local) as client:
        code = terminal.run_session(client, job_id, worker, argv, pty=pty, role=role)
    raise click.exceptions.Exit(code)
