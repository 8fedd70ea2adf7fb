"""Turns a spec into a request for the core, within the GPUs that its submitter allows."""

from collections.abc import Collection, Mapping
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
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.core.model.resources import Resources


def request_for(spec: JobSpec, fixed_workers: int | None) -> SizeRequest:
    if spec.roles:
        raise BadInputError("roles: this scheduler cannot run a job with roles yet.")
    asked = spec.resources
    return SizeRequest(
        workers=fixed_workers or spec.workers,
        min_workers=None if fixed_workers else spec.min_workers,
        gpus=asked.gpus,
        min_gpus=asked.min_gpus,
        cpus=asked.cpus,
        memory_mib=asked.memory_mib,
        constraints=Constraints(
            gpu_model=(asked.gpu_model or "").strip(),
            min_gpu_memory_mib=asked.min_gpu_memory_mib or 0,
            label=spec.node_label or "",
            avoid=spec.avoid_nodes,
            whole_gpus=asked.gpus * (fixed_workers or spec.workers) > 1,
        ),
        queue=spec.queue,
        can_save=spec.checkpoint is not None,
    )


def group_of(asked: SizeRequest, size: Resources, spec: JobSpec) -> Group:
    ranks = spec.ranks_for(size.gpus)
    return Group(asked.workers, size, ranks, asked.constraints, asked.min_workers)


def kept_workers(job: Job, before: JobSpec, after: JobSpec) -> int | None:
    """Return the worker count that a resumed job must keep, as its checkpoint may suit no other."""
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
    """A request that fits the devices which it may use. `JobRequest` explains the two lists."""

    asked: SizeRequest
    warnings: tuple[str, ...] = ()
    devices: tuple[str, ...] | None = None
    narrowed_from: tuple[str, ...] | None = None


def within_devices(
    asked: SizeRequest, devices: tuple[str, ...] | None, nodes: Collection[NodeReport]
) -> Fitted:
    """Fit the request to the devices that its submitter allows. None allows any."""
    gpus = [gpu for node in nodes for gpu in node.gpus]
    if asked.gpus and any(is_mig_instance(gpu.uuid) for gpu in gpus):
        allowed = [gpu for gpu in gpus if devices is None or gpu.uuid in devices]
        if allowed and (asked.constraints.whole_gpus or asked.constraints.names_gpus):
            return _among_instances(asked, allowed)
    if devices is None:
        return Fitted(asked)
    limit = f"--device or {CUDA_VARIABLE} left it {counted(len(devices), 'GPU')} at submit"
    advice = "Ask for fewer, or submit it with more."
    return Fitted(*_shrunk(asked, len(devices), limit, advice), devices)


def _among_instances(asked: SizeRequest, allowed: list[Gpu]) -> Fitted:
    """On a machine with MIG, keep the job to the devices that suit it, since not all will."""
    wanted = asked.constraints
    suiting = tuple(gpu.uuid for gpu in allowed if wanted.accepts(gpu.model, gpu.memory_mib))
    if not suiting:
        kinds = sorted({f"{gpu.model} with {format_size(gpu.memory_mib)}" for gpu in allowed})
        raise YarnGpuError(
            f"This job can never run: it accepts none of the GPUs here: {', '.join(kinds)}. "
            "Change resources.gpu_model or resources.min_gpu_memory.",
            reason="NEVER_FITS",
        )
    whole = tuple(uuid for uuid in suiting if not is_mig_instance(uuid))
    limit = (
        f"it can use either {counted(len(whole), 'whole GPU')} or one MIG instance, since CUDA "
        "and NCCL cannot join instances"
    )
    asked, warnings = _shrunk(asked, max(1, len(whole)), limit, "Ask for fewer.")
    devices = whole if asked.gpus * asked.workers > 1 else suiting
    any_gpus = replace(wanted, gpu_model="", min_gpu_memory_mib=0, whole_gpus=False)
    uuids = tuple(gpu.uuid for gpu in allowed)
    return Fitted(replace(asked, constraints=any_gpus), warnings, devices, uuids)


def _shrunk(
    asked: SizeRequest, count: int, limit: str, advice: str
) -> tuple[SizeRequest, tuple[str, ...]]:
    """Shrink the request, as far as it allows, to `count` GPUs. Return it with warnings."""
    if asked.gpus * asked.workers <= count:
        return asked, ()
    workers = min(asked.workers, max(asked.min_workers or asked.workers, count // asked.gpus))
    gpus = min(asked.gpus, count // workers)
    if gpus < (asked.gpus if asked.min_gpus is None else asked.min_gpus):
        raise YarnGpuError(
            f"This job can never run: it needs {counted(asked.gpus * workers, 'GPU')}, but "
            f"{limit}. {advice}",
            reason="NEVER_FITS",
        )
    smaller = replace(asked, workers=workers, gpus=gpus)
    if gpus == asked.gpus:
        return smaller, ()
    warning = f"Each worker gets {counted(gpus, 'GPU')}, not the {asked.gpus} asked for: {limit}."
    return smaller, (warning,)
