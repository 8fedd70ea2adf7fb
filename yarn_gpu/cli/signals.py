"""Lets a command clean up before it exits on a signal."""

import contextlib
import signal
from collections.abc import Iterator

import click

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Ending:
    """Turns a signal into an exception, so that `finally` runs, and then into an exit code."""

    def __init__(self) -> None:
        self._number = 0
        self._holding = False

    def __enter__(self) -> "Ending":
        # A signal that is ignored, as under nohup, stays ignored.
        numbers = [n for n in _ENDING if signal.getsignal(n) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._came) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._number:
            raise click.exceptions.Exit(128 + self._number)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Delay a signal until the end of the block, unless it is the second Ctrl-C."""
        before, self._holding = self._number, True
        try:
            yield
        finally:
            self._holding = False
        if self._number and not before:
            raise KeyboardInterrupt

    def _came(self, number: int, _frame: object) -> None:
        repeated, self._number = bool(self._number), self._number or number
        # A terminal that closes sends SIGHUP twice.
        if number == signal.SIGINT if repeated else not self._holding:
            raise KeyboardInterrupt
