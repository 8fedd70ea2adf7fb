import time
from pathlib import Path

import click

from yarn_gpu.cli import options, output


@click.command("restore")
@click.argument("file", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@options.scheduler_config
@options.as_json
def command(file: Path, config: Path, as_json: bool) -> None:
    """Put a backup into the state folder of a scheduler that is stopped.

    What it replaces is kept there, in a folder of its own.
    """
    from yarn_gpu_scheduler.config import load_config
    from yarn_gpu_scheduler.operations.restore import restore

    backup_s, jobs, replaced = restore(Path(load_config(config).state_dir), file)
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(backup_s))
    if as_json:
        kept = replaced and str(replaced)
        output.json_document({"backup_time": when, "unfinished_jobs": jobs, "replaced": kept})
        return
    output.show(
        [
            f"Restored the backup of {when}. Unfinished jobs in it: {jobs}.",
            *([f"The files that it replaced are in {replaced}."] if replaced else []),
            "Start the scheduler. Before it starts a job, it checks what that job did since.",
        ]
    )
