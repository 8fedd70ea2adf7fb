"""Checks of the PostgreSQL in `state_url`, and of the schedulers that share it."""

import contextlib
import statistics
import time
from collections.abc import Iterator

from yarn_gpu.base.units import format_duration
from yarn_gpu_scheduler.config import agreement
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.state.database.errors import DatabaseAwayError
from yarn_gpu_scheduler.state.failover_status import FailoverStatus
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.lease import Lease, SchedulerInfo
from yarn_gpu_scheduler.state.store import connect_database
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, unknown, warning

_DATABASE_HOST = "the database's host"
# The scheduler answers no call while it waits for a commit.
_SLOW_ROUND_TRIP_S = 0.01


def database(config: Config) -> Iterator[Finding]:
    with contextlib.closing(connect_database(config)) as db:
        trips_s = []
        for _ in range(9):
            began_s = time.monotonic()
            [(version,)] = db.rows("SHOW server_version")
            trips_s.append(time.monotonic() - began_s)
        trip = f"{statistics.median(trips_s) * 1000:.1f} ms"
        if db.rows("SELECT pg_is_in_recovery()")[0][0]:
            yield failed(f"{db.name} is a read-only replica. Name the primary in state_url.")
        elif db.rows("SHOW fsync")[0][0] == "off":
            fix = Fix("postgresql.conf", _DATABASE_HOST, "fsync", "on")
            yield failed(f"A power cut at {db.name} could lose acknowledged jobs.", fix)
        elif statistics.median(trips_s) > _SLOW_ROUND_TRIP_S:
            yield warning(
                f"{db.name} answers in {trip}, and each change of a job waits for several such "
                "round trips. Use a database that is closer to the schedulers."
            )
        else:
            yield ok(f"PostgreSQL {version.split()[0]} at {db.name} answers in {trip}.")


def standby(config: Config) -> Iterator[Finding]:
    try:
        with contextlib.closing(connect_database(config)) as db:
            status = FailoverStatus.read(Lease(db, Host(), None))
    except DatabaseAwayError:
        yield unknown("The schedulers are listed in the database, which does not answer.")
        return
    if status.active is None:
        yield (warning if status.seen else unknown)("No scheduler is active.")
        return
    absent = "".join(
        f" {_named(each.scheduler)} was last seen {format_duration(round(each.silent_s))} ago."
        for each in status.seen
        if each.scheduler not in status.running
    )
    lead = f"{_named(status.active)} is active"
    if standbys := ", ".join(map(_named, status.standbys)):
        yield ok(f"{lead}. Standing by: {standbys}.{absent}")
    else:
        yield warning(f"{lead}, and no standby is ready. Start one on another host.{absent}")
    if len({scheduler.address for scheduler in status.running}) < len(status.running):
        yield warning("Two schedulers advertise the same address. Give each its own `advertise`.")
    ours = agreement.digests(config)
    for other in status.running:
        if keys := agreement.differing(ours, other.settings):
            report = failed if agreement.conflicting(ours, other.settings) else warning
            yield report(
                f"{other.address} runs with other settings than this file has: {', '.join(keys)}. "
                "Make the files agree, and then reload or restart each scheduler."
            )


def _named(scheduler: SchedulerInfo) -> str:
    return f"{scheduler.name} of version {scheduler.version}"
