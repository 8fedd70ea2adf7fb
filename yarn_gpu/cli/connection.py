"""What all commands that call a scheduler share: the client, `--local` and `--json`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from google.protobuf.message import Message

from yarn_gpu.base import output
from yarn_gpu.cli import options, suggestions
from yarn_gpu.cli.progress import Progress
from yarn_gpu.client import Client, discovery
from yarn_gpu.client.transport import RECONNECTING
from yarn_gpu.protocol.plain import to_plain

Result = TypeVar("Result", bound=Message)


class Invocation:
    """One run of a command, with its connection and the form in which it prints.

    A command prints its notes through this class, which adds --local to the commands in them.
    """

    def __init__(self, *, local: bool, as_json: bool) -> None:
        self.local = local
        self.as_json = as_json

    @functools.cached_property
    def client(self) -> Client:
        """The client, which is made on first use and closed when the command ends."""
        return click.get_current_context().with_resource(connect(local=self.local))

    def start_new_scheduler(self) -> None:
        """Start a personal scheduler that has never run, as a submit would."""
        if discovery.is_new(self.client.location):
            self.client.check_may_submit()
            self.client.start_scheduler()

    def target(self, job_id: str) -> str:
        """Return the arguments that name a job or a sweep, for a command outside backticks."""
        return f"{job_id} --local" if self.local else job_id

    def note(self, text: str) -> None:
        output.note(self._adapted(text))

    def warn(self, warnings: Iterable[str]) -> None:
        output.warn(map(self._adapted, warnings))

    def show(self, result: Result, render: Callable[[Result], Iterable[str]]) -> None:
        if self.as_json:
            output.json_document(to_plain(result))
        else:
            output.show(map(self._adapted, render(result)))

    def show_list(
        self, key: str, rows: list[Result], render: Callable[[list[Result]], list[str]], empty: str
    ) -> None:
        """Print the rows, in JSON under `key`. If there are none, people get the note `empty`."""
        if self.as_json:
            output.json_document({key: [to_plain(row) for row in rows]})
        elif rows:
            output.show(map(self._adapted, render(rows)))
        else:
            self.note(empty)

    def _adapted(self, text: str) -> str:
        return suggestions.adapt(text, local=self.local)


def with_invocation(function: Callable[..., None]) -> Callable[..., None]:
    """Add `--local` and `--json` to a command, and give it an `Invocation` in their place."""

    @options.local
    @options.as_json
    @functools.wraps(function)
    def command(local: bool, as_json: bool, **arguments: Any) -> None:
        function(Invocation(local=local, as_json=as_json), **arguments)

    return command


def connect(*, local: bool) -> Client:
    """Return a client that reports to the terminal."""
    return Client(local=local, on_lost=lambda: output.note(RECONNECTING), reporter=Progress())
