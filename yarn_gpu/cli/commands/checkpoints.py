from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import checkpoints as render_checkpoints
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.protocol.references import split_checkpoint


@click.command("checkpoints")
@options.job_and_checkpoint
@click.option("--save", is_flag=True, help="Have the running job save now, and wait until it has.")
@options.download
@with_invocation
def command(cli: Invocation, reference: str, save: bool, folder: Path | None) -> None:
    """List a job's checkpoints, save one now, or download one.

    CHECKPOINT is a name, `best`, or by default `last`.
    """
    job_id, name = split_checkpoint(reference)
    if name and (save or not folder):
        raise BadInputError("A checkpoint's name goes with --download alone. Leave it out.")
    if save:
        checkpoint = cli.client.save_checkpoint(job_id)
        name = checkpoint.name
        if not folder:
            cli.show(checkpoint, lambda saved: [saved.name])
    if folder:
        # Imported here because the storage package is slow to import.
        from yarn_gpu.client.downloads import write_checkpoint

        checkpoint, pieces = cli.client.download_checkpoint(job_id, name)
        path = write_checkpoint(checkpoint, pieces, folder)
        if cli.as_json:
            output.json_document(to_plain(checkpoint) | {"path": str(path)})
        else:
            output.show([str(path)])
    elif not save:
        _list(cli, job_id)


def _list(cli: Invocation, job_id: str) -> None:
    listing = cli.client.list_checkpoints(job_id)
    if cli.as_json:
        checkpoints = [to_plain(checkpoint) for checkpoint in listing.checkpoints]
        names = {"last": listing.last or None, "best": listing.best or None}
        output.json_document({"checkpoints": checkpoints, **names})
    elif listing.checkpoints:
        output.show(render_checkpoints.checkpoint_table(listing))
    else:
        cli.note(f"Job {job_id} has no checkpoints.")
