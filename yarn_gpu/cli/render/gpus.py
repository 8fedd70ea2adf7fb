"""The use of a running job's GPUs as text for people."""

from yarn_gpu.base.output import table
from yarn_gpu.base.units import counted, format_duration, format_size
from yarn_gpu.cli.render.workers import label
from yarn_gpu.v1.job_pb2 import GpuUse, Job

_ROWS = 16


def summary(job: Job) -> str:
    if not job.gpu_use:
        return ""
    busy = [use.busy_percent for use in job.gpu_use if use.HasField("busy_percent")]
    memory = [use.used_memory_mib for use in job.gpu_use if use.HasField("used_memory_mib")]
    parts = [f"{sum(busy) // len(busy)}% busy"] if busy else []
    parts += [f"at most {format_size(max(memory))} in use on one"] if memory else []
    if unknown := len(job.gpu_use) - len(busy):
        parts.append(f"load unavailable for {counted(unknown, 'GPU')}")
    return ", ".join(parts)


def idleness(job: Job) -> str:
    if not (idle_s := [use.idle_for.seconds for use in job.gpu_use if use.HasField("idle_for")]):
        return ""
    if (held := len(job.gpu_use)) == 1:
        subject = "Its GPU has"
    else:
        subject = f"{len(idle_s)} of its {held} GPUs {'has' if len(idle_s) == 1 else 'have'}"
    return (
        f"{subject} been held but idle for {format_duration(min(idle_s))}. "
        f"`yarn-gpu stacks {job.id}` shows what the ranks are doing."
    )


def each_gpu(job: Job) -> list[str]:
    """Return a table of the GPUs that have a reading. If there are many, show the least busy."""
    readings = {use.uuid: use for use in job.gpu_use if len(use.ListFields()) > 1}
    found = [
        (worker, index, gpu, readings[gpu.uuid])
        for worker in (job.attempts[-1].workers if job.attempts else ())
        for index, gpu in enumerate(worker.gpus)
        if gpu.uuid in readings
    ]
    if not found:
        return []
    more = []
    if len(found) > _ROWS:
        more = [f"These are the least busy of {len(found)}. --json has all."]
        found.sort(key=lambda row: row[3].busy_percent if row[3].HasField("busy_percent") else 101)
    rows = [
        (label(worker.index, worker), worker.node, str(index), *_cells(use, gpu.memory_mib))
        for worker, index, gpu, use in found[:_ROWS]
    ]
    return ["", *table([("WORKER", "NODE", "GPU", "BUSY", "MEMORY", ""), *rows]), *more]


def _cells(use: GpuUse, total_mib: int) -> tuple[str, str, str]:
    memory = f"{use.used_memory_mib / 1024:.1f}"
    if total_mib:
        memory += f" of {total_mib / 1024:.1f}"
    return (
        f"{use.busy_percent}%" if use.HasField("busy_percent") else "-",
        f"{memory} GiB" if use.HasField("used_memory_mib") else "-",
        f"idle for {format_duration(use.idle_for.seconds)}" if use.HasField("idle_for") else "",
    )
