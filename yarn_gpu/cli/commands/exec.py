import click

from yarn_gpu.cli import connection, options, terminal


@click.command("exec")
@options.job
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--worker", type=click.IntRange(0, 1 << 20), default=0, metavar="N", help="Default: 0."
)
@terminal.pty_option
@options.local
def command(job_id: str, argv: tuple[str, ...], worker: int, pty: bool, local: bool) -> None:
    """Run a command beside the ranks of your running job, and exit as it does.

    It has their folder, environment and GPUs. For a shell: yarn-gpu exec JOB --pty -- bash
    """
    terminal.check_words(argv)
    with terminal.ExitOnSignal(), connection.connect(local=local) as client:
        code = terminal.run_session(client, job_id, worker, argv, pty=pty)
    raise click.exceptions.Exit(code)
