"""A sweep's jobs: making them from one spec, and ranking them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from yarn_gpu.base.units import counted
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.references import sweep_id_from
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.command.checks import check_command
from yarn_gpu.spec.command.evaluation import check_params
from yarn_gpu.v1.api_pb2 import SubmitJobRequest
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.jobs import Job, State, Sweep
from yarn_gpu_scheduler.engine.engine import Engine

# A sweep's specs are written in one commit, which holds up everything else.
_MAX_SWEEP_MIB = 32
# A sweep has the state of the first row that any of its jobs is in.
_STATES = {
    State.RUNNING: (State.STARTING, State.RUNNING, State.STOPPING),
    State.PENDING: (State.PENDING,),
    State.SUSPENDED: (State.SUSPENDED,),
    State.FAILED: (State.FAILED,),
    State.CANCELLED: (State.CANCELLED,),
    State.SUCCEEDED: (State.SUCCEEDED,),
}


def first_of(spec: JobSpec, request: SubmitJobRequest) -> JobSpec:
    """Check every job of a spec, and return the first one's spec. This blocks."""
    if sweep := spec.sweep:
        swept = sum(len(name + value) for point in sweep.points() for name, value in point.items())
        shared = request.ByteSize() - request.spec.sweep.ByteSize()
        if sweep.size * shared + swept > _MAX_SWEEP_MIB << 20:
            raise BadInputError(
                f"sweep: the specs of its {sweep.size} jobs come to over {_MAX_SWEEP_MIB} MiB. "
                "Move long text to files, or split the sweep."
            )
    for job in spec.jobs():
        check_command(job)
    check_params(spec)
    return next(spec.jobs())


def expand(spec: JobSpec, job: Job, task: Task, ids: Sequence[str]) -> list[tuple[Job, Task]]:
    """Make all of a sweep's jobs as copies of the first, since only their params differ."""
    if not spec.sweep:
        return [(job, task)]
    best = spec.sweep.best or (spec.checkpoint.best if spec.checkpoint else None)
    ranking = (best.metric, best.direction) if best else ()
    sweep = Sweep(sweep_id_from(job.id), spec.name, len(ids), spec.sweep.max_running, *ranking)
    job_root, made = task.folder.removesuffix(job.id), []
    for index, (job_id, point) in enumerate(zip(ids, spec.sweep.points(), strict=True)):
        own = Task()
        own.CopyFrom(task)
        own.job_id, own.folder = job_id, job_root + job_id
        if task.snapshot_id:
            own.sweep_snapshot_id, own.sweep_folder = task.snapshot_id, job_root + sweep.id
        own.spec.ClearField("params")
        own.spec.params.update(spec.params | point)
        number = job.number + index
        made.append((replace(job.copy(), id=job_id, number=number, sweep=sweep), own))
    return made


def jobs_of(engine: Engine, sweep_id: str) -> list[Job]:
    """Return a sweep's jobs in the order of their numbers."""
    return [engine.job(job_id) for job_id in engine.sweep_jobs(sweep_id)]


def state_of(counts: Counter[State]) -> State:
    return next(state for state, among in _STATES.items() if any(counts[each] for each in among))


def tally(sweep: Sweep, counts: Counter[State]) -> str:
    """Say how many of the sweep's jobs are in each state."""
    parts = [f"{counts[each]} {each.lower()}" for each in State if counts[each]]
    if sweep.size > counts.total():
        parts.append(f"{sweep.size - counts.total()} deleted or pruned")
    return f"{counted(sweep.size, 'job')}: {', '.join(parts)}."


def value_of(job: Job, metric: str) -> float | None:
    """Return the job's last value of a metric, or None if it has no finite one."""
    return job.status.progress.metrics.get(metric) if job.status.progress and metric else None


def ranked(jobs: Iterable[Job], metric: str, direction: str) -> list[Job]:
    """Sort jobs with the best first. Failed and cancelled jobs come after the others."""

    def key(job: Job) -> tuple[int, float, int]:
        if (value := value_of(job, metric)) is None:
            return 2, 0, job.number
        cut_short = job.state in (State.FAILED, State.CANCELLED)
        return int(cut_short), -value if direction == "max" else value, job.number

    return sorted(jobs, key=key)
