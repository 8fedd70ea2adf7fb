import contextlib
import time
from collections import defaultdict

import click
from google.protobuf.timestamp_pb2 import Timestamp

from yarn_gpu.base import output
from yarn_gpu.base.units import format_bytes, parse_duration_s, parse_time_s
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.client.client import PAGE_SIZE
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.usage_pb2 import ListUsageRequest, Usage
from yarn_gpu.v1.usage_pb2_grpc import UsageServiceStub


def _time(_context: click.Context, _option: click.Parameter, text: str | None) -> Timestamp | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        return Timestamp(seconds=parse_time_s(text))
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
@click.option("--storage", is_flag=True, help="Show the size of the jobs' files instead.")
@with_invocation
def command(
    cli: Invocation, since: Timestamp | None, until: Timestamp | None, storage: bool
) -> None:
    """Show GPU-hours, or the storage that jobs hold, by user and queue."""
    if storage and (since or until):
        raise click.UsageError("--storage shows what is stored now, so it takes no period.")
    if storage:
        _show_storage(cli)
    else:
        _show_gpu_hours(cli, since, until)


def _show_storage(cli: Invocation) -> None:
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for job in cli.client.list_jobs(with_storage=True):
        sizes[job.owner, job.spec.queue].append(job.stored_bytes)
        if not job.HasField("stored_bytes"):
            cli.note(f"Warning: {job.folder} cannot be read, and counts as empty.")
    rows = [(user, queue, len(each), sum(each)) for (user, queue), each in sorted(sizes.items())]
    total = sum(size for *_, size in rows)
    if cli.as_json:
        plain = [{"user": u, "queue": q, "jobs": n, "stored_bytes": b} for u, q, n, b in rows]
        output.json_document({"usage": plain, "stored_bytes": total})
    elif rows:
        cells = [(user, queue, f"{jobs:4}", format_bytes(size)) for user, queue, jobs, size in rows]
        heading = ("USER", "QUEUE", "JOBS", "STORAGE")
        output.show(output.table([heading, *cells, ("Total", "", "", format_bytes(total))]))
    else:
        cli.note("There are no jobs yet.")


def _show_gpu_hours(cli: Invocation, since: Timestamp | None, until: Timestamp | None) -> None:
    request = ListUsageRequest(start_time=since, end_time=until, page_size=PAGE_SIZE)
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
        cli.note(f"No job ran from {start} to {end} UTC.")
        return
    cli.note(f"From {start} to {end} UTC.")
    cells = [(r.user, r.queue, f"{r.jobs:4}", f"{r.gpu_hours:9.2f}") for r in rows]
    heading, footing = ("USER", "QUEUE", "JOBS", "GPU-HOURS"), ("Total", "", "", f"{total:9.2f}")
    output.show(output.table([heading, *cells, footing]))
