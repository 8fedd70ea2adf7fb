"""The client's side of MetricService."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import grpc

from yarn_gpu.protocol.rpc.status import error_from
from yarn_gpu.v1 import metric_pb2 as api
from yarn_gpu.v1.metric_pb2_grpc import MetricServiceStub

if TYPE_CHECKING:
    from yarn_gpu.client import Client

_DEADLINE_S = 60.0
_EXPORT_DEADLINE_S = 86400.0


def get_metrics(
    client: "Client",
    job_id: str,
    names: Sequence[str] = (),
    *,
    max_points: int = 1000,
    min_step: int | None = None,
    max_step: int | None = None,
    known_version: str = "",
) -> api.GetMetricsResponse:
    """The job's curves, by default all. Each is thinned to `max_points`, and keeps its spikes."""
    request = api.GetMetricsRequest(
        job_id=job_id,
        names=names,
        max_points=max_points,
        min_step=min_step,
        max_step=max_step,
        known_version=known_version,
    )
    return client.invoke(
        lambda channel, metadata: MetricServiceStub(channel).GetMetrics(
            request, timeout=_DEADLINE_S, metadata=metadata
        )
    )


def export_metrics(
    client: "Client", job_id: str, names: Sequence[str] = ()
) -> Iterator[api.Series]:
    """Every point, by name and then by step. A long series comes in several pieces."""
    request = api.ExportMetricsRequest(job_id=job_id, names=names)

    def start(
        channel: grpc.Channel, metadata: tuple[tuple[str, str], ...]
    ) -> Iterator[api.ExportMetricsResponse]:
        call = MetricServiceStub(channel).ExportMetrics(
            request, timeout=_EXPORT_DEADLINE_S, metadata=metadata
        )
        return itertools.chain(list(itertools.islice(call, 1)), call)

    try:
        yield from (response.series for response in client.invoke(start))
    except grpc.RpcError as error:
        raise error_from(error) from None
