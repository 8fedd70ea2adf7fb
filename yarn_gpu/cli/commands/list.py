import itertools
import shutil
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import RECONNECT_S
from yarn_gpu.client.client import PAGE_SIZE
from yarn_gpu.client.transport import RECONNECTING
from yarn_gpu.errors import UnreachableError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.job_pb2 import Job

_RECENT = 20
_WATCH_S = 1.0
_MORE = f"These are the newest {_RECENT}. Add --all for the rest."


class _Listing(NamedTuple):
    jobs: list[Job]
    more: bool
    with_storage: bool

    def plain(self) -> dict[str, object]:
        return {"jobs": [to_plain(job) for job in self.jobs], "more": self.more}

    def lines(self) -> list[str]:
        lines = render_jobs.job_table(self.jobs, with_storage=self.with_storage)
        sweeps = [job.sweep_id for job in self.jobs]
        return output.table(zip(lines, ["SWEEP", *sweeps], strict=True)) if any(sweeps) else lines


@click.command("list")
@click.option("--all", "-a", "everything", is_flag=True, help=f"Not only the newest {_RECENT}.")
@options.job_filters
@click.option("--storage", is_flag=True, help="Also show the size of each job's files.")
@click.option("--watch", "-w", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@with_invocation
def command(
    cli: Invocation,
    everything: bool,
    states: tuple[str, ...],
    name: str | None,
    user: str | None,
    queue: str | None,
    sweep: str | None,
    storage: bool,
    watch: bool,
) -> None:
    """List jobs, newest first."""
    if sweep and watch:
        # The name is resolved once, because it could later mean another sweep.
        sweep = cli.client.get_sweep(sweep).id

    def fetch() -> _Listing:
        found = cli.client.list_jobs(
            states,
            name=name or "",
            owner=user or "",
            queue=queue or "",
            sweep_id=sweep or "",
            with_storage=storage,
            page_size=PAGE_SIZE if everything else _RECENT + 1,
        )
        jobs = list(itertools.islice(found, None if everything else _RECENT))
        return _Listing(jobs, next(found, None) is not None, storage)

    nothing = f"No job is {' or '.join(states)}." if states else "There are no jobs yet."
    if name or user or queue or sweep:
        nothing = "No job matches."
    if watch:
        _watch(fetch, nothing, cli.as_json)
        return
    listing = fetch()
    if cli.as_json:
        output.json_document(listing.plain())
    elif listing.jobs:
        output.show(listing.lines())
        if listing.more:
            cli.note(_MORE)
    else:
        cli.note(nothing)


def _watch(fetch: Callable[[], _Listing], nothing: str, as_json: bool) -> None:
    """Keep redrawing a terminal. Other outputs get the list again when a job's state changes."""
    redraw, shown, heard_s = sys.stdout.isatty() and not as_json, None, None
    while True:
        start_s, lost = time.monotonic(), ""
        try:
            listing, heard_s = fetch(), time.monotonic()
        except UnreachableError:
            if heard_s is None or start_s - heard_s > RECONNECT_S:
                raise
            lost = RECONNECTING
        lines = listing.lines() if listing.jobs else [nothing]
        if listing.more:
            lines.append(_MORE)
        now = lost or [(job.id, job.state, job.reason) for job in listing.jobs]
        if redraw:
            _redraw([lost or f"{time.strftime('%H:%M:%S')}  Ctrl-C ends this.", "", *lines])
        elif now != shown and lost:
            output.note(lost)
        elif now != shown and as_json:
            output.json_line(listing.plain())
        elif now != shown:
            output.show([*lines, ""])
        shown = now
        # A long list is asked for less often, so that watching it costs the scheduler little.
        time.sleep(_WATCH_S if lost else max(_WATCH_S, 5 * (time.monotonic() - start_s)))


def _redraw(lines: list[str]) -> None:
    width, height = shutil.get_terminal_size()
    if len(lines) >= height > 2:
        lines = [*lines[: height - 2], f"... and {len(lines) - height + 2} more lines"]
    # The new list is written over the old one, because clearing first would flicker.
    text = "".join(f"\x1b[2K{output.printable(line)[:width]}\n" for line in lines)
    print(f"\x1b[H{text}\x1b[J", end="", flush=True)
