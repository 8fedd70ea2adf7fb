"""Turns a spec into groups for the core, within the GPUs that its submitter allows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from yarn_gpu.base.units import counted, format_size
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.gpu.device_lists import (
    CUDA_VARIABLE,
    DEVICES_VARIABLE,
    is_mig_instance,
    named_devices,
    visible_devices,
)
from yarn_gpu.spec import JobSpec
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.gangs import Constraints, Group
from yarn_gpu_scheduler.core.model.jobs import Gpu, Job
from yarn_gpu_scheduler.core.model.messages import smaller_gang
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.engine.engine import Engine


class Sized(NamedTuple):
    """A job's groups as the cluster can give them. `JobRequest` explains the last two fields."""

    groups: tuple[Group, ...]
    warnings: tuple[str, ...]
    devices: tuple[str, ...] | None
    narrowed_from: tuple[str, ...] | None


def size_job(
    engine: Engine, spec: JobSpec, fixed_workers: int | None, devices: tuple[str, ...] | None
) -> Sized:
    """Make a group for each role, or raise if the job could never run."""
    roles = {name: spec.for_role(name) for name in spec.role_names()}
    wanted = requests_for(roles, fixed_workers)
    fitted = within_devices(wanted, devices, engine.node_reports.values())
    sizes, warnings = engine.size(*fitted.asked)
    groups = tuple(
        Group(
            asked.workers,
            size,
            roles[asked.role].ranks_for(size.gpus),
            asked.constraints,
            asked.min_workers,
            asked.role,
            spec.is_helper(asked.role),
        )
        for asked, size in zip(fitted.asked, sizes, strict=True)
    )
    warnings += fitted.warnings
    if not spec.roles and groups[0].workers < spec.workers:
        warnings += (smaller_gang(groups[0].workers, spec.workers),)
    return Sized(groups, warnings, fitted.devices, fitted.narrowed_from)


def requests_for(roles: Mapping[str, JobSpec], fixed_workers: int | None) -> list[SizeRequest]:
    """Return what each role asks for, given its own spec."""
    all_gpus = sum(spec.resources.gpus * (fixed_workers or spec.workers) for spec in roles.values())
    return [
        SizeRequest(
            workers=fixed_workers or spec.workers,
            min_workers=None if fixed_workers else spec.min_workers,
            gpus=spec.resources.gpus,
            min_gpus=spec.resources.min_gpus,
            cpus=spec.resources.cpus,
            memory_mib=spec.resources.memory_mib,
            constraints=Constraints(
                gpu_model=(spec.resources.gpu_model or "").strip(),
                min_gpu_memory_mib=spec.resources.min_gpu_memory_mib or 0,
                label=spec.node_label or "",
                avoid=spec.avoid_nodes,
                whole_gpus=spec.resources.gpus > 0 and all_gpus > 1,
            ),
            queue=spec.queue,
            can_save=spec.checkpoint is not None,
            role=name,
        )
        for name, spec in roles.items()
    ]


def kept_workers(job: Job, before: JobSpec, after: JobSpec) -> int | None:
    """Return the worker count that a resumed job must keep, as its checkpoint may suit no other."""
    if before.roles or after.roles:
        return None
    unchanged = (before.workers, before.min_workers) == (after.workers, after.min_workers)
    is_fixed = job.status.usable_workers or not job.request.groups[0].min_workers
    return job.workers if unchanged and is_fixed and not (before.elastic or after.elastic) else None


def allowed_devices(
    local_env: Mapping[str, str], nodes: Collection[NodeReport]
) -> tuple[str, ...] | None:
    """Return the UUIDs of the GPUs that the submitter allows, or None if any will do."""
    uuids = next(iter(nodes)).devices if len(nodes) == 1 else None
    if DEVICES_VARIABLE in local_env:
        if uuids is None:
            raise BadInputError(
                "--device names GPUs of one machine, and this scheduler runs a cluster, where a "
                "job asks for a number of GPUs. Leave it out, or add --local to run here.",
                reason="NOT_LOCAL",
            )
        allowed = named_devices(local_env[DEVICES_VARIABLE], uuids)
    elif uuids and CUDA_VARIABLE in local_env:
        allowed = visible_devices(local_env[CUDA_VARIABLE], uuids)
    else:
        return None
    return None if set(allowed) >= set(filter(None, uuids)) else allowed


