"""From a spec to what a submit or a resume sends: its snapshot, its runtime and its secrets."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from yarn_gpu.bundles import snapshot
from yarn_gpu.bundles.environment import layout
from yarn_gpu.client import discovery, scopes
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol import passed_variables
from yarn_gpu.spec import JobSpec, Runtime, load_spec, override_spec
from yarn_gpu.spec.command.checks import check_command
from yarn_gpu.spec.job_file import check_evaluated_params
from yarn_gpu.v1 import job_pb2, spec_pb2

if TYPE_CHECKING:
    from yarn_gpu.client.blocking import Client, Overrides
    from yarn_gpu.client.environment_source import Reporter
    from yarn_gpu.client.shipping import Shipment

# Setting one of these, even to what it was, takes the environment afresh.
_ENVIRONMENT_KEYS = {
    "runtime",
    *(f"runtime.{key}" for key in ("venv", "conda", "requirements", "python")),
}
_LINKS_NAMED = 10


@dataclass(frozen=True)
class Staged:
    """A job whose files the scheduler has."""

    spec: spec_pb2.JobSpec
    snapshot_id: str
    secrets: Mapping[str, str] = field(repr=False)
    local_env: Mapping[str, str] = field(default_factory=dict)


def resolve(job: JobSpec | str | os.PathLike[str], overrides: "Overrides") -> JobSpec:
    """A spec's relative paths start at the current folder, as a file's do at its own."""
    if isinstance(job, JobSpec):
        return override_spec(job, [f"workdir={job.workdir}", *_as_flags(overrides)])
    if not isinstance(job, str | os.PathLike):
        raise BadInputError(f"Submit a JobSpec or a job file's path, not a {type(job).__name__}.")
    return load_spec(job, _as_flags(overrides))


def stage(client: "Client", spec: JobSpec, secrets: Mapping[str, str] | None = None) -> Staged:
    """All that can be checked here is, before a scheduler is started or sent anything."""
    runtime = shipment(spec, client.reporter)
    values = _secrets(spec, secrets)
    if unset := [name for name in spec.secrets if name not in values]:
        raise BadInputError(
            f"secrets: the environment has no {', '.join(unset)}. Export it and submit again.",
            reason="SECRET_MISSING",
        )
    client.check_may_submit()
    is_here = client.location.kind is not discovery.Kind.CLUSTER
    local_env = _sendable(_local_env(spec)) if is_here else {}
    with tempfile.TemporaryFile() as archive:
        pack(spec, archive, client.reporter)
        client.start_scheduler()
        if runtime:
            spec = runtime.send(client)
        return Staged(spec.to_proto(), client.upload_snapshot(archive), values, local_env)


def restage(
    client: "Client",
    job: job_pb2.Job,
    overrides: "Overrides",
    secrets: Mapping[str, str] | None,
    *,
    update_code: bool,
) -> Staged:
    old, flags = JobSpec.from_proto(job.spec), _as_flags(overrides)
    keys = {each.partition("=")[0].strip() for each in flags}
    if job.attempts and "workers" in keys:
        # So that a job that started smaller can be given the very number that it first asked for.
        flags = ["min_workers=null", *flags]
    spec, snapshot_id = override_spec(old, flags), ""
    values = _secrets(spec, secrets)
    runtime = shipment(spec, client.reporter, None if keys & _ENVIRONMENT_KEYS else old.runtime)
    if update_code:
        if not os.path.isdir(spec.workdir):
            raise BadInputError(
                f"{spec.workdir} is not here. Name the code with --set workdir=PATH."
            )
        with tempfile.TemporaryFile() as archive:
            pack(spec, archive, client.reporter)
            snapshot_id = client.upload_snapshot(archive)
    elif spec.workdir != old.workdir:
        raise BadInputError("A new workdir has no effect without --update-code. Add that.")
    elif spec.include != old.include:
        raise BadInputError("A new `include` has no effect without --update-code. Add that.")
    if runtime:
        spec = runtime.send(client)
    return Staged(spec.to_proto(), snapshot_id, values)


def shipment(spec: JobSpec, reporter: "Reporter", kept: Runtime | None = None) -> "Shipment | None":
    if spec.runtime is None:
        return None
    from yarn_gpu.client.shipping import Shipment

    return Shipment(spec, kept, reporter)


def pack(spec: JobSpec, out: BinaryIO, reporter: "Reporter") -> snapshot.Listing:
    # The scheduler checks the command too, but it cannot read the scripts that the command runs.
    check_command(next(spec.jobs()), Path(spec.workdir))
    check_evaluated_params(spec)
    runtime = spec.runtime
    source = runtime.local_source if runtime and not runtime.requirements else None
    leave_out = [source] if source else []
    listing = snapshot.pack(
        Path(spec.workdir),
        out,
        include=spec.include,
        templates=spec.templates,
        leave_out=leave_out,
        on_entry=scopes.check,
    )
    if links := [f"{name} -> {target}" for name, target in sorted(listing.outside_links.items())]:
        more = f" and {len(links) - _LINKS_NAMED:,} more" if len(links) > _LINKS_NAMED else ""
        reporter.say(
            "These links are shipped without their content, so the job sees whatever its nodes "
            f"have there: {', '.join(links[:_LINKS_NAMED])}{more}"
        )
    return listing


def _local_env(spec: JobSpec) -> dict[str, str]:
    """For a job on this machine, whose worker moves paths in the workdir to the snapshot."""
    env = passed_variables.for_job()
    python = shutil.which("python", path=env["PATH"])
    if python and not (spec.runtime and spec.runtime.kind):
        # An editable install would otherwise import the code as it is when the job starts.
        folders = layout.import_folders(Path(python).parent.parent)
        if own := [folder for folder in folders if Path(folder).is_relative_to(spec.workdir)]:
            env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), *own]))
    return env


def _sendable(variables: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in variables.items():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadInputError(
                f"The value of {name} is not UTF-8, so it cannot be sent."
            ) from None
    return variables


def _secrets(spec: JobSpec, given: Mapping[str, str] | None) -> Mapping[str, str]:
    """Those of the spec's that have a value, given or in the environment."""
    if unknown := sorted(set(given or ()) - set(spec.secrets)):
        raise BadInputError(f"secrets: the job does not list {', '.join(unknown)}. Add it there.")
    if wrong := [name for name, value in (given or {}).items() if not isinstance(value, str)]:
        raise BadInputError(f"secrets: the value of {', '.join(wrong)} must be text.")
    known = {**os.environ, **(given or {})}
    return _sendable({name: known[name] for name in spec.secrets if name in known})


def _as_flags(overrides: "Overrides") -> Sequence[str]:
    """As `--set` takes them."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return overrides
    return [f"{key}={_as_text(value)}" for key, value in overrides.items()]


def _as_text(value: object) -> str:
    if value is None or isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, default=_as_text, ensure_ascii=False)
    return value.id if isinstance(value, job_pb2.Job) else str(value)
