"""GPU-hours by user and queue."""

import time
from typing import Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import BadInputError
from yarn_gpu.v1 import usage_pb2 as pb
from yarn_gpu.v1.usage_pb2_grpc import UsageServiceServicer
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.paging import decode_token, next_page_token, page_size
from yarn_gpu_scheduler.engine.wire import timestamp
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.database.base import MAX_INTEGER, Database

_DEFAULT_PERIOD_S = 30 * 24 * 3600
# A protobuf Timestamp cannot go past the end of the year 9999.
_LATEST_S = 253_402_300_799
# The query has two parts, so that each reads one range of the index.
_QUERY = """
SELECT owner, queue,
    sum(gpus * greatest(0, least(coalesce(end_s, :now), :end) - greatest(start_s, :start))) / 3600,
    count(DISTINCT job)
FROM (
    SELECT * FROM usage WHERE end_s > :start
    UNION ALL SELECT * FROM usage WHERE end_s IS NULL AND :now > :start
) AS attempts
WHERE start_s < :end AND owner = coalesce(:owner, owner) AND (owner, queue) > (:user, :queue)
GROUP BY owner, queue ORDER BY owner, queue LIMIT :limit
"""


def usage_between(
    database: Database,
    start_s: float,
    end_s: float,
    now_s: float,
    *,
    owner: str | None = None,
    after: tuple[str, str] = ("", ""),
    limit: int = MAX_INTEGER,
) -> list[pb.Usage]:
    """Sum the usage in a period, given by the scheduler's clock. This blocks."""
    values = {"now": now_s, "start": start_s, "end": end_s, "owner": owner, "limit": limit}
    with database.reading() as reader:
        rows = list(reader.stream(_QUERY, **values, user=after[0], queue=after[1]))
    return [pb.Usage(user=u, queue=q, gpu_hours=hours, jobs=jobs) for u, q, hours, jobs in rows]


class UsageApi(UsageServiceServicer):
    """Reports usage. It reads the journal in a thread, through a connection of its own."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database, self._clock = database, clock

    async def ListUsage(self, request: pb.ListUsageRequest, context: Any) -> pb.ListUsageResponse:
        start_s, end_s = _period(request)
        caller, size = caller_of(context), page_size(request.page_size)
        token = request.page_token
        rows = await in_thread(
            usage_between,
            self._database,
            self._clock.from_wall_s(start_s),
            self._clock.from_wall_s(end_s),
            self._clock.now_s(),
            owner=None if caller.is_operator else caller.name,
            after=decode_token(token, tuple[str, str]) if token else ("", ""),
            limit=size + 1,
        )
        return pb.ListUsageResponse(
            start_time=timestamp(start_s),
            end_time=timestamp(end_s),
            usage=rows[:size],
            next_page_token=next_page_token([(row.user, row.queue) for row in rows], size),
        )


def _period(request: pb.ListUsageRequest) -> tuple[float, float]:
    start_s, end_s = (t.seconds + t.nanos / 1e9 for t in (request.start_time, request.end_time))
    if not request.HasField("end_time"):
        end_s = time.time()
    if not request.HasField("start_time"):
        start_s = max(0, end_s - _DEFAULT_PERIOD_S)
    if not 0 <= start_s < end_s <= _LATEST_S:
        raise BadInputError("The period must start before it ends, in the years 1970 to 9999.")
    return start_s, end_s
