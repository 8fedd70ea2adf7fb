"""Prepares a submit or a resume: uploads the snapshot and the runtime, and reads the secrets."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypedDict

from yarn_gpu.base.units import some
from yarn_gpu.bundles import snapshot
from yarn_gpu.bundles.environment import layout
from yarn_gpu.client import discovery, scopes
from yarn_gpu.client.reporting import Reporter
from yarn_gpu.errors import BadInputError
from yarn_gpu.gpu.device_lists import DEVICES_VARIABLE
from yarn_gpu.protocol import passed_variables
from yarn_gpu.spec import JobSpec, Runtime, load_spec
from yarn_gpu.spec.command.checks import check_command
from yarn_gpu.spec.job_file import RUNTIME_PATHS, check_evaluated_params, override_spec
from yarn_gpu.v1 import api_pb2, job_pb2, spec_pb2

if TYPE_CHECKING:
    from yarn_gpu.client.client import Client
    from yarn_gpu.client.shipping import Shipment

# Setting one of these keys on resume, even to its old value, packs the environment again.
_ENVIRONMENT_KEYS = {"runtime", *RUNTIME_PATHS}
_LINKS_NAMED = 10


# A mapping such as {"params.lr": 0.1}, or a list as `--set` takes it: ["params.lr=0.1"].
Overrides = Mapping[str, object] | Sequence[str]


class Staged(TypedDict):
    """The arguments of `Client.submit_message` for a job whose files have been uploaded."""

    spec: spec_pb2.JobSpec
    snapshot_id: str
    secrets: Mapping[str, str]
    local_env: dict[str, str]


def resolve(job: JobSpec | str | os.PathLike[str], overrides: Overrides) -> JobSpec:
    """Return the spec with overrides applied. A JobSpec's paths start at the current folder."""
    if isinstance(job, JobSpec):
        return override_spec(job, [f"workdir={job.workdir}", *_as_flags(overrides)])
    if not isinstance(job, str | os.PathLike):
        raise BadInputError(f"Submit a JobSpec or a job file's path, not a {type(job).__name__}.")
    return load_spec(job, _as_flags(overrides))


def stage(
    client: "Client",
    spec: JobSpec,
    secrets: Mapping[str, str] | None = None,
    *,
    device: str | None = None,
) -> Staged:
    """Upload a job's files. Every local check runs before a scheduler is started or called."""
    runtime = shipment(spec, client.reporter)
    values = _secrets(spec, secrets)
    if unset := [name for name in spec.secrets if name not in values]:
        raise BadInputError(
            f"secrets: the environment has no {', '.join(unset)}. Export it and submit again.",
            reason="SECRET_MISSING",
        )
    client.check_may_submit()
    is_here = client.location.kind is not discovery.Kind.CLUSTER
    local_env = dict(_sendable(_local_env(spec))) if is_here else {}
    if device:
        local_env[DEVICES_VARIABLE] = device
    with tempfile.TemporaryFile() as archive:
        pack(spec, archive, client.reporter)
        client.start_scheduler()
        if runtime:
            spec = runtime.send(client)
        snapshot_id = client.upload_snapshot(archive)
    return Staged(
        spec=spec.to_proto(), snapshot_id=snapshot_id, secrets=values, local_env=local_env
    )


def restage(
    client: "Client",
    job: job_pb2.Job,
    overrides: Overrides,
    secrets: Mapping[str, str] | None,
    *,
    update_code: bool,
) -> api_pb2.ResumeJobRequest:
    """Apply the overrides to a job, upload what has changed, and return the request to send."""
    old, flags = JobSpec.from_proto(job.spec), _as_flags(overrides)
    keys = {each.partition("=")[0].strip() for each in flags}
    if job.attempts and "workers" in keys and not old.elastic:
        # This lets a job that started with fewer workers get the number that it first asked for.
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
    return api_pb2.ResumeJobRequest(
        job_id=job.id, spec=spec.to_proto(), snapshot_id=snapshot_id, secrets=values
    )


def update_request(job: job_pb2.Job, overrides: Overrides) -> api_pb2.UpdateJobRequest:
    """Name only the keys that are set, so that two updates at once do not undo each other."""
    flags = _as_flags(overrides)
    spec = override_spec(JobSpec.from_proto(job.spec), flags)
    request = api_pb2.UpdateJobRequest(job_id=job.id, spec=spec.to_proto())
    request.update_mask.paths.extend(sorted({each.partition("=")[0].strip() for each in flags}))
    return request


def shipment(spec: JobSpec, reporter: Reporter, kept: Runtime | None = None) -> "Shipment | None":
    if spec.runtime is None:
        return None
    # Imported here because it is slow to import, and only a job with a runtime needs it.
    from yarn_gpu.client.shipping import Shipment

    return Shipment(spec, kept, reporter)


def pack(spec: JobSpec, out: BinaryIO, reporter: Reporter) -> snapshot.Listing:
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
        reporter.say(
            "These links are shipped without their content, so the job sees whatever its nodes "
            f"have there: {some(links, _LINKS_NAMED)}"
        )
    return listing


def _local_env(spec: JobSpec) -> dict[str, str]:
    """Return the variables for a job on this machine. Its worker points them at the snapshot."""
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
    """Return the spec's secrets that have a value, either given or in the environment."""
    if unknown := sorted(set(given or ()) - set(spec.secrets)):
        raise BadInputError(f"secrets: the job does not list {', '.join(unknown)}. Add it there.")
    if wrong := [name for name, value in (given or {}).items() if not isinstance(value, str)]:
        raise BadInputError(f"secrets: the value of {', '.join(wrong)} must be text.")
    known = {**os.environ, **(given or {})}
    return _sendable({name: known[name] for name in spec.secrets if name in known})


def _as_flags(overrides: Overrides) -> Sequence[str]:
    """Return the overrides in the form that `--set` takes."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return overrides
    return [f"{key}={_as_text(value)}" for key, value in overrides.items()]


def _as_text(value: object) -> str:
    if value is None or isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, default=_as_text, ensure_ascii=False)
    return value.id if isinstance(value, job_pb2.Job) else str(value)
