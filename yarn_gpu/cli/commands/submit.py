import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click
import yaml
from msgspec.structs import replace

from yarn_gpu.base import output
from yarn_gpu.cli import following, options, sweeping
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.progress import Progress
from yarn_gpu.cli.render import explanation
from yarn_gpu.cli.render import snapshot as render_snapshot
from yarn_gpu.cli.render import sweeps as render_sweeps
from yarn_gpu.client import Client, discovery, personal, staging
from yarn_gpu.errors import BadInputError, UnreachableError, YarnGpuError
from yarn_gpu.spec import JobSpec, load_spec

if TYPE_CHECKING:
    from yarn_gpu.client.shipping import Shipment

_PREVIEW_TIMEOUT_S = 2.0
_RUNTIME_TIMEOUT_S = 10.0
_UNKNOWN = "Cannot say where or when it would start."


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
@with_invocation
def command(
    cli: Invocation,
    file: Path,
    overrides: tuple[str, ...],
    origin: str | None,
    follow: bool,
    dry_run: bool,
    request_id: str | None,
    device: str | None,
) -> None:
    """Queue the job or the sweep in FILE and print its id."""
    spec = load_spec(file, overrides)
    if dry_run:
        shipment = staging.shipment(spec, Progress())
        _show_dry_run(cli, spec)
        for line in _preview(spec, shipment, local=cli.local):
            cli.note(line)
        for flag, value in (("--from", origin), ("--device", device)):
            if value:
                cli.note(f"Warning: a dry run neither checks {flag} nor allows for it.")
        return
    staged = staging.stage(cli.client, spec, device=device)
    job = cli.client.submit_message(**staged, request_id=request_id, origin=origin or "")
    if job.reason == "AFTER_UNMET":
        cli.note(f"Warning: it is cancelled already. {job.message}")
    if job.sweep_id:
        sweeping.report_queued(cli, job, follow=follow)
    else:
        following.report_queued(cli, job, follow=follow)


def _show_dry_run(cli: Invocation, spec: JobSpec) -> None:
    jobs = list(spec.jobs())
    # Packing reads every file, and so finds an unreadable one.
    with open(os.devnull, "wb") as nowhere:
        listing = staging.pack(spec, nowhere, Progress())
    # A job file can be checked where its secrets are not, as in CI.
    if unset := ", ".join(name for name in spec.secrets if name not in os.environ):
        cli.note(f"Warning: a real submit needs {unset} in the environment.")
    if cli.as_json:
        output.json_document({**spec.to_dict(), "snapshot": render_snapshot.document(listing)})
    else:
        text = yaml.safe_dump(spec.to_dict(), sort_keys=False, allow_unicode=True, width=math.inf)
        output.show(text.splitlines())
        cli.note("\n".join(render_snapshot.lines(listing)))
    if spec.sweep:
        cli.note("\n".join(render_sweeps.expansion(spec.sweep, jobs)))


def _preview(spec: JobSpec, shipment: "Shipment | None", *, local: bool) -> list[str]:
    """Ask a running scheduler what it would do. The spec is valid, so a refusal is a warning."""
    try:
        location = discovery.locate(local=local)
        endpoint = location.endpoint or personal.running(discovery.personal_folder())
    except BadInputError as error:
        return [f"{_UNKNOWN} {error}"]
    # On a Hadoop host, a submit would not go to the personal scheduler unasked.
    if not endpoint or not (location.endpoint or local or not discovery.hadoop_config()):
        return []
    try:
        with Client(endpoint) as client:
            # The runtime is left out, because it is not uploaded and does not affect placement.
            bare = replace(spec, runtime=None).to_proto()
            lines = explanation.of_spec(client.dry_run(bare, timeout_s=_PREVIEW_TIMEOUT_S))
            if shipment:
                shipment.check(client, _RUNTIME_TIMEOUT_S)
            return lines
    except UnreachableError as error:
        return [f"{_UNKNOWN} {error}"]
    except YarnGpuError as error:
        return [f"Warning: the scheduler would refuse it. {error}"]
