"""The public API's calls on sweeps. The guard has checked the caller and resolved the id."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import Ranking
from yarn_gpu.spec.sweeps import MAX_SWEPT_CHARS, MAX_SWEPT_PARAMS
from yarn_gpu.spec.wire import from_proto, to_proto
from yarn_gpu.v1 import spec_pb2
from yarn_gpu.v1 import sweep_pb2 as pb
from yarn_gpu.v1.job_pb2 import JobState
from yarn_gpu.v1.sweep_pb2_grpc import SweepServiceServicer
from yarn_gpu_scheduler.core.model.events import SweepCancelled
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.sweeps import jobs_of, ranked, state_of, tally, value_of
from yarn_gpu_scheduler.notify.wording import warnings_about

# The params are cut to this total, so that any sweep fits in one message.
_PARAMS_CHARACTERS = 750_000


class SweepsApi(SweepServiceServicer):
    """Shows or cancels all the jobs of a sweep together."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetSweep(self, request: pb.GetSweepRequest, context: Any) -> pb.GetSweepResponse:
        best = from_proto(request.best, Ranking, "best") if request.HasField("best") else None
        return pb.GetSweepResponse(sweep=describe_sweep(self._engine, request.sweep_id, best))

    async def CancelSweep(
        self, request: pb.CancelSweepRequest, context: Any
    ) -> pb.CancelSweepResponse:
        self._engine.handle(SweepCancelled(request.sweep_id))
        return pb.CancelSweepResponse(sweep=describe_sweep(self._engine, request.sweep_id))


def describe_sweep(engine: Engine, sweep_id: str, best: Ranking | None = None) -> pb.Sweep:
    jobs = jobs_of(engine, sweep_id)
    if not jobs or not (sweep := jobs[0].sweep):
        raise BadInputError("Give a sweep_id.")
    if not best and sweep.metric:
        best = Ranking(metric=sweep.metric, direction="max" if sweep.direction == "max" else "min")
    params = [dict(engine.task(job.id).spec.params) for job in jobs]
    varied = dict(zip((job.id for job in jobs), _varied(params), strict=True))
    counts = Counter(job.state for job in jobs)
    metric, now_s = best.metric if best else "", engine.clock.now_s()
    jobs = ranked(jobs, metric, best.direction if best else "")
    return pb.Sweep(
        id=sweep.id,
        name=sweep.name,
        owner=jobs[0].owner,
        state=JobState.Value(f"JOB_STATE_{state_of(counts)}"),
        message=tally(sweep, counts),
        max_running=sweep.max_running,
        best=to_proto(best, spec_pb2.Ranking) if best else None,
        best_job_id="" if value_of(jobs[0], metric) is None else jobs[0].id,
        jobs=[_row(engine, job, varied[job.id], metric, now_s) for job in jobs],
        size=sweep.size,
        warnings=warnings_about(engine, sweep.id),
    )


def _row(
    engine: Engine, job: Job, params: dict[str, str], metric: str, now_s: float
) -> pb.SweepJob:
    row = pb.SweepJob(
        id=job.id,
        state=JobState.Value(f"JOB_STATE_{job.state}"),
        reason=engine.waiting_reason(job).reason,
        params=params,
        run_time=wire.duration(job.ran_s(now_s)) if job.attempts else None,
    )
    if progress := job.status.progress:
        row.progress.step = progress.step
        if progress.total_steps is not None:
            row.progress.total_steps = progress.total_steps
        if metric in progress.metrics:
            value = progress.metrics[metric]
            row.progress.metrics[metric] = float("nan") if value is None else value
    return row


def _varied(params: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Return each job's params, leaving out those that all the jobs share."""
    pairs = [set(each.items()) for each in params]
    differing = set.union(*pairs) - set.intersection(*pairs)
    names = sorted({name for name, _ in differing})[: 2 * MAX_SWEPT_PARAMS]
    return [_fit(each, names, _PARAMS_CHARACTERS // len(params)) for each in params]


def _fit(params: Mapping[str, str], names: Iterable[str], room: int) -> dict[str, str]:
    shown = {}
    for name in names:
        if name in params and (room := room - len(name) - 4) > 0:
            shown[name] = params[name][: min(room, MAX_SWEPT_CHARS)]
            room -= len(shown[name])
    return shown
