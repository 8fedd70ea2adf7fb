"""A job's workers, with their roles and sizes, as text for people."""

import shlex
from typing import Protocol

from yarn_gpu.base.output import table
from yarn_gpu.base.units import counted, format_size
from yarn_gpu.v1.job_pb2 import Job, Resources, WorkerGroup
from yarn_gpu.v1.spec_pb2 import JobSpec, Role


class _OfWorker(Protocol):
    """A worker, or a file or a line of the log that came from one."""

    role: str
    role_index: int


def label(number: int, of: _OfWorker) -> str:
    """Such as "3", or in a job with roles "3 (ps 0)"."""
    return f"{number} ({of.role} {of.role_index})" if of.role else str(number)


def total_gpus(job: Job) -> int:
    return sum(group.workers * group.resources.gpus for group in job.groups)


def summary(job: Job) -> str:
    spec, groups = job.spec, job.groups
    workers = sum(group.workers for group in groups)
    if spec.roles:
        gpus = counted(total_gpus(job), "GPU")
        return f"{workers} in {counted(len(groups), 'role')}, with {gpus} in all"
    asked = f" of the {spec.workers} asked for" if workers < spec.workers else ""
    if spec.HasField("elastic"):
        asked = f" (elastic, from {spec.min_workers} to {spec.workers})"
    return f"{workers}{asked}, each with {_size(groups[0])}"


def role_counts(job: Job) -> str:
    """Such as "chief:1,worker:4", which is one word for `awk`."""
    return ",".join(f"{group.role}:{group.workers}" for group in job.groups if group.role)


def role_table(job: Job) -> list[str]:
    if not job.spec.roles:
        return []
    commands = {role.name: command(role) or command(job.spec) for role in job.spec.roles}
    rows = [
        (
            f"{group.role} (helper)" if group.helper else group.role,
            str(group.workers),
            _size(group),
            " ".join(commands.get(group.role, "").split()),
        )
        for group in job.groups
    ]
    return ["", *table([("ROLE", "WORKERS", "EACH WITH", "COMMAND"), *rows])]


def command(of: JobSpec | Role) -> str:
    return of.shell or shlex.join(of.argv.words)


def resources(resources: Resources) -> str:
    gpus, cpus = counted(resources.gpus, "GPU"), counted(resources.cpus, "CPU")
    return f"{gpus}, {cpus}, {format_size(resources.memory_mib)}"


def _size(group: WorkerGroup) -> str:
    return f"{counted(group.ranks_per_worker, 'rank')}, {resources(group.resources)}"
