import shlex
import time
from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options


@click.command("restore")
@click.argument(
    "file", type=click.Path(path_type=Path, exists=True, dir_okay=False), required=False
)
@click.option("--confirm", is_flag=True, help="Let a restored scheduler start jobs again.")
@options.scheduler_config
@options.as_json
def command(file: Path | None, confirm: bool, config: Path, as_json: bool) -> None:
    """Put a backup into the state folder or the database of a scheduler that is stopped.

    What it replaces is kept in the state folder. Except after `backup --move`, the scheduler then
    starts no job until you have looked at its jobs, tokens and nodes, and run this command with
    --confirm.
    """
    if confirm == (file is not None):
        raise click.UsageError("Give FILE to restore it, or afterwards --confirm.")
    from yarn_gpu_scheduler.config.loading import load_config
    from yarn_gpu_scheduler.operations import stored_state
    from yarn_gpu_scheduler.operations.restore import restore

    settings = load_config(config)
    if file is None:
        _show_confirmed(stored_state.confirm(settings), as_json)
        return
    backup_s, jobs, replaced, needs_confirming = restore(settings, file)
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(backup_s))
    if as_json:
        kept = replaced and str(replaced)
        facts = {"backup_time": when, "unfinished_jobs": jobs, "replaced": kept}
        output.json_document({**facts, "needs_confirming": needs_confirming})
        return
    steps = [
        "Start the scheduler. Running jobs go on, and no other job starts until you confirm.",
        "It repeats the cancels, suspends, updates, revocations and drains in its audit log.",
        *(["Start the standbys too, which add their own logs."] if settings.state_url else []),
        "Look for others with `yarn-gpu list`, `token list` and `nodes`, repeat them, and run:",
        f"  yarn-gpu restore --confirm --config {shlex.quote(str(config))}",
    ]
    output.show(
        [
            f"Restored the backup of {when}. Unfinished jobs in it: {jobs}.",
            *([f"The files that it replaced are in {replaced}."] if replaced else []),
            *(steps if needs_confirming else ["The move has lost nothing. Start the scheduler."]),
        ]
    )


def _show_confirmed(confirmed: bool, as_json: bool) -> None:
    if as_json:
        output.json_document({"confirmed": confirmed})
    elif confirmed:
        output.show(["The restore is confirmed. Waiting jobs may start, and tokens work."])
    else:
        output.show(["No restore waits to be confirmed."])
