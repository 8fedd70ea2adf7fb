"""Opens the client that a command uses, which reports to the terminal."""

from yarn_gpu.base import output
from yarn_gpu.cli.progress import Progress
from yarn_gpu.client import RECONNECT_S, Client, discovery


def connect(*, local: bool, start: bool = False) -> Client:
    """With `start`, also start a personal scheduler that has never run, as a submit would."""
    client = Client(local=local, on_lost=_lost, reporter=Progress())
    if start and discovery.is_new(client.location):
        client.check_may_submit()
        client.start_scheduler()
    return client


def _lost() -> None:
    output.note(f"Lost the scheduler. Trying again for {RECONNECT_S:g} s.")
