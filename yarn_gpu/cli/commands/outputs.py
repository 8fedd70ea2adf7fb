from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.base.units import format_bytes
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.cli.render import workers as render_workers
from yarn_gpu.client.downloads import no_outputs, write_outputs
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.plain import to_plain


@click.command("outputs")
@options.job
@click.argument("paths", metavar="[PATH]...", nargs=-1, callback=options.text)
@options.download
@click.option(
    "--attempt", type=click.IntRange(1, 2**31), metavar="N", help="Only what this attempt left."
)
@options.some_workers
@with_invocation
def command(
    cli: Invocation,
    job_id: str,
    paths: tuple[str, ...],
    folder: Path | None,
    attempt: int | None,
    role: str,
    worker: int | None,
) -> None:
    """List or download the files that a job wrote.

    With --download, each PATH is a file or a folder to fetch, as listed.
    """
    if paths and not folder:
        raise BadInputError("A PATH goes with --download. Add that, or leave it out.")
    job = cli.client.get_job(job_id)
    job_id = job.id
    listing = cli.client.list_outputs(job_id, attempt=attempt, role=role, worker=worker)
    attempts = (a for a in job.attempts if attempt in (None, a.number))
    warnings = [*render_jobs.work_warnings(attempts), *listing.warnings]
    cli.warn(warnings)
    path = folder and write_outputs(
        job_id, cli.client.download_outputs(job_id, paths, attempt, role, worker), folder
    )
    if cli.as_json:
        found = {"path": str(path)} if path else {"files": list(map(to_plain, listing.files))}
        output.json_document({**found, "warnings": warnings})
    elif path:
        output.show([str(path)])
    elif listing.files:
        rows = [
            (f.path, format_bytes(f.size_bytes), str(f.attempt), render_workers.label(f.worker, f))
            for f in listing.files
        ]
        output.show(output.table([("PATH", "SIZE", "ATTEMPT", "WORKER"), *rows]))
    elif role or worker is not None:
        cli.note(f"No output of job {job_id} is from those workers.")
    else:
        cli.note(no_outputs(job_id))
