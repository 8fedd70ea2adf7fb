"""What a spec asks of the core."""

from yarn_gpu.spec import JobSpec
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
        ),
        queue=spec.queue,
        can_save=spec.checkpoint is not None,
    )


def kept_workers(job: Job, before: JobSpec, after: JobSpec) -> int | None:
    """The size that a resumed job keeps, since its checkpoint may suit no other."""
    unchanged = (before.workers, before.min_workers) == (after.workers, after.min_workers)
    return job.workers if unchanged and job.min_workers is None else None
