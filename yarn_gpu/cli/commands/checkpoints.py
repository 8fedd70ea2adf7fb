from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.cli.render import checkpoints as render_checkpoints
from yarn_gpu.client import Client
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


@click.command("checkpoints")
@click.argument(
    "reference",
    metavar="JOB[:CHECKPOINT]",
    callback=options.text,
    shell_complete=options.complete_job,
)
@click.option("--save", is_flag=True, help="Have the running job save now, and wait until it has.")
@click.option(
    "--download",
    "folder",
    metavar="FOLDER",
    type=click.Path(path_type=Path, file_okay=False),
    help="Fetch the checkpoint into a new folder in FOLDER, and print that folder's path.",
)
@options.local
@options.as_json
def command(reference: str, save: bool, folder: Path | None, local: bool, as_json: bool) -> None:
    """List a job's checkpoints, save one now, or download one.

    CHECKPOINT is a name, `best`, or by default `last`.
    """
    job_id, _, name = reference.partition(":")
    if name and (save or not folder):
        raise BadInputError("A checkpoint's name goes with --download alone. Leave it out.")
    with connection.connect(local=local) as client:
        if save:
            checkpoint = client.save_checkpoint(job_id)
            name = checkpoint.name
            if not folder:
                _show(checkpoint, name, as_json)
        if folder:
            # Imported here because the storage package is slow to import.
            from yarn_gpu.client.downloads import write_checkpoint

            checkpoint, pieces = client.download_checkpoint(job_id, name)
            path = write_checkpoint(checkpoint, pieces, folder)
            _show(checkpoint, str(path), as_json, path=str(path))
        elif not save:
            _list(client, job_id, as_json)


def _show(checkpoint: Checkpoint, line: str, as_json: bool, **more: str) -> None:
    if as_json:
        output.json_document(to_plain(checkpoint) | more)
    else:
        output.show([line])


def _list(client: Client, job_id: str, as_json: bool) -> None:
    listing = client.list_checkpoints(job_id)
    if as_json:
        checkpoints = [to_plain(checkpoint) for checkpoint in listing.checkpoints]
        names = {"last": listing.last or None, "best": listing.best or None}
        output.json_document({"checkpoints": checkpoints, **names})
    elif listing.checkpoints:
        output.show(render_checkpoints.checkpoint_table(listing))
    else:
        output.note(f"Job {job_id} has no checkpoints.")
