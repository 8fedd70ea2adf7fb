import math
import os
from pathlib import Path

import click
import yaml

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options, preview, sending, sweeping
from yarn_gpu.cli.progress import Progress
from yarn_gpu.cli.render import snapshot as render_snapshot
from yarn_gpu.cli.render import sweeps as render_sweeps
from yarn_gpu.client import staging
from yarn_gpu.gpu.device_lists import DEVICES_VARIABLE
from yarn_gpu.spec import JobSpec, load_spec


@click.command("submit")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@options.overrides
@click.option(
    "--from",
    "origin",
    metavar="JOB[:CHECKPOINT]",
    callback=options.text,
    shell_complete=options.complete_job,
    help="Start from a copy of another job's checkpoint: a name, `best`, or by default `last`.",
)
@options.follow
@click.option(
    "--dry-run",
    is_flag=True,
    help="Submit nothing. Print the spec and its files, and ask a scheduler when it would start.",
)
@options.request_id
@options.device
@options.local
@options.as_json
def command(
    file: Path,
    overrides: tuple[str, ...],
    origin: str | None,
    follow: bool,
    dry_run: bool,
    request_id: str | None,
    device: str | None,
    local: bool,
    as_json: bool,
) -> None:
    """Queue the job or the sweep in FILE and print its id."""
    spec = load_spec(file, overrides)
    if dry_run:
        shipment = staging.shipment(spec, Progress())
        _show_dry_run(spec, as_json)
        for line in preview.preview(spec, shipment, local=local):
            output.note(line)
        for flag, value in (("--from", origin), ("--device", device)):
            if value:
                output.note(f"Warning: a dry run neither checks {flag} nor allows for it.")
        return
    client = click.get_current_context().with_resource(connection.connect(local=local))
    staged = staging.stage(client, spec)
    if device:
        staged["local_env"][DEVICES_VARIABLE] = device
    job = client.submit_message(**staged, request_id=request_id, origin=origin or "")
    if job.reason == "AFTER_UNMET":
        output.note(f"Warning: it is cancelled already. {job.message}")
    if (spec.sweep and not job.sweep_id) or (spec.after and not job.spec.HasField("after")):
        output.note(
            f"Warning: job {job.id} is queued without the file's `sweep` or `after`. The request "
            "id was used before."
        )
    if job.sweep_id:
        sweeping.submitted(client, job, follow=follow, local=local, as_json=as_json)
    else:
        sending.finish(client, job, follow=follow, local=local, as_json=as_json)


def _show_dry_run(spec: JobSpec, as_json: bool) -> None:
    jobs = list(spec.jobs())
    # Packing reads every file, and so finds an unreadable one.
    with open(os.devnull, "wb") as nowhere:
        listing = staging.pack(spec, nowhere, Progress())
    # A job file can be checked where its secrets are not, as in CI.
    if unset := ", ".join(name for name in spec.secrets if name not in os.environ):
        output.note(f"Warning: a real submit needs {unset} in the environment.")
    if as_json:
        output.json_document({**spec.to_dict(), "snapshot": render_snapshot.document(listing)})
    else:
        text = yaml.safe_dump(spec.to_dict(), sort_keys=False, allow_unicode=True, width=math.inf)
        output.show(text.splitlines())
        output.note("\n".join(render_snapshot.lines(listing)))
    if spec.sweep:
        output.note("\n".join(render_sweeps.expansion(spec.sweep, jobs)))
