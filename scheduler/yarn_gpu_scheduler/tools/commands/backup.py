from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options


@click.command("backup")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--move",
    is_flag=True,
    help="Give up the state of a stopped scheduler, to restore it into another database.",
)
@options.scheduler_config
@options.as_json
def command(file: Path, move: bool, config: Path, as_json: bool) -> None:
    """Copy a scheduler's state to a new FILE, while it runs.

    Run it on the scheduler's host, as its account. FILE holds keys and jobs' secrets.
    """
    from yarn_gpu_scheduler.config.loading import load_config
    from yarn_gpu_scheduler.operations.backup import back_up

    back_up(load_config(config), file, move=move)
    if as_json:
        output.json_document({"path": str(file.absolute()), "size_bytes": file.stat().st_size})
    else:
        lines = [f"Wrote {file}. It holds keys and secrets, so keep it closed to others."]
        if move:
            lines.append("Change state_url, keep state_dir, and then run `yarn-gpu restore` here.")
        output.show(lines)
