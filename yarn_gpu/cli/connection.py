"""Clients that tell the terminal what they are doing."""

from yarn_gpu.base import output
from yarn_gpu.cli.progress import Progress
from yarn_gpu.client import RECONNECT_S, Client, finding
from yarn_gpu.client.discovery import Location
from yarn_gpu.client.finding import is_new, refuse_on_hadoop_host

__all__ = ["connect", "is_new", "open_client", "refuse_on_hadoop_host"]


def connect(*, local: bool) -> Client:
    """The configured scheduler's. Only a submit makes a new personal one."""
    return Client(local=local, on_lost=_lost, reporter=Progress())


def open_client(location: Location, *, announce: bool = False) -> Client:
    """Starts the personal scheduler at once, if `location` is that."""
    return Client(
        location.endpoint or finding.personal_endpoint(output.note if announce else None),
        advice=location.advice,
        revive=None if location.endpoint else finding.revive_personal,
        on_lost=_lost,
        reporter=Progress(),
    )


def _lost() -> None:
    output.note(f"Lost the scheduler. Trying again for {RECONNECT_S:g} s.")
