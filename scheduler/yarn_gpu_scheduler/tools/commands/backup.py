from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options


@click.command("backup")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@options.scheduler_config
@options.as_json
def command(file: Path, config: Path, as_json: bool) -> None:
    """Copy a scheduler's state to a new FILE, while it runs.

    Run it on the scheduler's host, as its account. FILE holds keys and jobs' secrets.
    """
    from yarn_gpu_scheduler.config.file import load_config
    from yarn_gpu_scheduler.operations.backup import back_up

    back_up(Path(load_config(config).state_dir), file)
    if as_json:
        output.json_document({"path": str(file.absolute()), "size_bytes": file.stat().st_size})
    else:
        output.show([f"Wrote {file}. It holds keys and secrets, so keep it closed to others."])
