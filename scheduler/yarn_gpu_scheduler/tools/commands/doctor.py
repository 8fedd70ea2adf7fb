import os
from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.client import Client, discovery
from yarn_gpu.errors import BadInputError, UnreachableError
from yarn_gpu.protocol.rpc.endpoint import read_endpoint


@click.command("doctor")
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The scheduler's configuration, to check it too. Run this as the scheduler's account.",
)
@click.option("--test-gang", is_flag=True, help="Also run short jobs on the idle GPUs.")
@click.option(
    "--queue", metavar="NAME", callback=options.text, help="The test gang's queue, if not default."
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="The test gang's runtime or env, such as runtime.venv=FOLDER. Repeatable.",
)
@options.as_json
def command(
    config_path: Path | None,
    test_gang: bool,
    queue: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check a cluster for what would keep jobs from running, and say how to fix it."""
    if (queue or overrides) and not test_gang:
        flag = "--queue" if queue else "--set"
        raise click.UsageError(f"{flag} is the test gang's, so add --test-gang.")
    from yarn_gpu_scheduler.config.loading import load_config
    from yarn_gpu_scheduler.tools import sandbox
    from yarn_gpu_scheduler.tools.doctor import examination, gang, render

    gang_spec = gang.base_spec(queue or "default", overrides) if test_gang else None
    before_it_runs = config_path is not None and not test_gang
    variables = {}
    if config_path is None and (own := _location()) and own.kind is discovery.Kind.SANDBOX:
        config_path = discovery.sandbox_folder() / "scheduler.yaml"
        if load_config(config_path).backend == "yarn":
            variables = sandbox.environment(discovery.sandbox_folder())
    config = load_config(config_path) if config_path else None

    def connect() -> Client:
        if config is None:
            return connection.connect(local=False)
        return _client_of(Path(config.state_dir), submits=test_gang)

    findings = examination.examine_hadoop(config, config_path, variables)
    findings += examination.examine_database(config)
    report = examination.examine_scheduler(
        connect,
        must_run=not before_it_runs,
        gang_spec=gang_spec,
        progress=output.note,
    )
    report = examination.combined(findings, report)
    if as_json:
        output.json_document(render.plain(report))
    else:
        output.show(render.text(report))
    raise click.exceptions.Exit(0 if render.passed(report) else 1)


def _client_of(state_dir: Path, *, submits: bool) -> Client:
    """Connect as the caller if their client is set up for that scheduler, else as its operator."""
    if not os.path.exists(path := state_dir / "client.yaml"):
        raise UnreachableError(f"No scheduler has written {path}.")
    endpoint = read_endpoint(path)
    own = _location()
    theirs = own.endpoint if own else None
    # Only a job needs the caller's ticket, which the scheduler's own account lacks.
    if theirs and theirs.address == endpoint.address and (theirs.token or submits):
        return connection.connect(local=False)
    return Client(endpoint)


def _location() -> discovery.Location | None:
    """Find the caller's scheduler, or return None if their client is set up wrongly."""
    try:
        return discovery.locate()
    except BadInputError:
        return None
