"""Turns a spec into a request for the core, within the GPUs that its submitter allows."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from yarn_gpu.base.units import counted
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
from yarn_gpu_scheduler.core.model.jobs import Constraints, Job
from yarn_gpu_scheduler.core.model.queries import SizeRequest


def request_for(spec: JobSpec, fixed_workers: int | None) -> SizeRequest:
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


def kept_workers(job: Job, before: JobSpec, after: JobSpec) -> int | None:
    """Return the worker count that a resumed job must keep, as its checkpoint may suit no other."""
    unchanged = (before.workers, before.min_workers) == (after.workers, after.min_workers)
    return job.workers if unchanged and job.min_workers is None else None


def allowed_devices(
    local_env: Mapping[str, str], nodes: Collection[NodeReport]
) -> tuple[str, ...] | None:
    """Return the UUIDs of the GPUs that the submitter allows, or None if any will do."""
    uuids = _machines_devices(nodes)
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


def within_devices(
    asked: SizeRequest, devices: tuple[str, ...] | None, nodes: Collection[NodeReport]
) -> tuple[SizeRequest, tuple[str, ...] | None, tuple[str, ...]]:
    """Fit the request to the devices that it may use. Return it, those devices and warnings."""
    usable = devices if devices is not None else tuple(filter(None, _machines_devices(nodes) or ()))
    whole = tuple(uuid for uuid in usable if not is_mig_instance(uuid))
    if asked.constraints.whole_gpus and (devices is not None or whole != usable):
        # The list of devices keeps the job off the instances, so the machine itself suits it.
        asked = replace(asked, constraints=replace(asked.constraints, whole_gpus=False))
        if whole != usable:
            limit = (
                f"it can use either {counted(len(whole), 'whole GPU')} or one MIG instance, "
                "since CUDA and NCCL cannot join instances"
            )
            asked, warnings = _shrunk(asked, max(1, len(whole)), limit, "Ask for fewer.")
            return asked, whole or devices, warnings
    if devices is None:
        return asked, None, ()
    limit = f"--device or {CUDA_VARIABLE} left it {counted(len(devices), 'GPU')} at submit"
    asked, warnings = _shrunk(asked, len(devices), limit, "Ask for fewer, or submit it with more.")
    return asked, devices, warnings


def _machines_devices(nodes: Collection[NodeReport]) -> tuple[str, ...] | None:
    """Return the UUID at each index if the scheduler runs on one machine, and otherwise None."""
    return next(iter(nodes)).devices if len(nodes) == 1 else None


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