def without_devices(local_env: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in local_env.items() if k not in (CUDA_VARIABLE, DEVICES_VARIABLE)}


class Fitted(NamedTuple):
    """Requests that fit the devices that the job may use. The last two fields are as in `Sized`."""

    asked: Sequence[SizeRequest]
    warnings: tuple[str, ...] = ()
    devices: tuple[str, ...] | None = None
    narrowed_from: tuple[str, ...] | None = None


def within_devices(
    asked: Sequence[SizeRequest], devices: tuple[str, ...] | None, nodes: Collection[NodeReport]
) -> Fitted:
    """Fit the requests to the devices that their submitter allows. None allows any."""
    gpus = [gpu for node in nodes for gpu in node.gpus]
    wanted = [each.constraints for each in asked if each.gpus]
    if wanted and any(is_mig_instance(gpu.uuid) for gpu in gpus):
        allowed = [gpu for gpu in gpus if devices is None or gpu.uuid in devices]
        if allowed and any(each.whole_gpus or each.names_gpus for each in wanted):
            return _among_instances(asked, wanted, allowed)
    if devices is None:
        return Fitted(asked)
    limit = f"--device or {CUDA_VARIABLE} left it {counted(len(devices), 'GPU')} at submit"
    advice = "Ask for fewer, or submit it with more."
    return Fitted(*_shrunk(asked, len(devices), limit, advice), devices)


def _among_instances(
    asked: Sequence[SizeRequest], wanted: Sequence[Constraints], allowed: list[Gpu]
) -> Fitted:
    """On a machine with MIG, whose devices differ, limit the job to those that it can use."""
    suitable = tuple(
        gpu.uuid
        for gpu in allowed
        if all(each.accepts(gpu.model, gpu.memory_mib) for each in wanted)
    )
    if not suitable:
        kinds = sorted({f"{gpu.model} with {format_size(gpu.memory_mib)}" for gpu in allowed})
        raise YarnGpuError(
            f"This job can never run: it accepts none of the GPUs here: {', '.join(kinds)}. "
            "Change resources.gpu_model or resources.min_gpu_memory.",
            reason="NEVER_FITS",
        )
    whole = tuple(uuid for uuid in suitable if not is_mig_instance(uuid))
    limit = (
        f"it can use either {counted(len(whole), 'whole GPU')} or one MIG instance, since CUDA "
        "and NCCL cannot join instances"
    )
    asked, warnings = _shrunk(asked, max(1, len(whole)), limit, "Ask for fewer.")
    devices = whole if _gpus_of(asked) > 1 else suitable
    on_any_gpus = [
        replace(
            each,
            constraints=replace(
                each.constraints, gpu_model="", min_gpu_memory_mib=0, whole_gpus=False
            ),
        )
        for each in asked
    ]
    return Fitted(on_any_gpus, warnings, devices, tuple(gpu.uuid for gpu in allowed))


def _shrunk(
    asked: Sequence[SizeRequest], count: int, limit: str, advice: str
) -> tuple[Sequence[SizeRequest], tuple[str, ...]]:
    """Shrink the requests, as far as they allow, to `count` GPUs. Return them with warnings."""
    smaller = list(asked)
    # Only a job without roles has `min_workers`, and it has just one request.
    if (first := asked[0]).min_workers and _gpus_of(asked) > count:
        smaller[0] = replace(first, workers=max(first.min_workers, count // first.gpus))
    needed = _gpus_of(smaller)
    while _gpus_of(smaller) > count:
        can_shrink = [r for r in smaller if r.min_gpus is not None and r.gpus > r.min_gpus]
        if not can_shrink:
            raise YarnGpuError(
                f"This job can never run: it needs {counted(needed, 'GPU')}, but {limit}. {advice}",
                reason="NEVER_FITS",
            )
        largest = max(can_shrink, key=lambda request: request.gpus)
        smaller[smaller.index(largest)] = replace(largest, gpus=largest.gpus - 1)
    warnings = tuple(
        f"Each worker{f' of role {got.role}' if got.role else ''} gets "
        f"{counted(got.gpus, 'GPU')}, not the {wanted.gpus} asked for: {limit}."
        for wanted, got in zip(asked, smaller, strict=True)
        if got.gpus < wanted.gpus
    )
    return smaller, warnings


def _gpus_of(requests: Sequence[SizeRequest]) -> int:
    return sum(each.gpus * each.workers for each in requests)
