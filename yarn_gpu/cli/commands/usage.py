import contextlib
import time
from datetime import UTC, datetime

import click
from google.protobuf.timestamp_pb2 import Timestamp

from yarn_gpu.base import output
from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.usage_pb2 import ListUsageRequest, Usage
from yarn_gpu.v1.usage_pb2_grpc import UsageServiceStub


def _time(_context: click.Context, _option: click.Parameter, text: str | None) -> Timestamp | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        given = datetime.fromisoformat(text)
        return Timestamp(seconds=int(given.replace(tzinfo=given.tzinfo or UTC).timestamp()))
    with contextlib.suppress(ValueError):
        return Timestamp(seconds=max(0, int(time.time() - parse_duration_s(text))))
    raise click.BadParameter("write it like 2026-03-01, 2026-03-01T09:00+01:00, or 7d for ago.")


@click.command("usage")
@click.option(
    "--since",
    metavar="TIME",
    callback=_time,
    help="A date or time, in UTC unless it has an offset, or how long ago. Default: 30 days "
    "before the end.",
)
@click.option("--until", metavar="TIME", callback=_time, help="Likewise. Default: now.")
@with_invocation
def command(cli: Invocation, since: Timestamp | None, until: Timestamp | None) -> None:
    """Show GPU-hours by user and queue."""
    request = ListUsageRequest(start_time=since, end_time=until, page_size=1000)
    rows: list[Usage] = []
    for page in cli.client.pages(
        cli.client.stub(UsageServiceStub).ListUsage, request, timeout_s=60
    ):
        rows += page.usage
        # Later pages must cover the same period, although "now" moves on.
        request.start_time.CopyFrom(page.start_time)
        request.end_time.CopyFrom(page.end_time)
    total = sum(row.gpu_hours for row in rows)
    if cli.as_json:
        period = {key: to_plain(page)[key] for key in ("start_time", "end_time")}
        output.json_document({**period, "usage": list(map(to_plain, rows)), "gpu_hours": total})
        return
    start, end = (f"{t.ToDatetime():%Y-%m-%d %H:%M}" for t in (page.start_time, page.end_time))
    if not rows:
        output.note(f"No job ran from {start} to {end} UTC.")
        return
    output.note(f"From {start} to {end} UTC.")
    cells = [(r.user, r.queue, f"{r.jobs:4}", f"{r.gpu_hours:9.2f}") for r in rows]
    heading, footing = ("USER", "QUEUE", "JOBS", "GPU-HOURS"), ("Total", "", "", f"{total:9.2f}")
    output.show(output.table([heading, *cells, footing]))
