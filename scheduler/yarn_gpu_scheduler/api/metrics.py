"""The public API's calls on the curves of jobs."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.storage.metrics.curves import Cache, Curves, ReplacedError
from yarn_gpu.storage.metrics.points import MAX_STEP, MIN_POINTS
from yarn_gpu.v1 import metric_pb2 as api
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.metric_pb2_grpc import MetricServiceServicer
from yarn_gpu_scheduler.api.per_user_limiter import PerUserLimiter
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.stores import Stores

_DEFAULT_POINTS = 1000
_MAX_POINTS = 10_000
# This many points fit in gRPC's default limit on a message.
_MAX_POINTS_IN_ALL = 100_000
_TRIES = 5


class MetricsApi(MetricServiceServicer):
    """Reads the metrics that a job has logged from its folder."""

    def __init__(self, engine: Engine, stores: Stores) -> None:
        self._engine, self._stores = engine, stores
        self._cache = Cache()
        self._limiter = PerUserLimiter()

    async def GetMetrics(
        self, request: api.GetMetricsRequest, context: Any
    ) -> api.GetMetricsResponse:
        task = self._task(request.job_id)
        return await self._limiter.read(task.owner, lambda: self._get(task, request))

    async def ExportMetrics(
        self, request: api.ExportMetricsRequest, context: Any
    ) -> AsyncIterator[api.ExportMetricsResponse]:
        task = self._task(request.job_id)
        pieces = self._export(task, request.names)
        while piece := await self._limiter.read(task.owner, lambda: next(pieces, None)):
            yield api.ExportMetricsResponse(series=piece)

    def _task(self, job_id: str) -> Task:
        return self._engine.task(self._engine.job(job_id).id)

    def _curves(self, task: Task, last_attempt: float = math.inf) -> Curves:
        store = self._stores.store_for(task.folder, task.owner)
        return Curves(store, self._cache, before_attempt=last_attempt + 1)

    def _get(self, task: Task, request: api.GetMetricsRequest) -> api.GetMetricsResponse:
        high = request.max_step if request.HasField("max_step") else MAX_STEP
        if request.min_step > high:
            raise BadInputError(f"min_step, {request.min_step}, is above max_step, {high}.")
        for _ in range(_TRIES):
            curves = self._curves(task, request.last_attempt or math.inf)
            if curves.version == request.known_version:
                return api.GetMetricsResponse(version=curves.version, unchanged=True)
            try:
                curves.load()
                names = _chosen(curves, request.names)
                limit = min(request.max_points or _DEFAULT_POINTS, _MAX_POINTS)
                limit = max(MIN_POINTS, min(limit, _MAX_POINTS_IN_ALL // max(1, len(names))))
                series = [curves.series(name, limit, request.min_step, high) for name in names]
            except ReplacedError:
                continue
            return api.GetMetricsResponse(
                series=series, names=curves.names, version=curves.version, warnings=curves.warnings
            )
        raise _too_busy(task)

    def _export(self, task: Task, wanted: Sequence[str]) -> Iterator[api.Series]:
        """Yield every point. If a running job replaces a file, go on from the same step."""
        name, step, tries = "", 0, 0
        while (tries := tries + 1) <= _TRIES:
            curves = self._curves(task)
            try:
                curves.load()
                for each in _chosen(curves, wanted):
                    if each >= name:
                        for piece in curves.export(each, step if each == name else 0):
                            name, step, tries = each, piece.steps[-1] + 1, 0
                            yield piece
            except ReplacedError:
                continue
            if curves.warnings:
                message = f"Not every point of job {task.job_id} could be read. "
                raise YarnGpuError(message + " ".join(curves.warnings), reason="METRICS_DAMAGED")
            return
        raise _too_busy(task)


def _chosen(curves: Curves, wanted: Sequence[str]) -> list[str]:
    return sorted(set(wanted).intersection(curves.names)) if wanted else curves.names


def _too_busy(task: Task) -> YarnGpuError:
    message = f"Job {task.job_id} stores its metrics faster than they can be read. Ask again."
    return YarnGpuError(message, reason="STORAGE")
