"""Connects this process's input, output and signals to a command that runs in a job."""

import contextlib
import os
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Iterator, Sequence

import click

from yarn_gpu.client import Client, debugging
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec.session_terms import KEEPALIVE_S, PIECE_BYTES
from yarn_gpu.v1.debug_pb2 import AttachSessionRequest, Terminal, WindowSize

_POLL_S = 0.1

pty_option = click.option(
    "--pty", is_flag=True, help="Run on a terminal, for a shell or a debugger. Ctrl-C goes there."
)
_EXIT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def check_words(argv: Sequence[str]) -> None:
    try:
        "".join(argv).encode()
    except UnicodeEncodeError:
        raise BadInputError("The command is not UTF-8, so it cannot be sent.") from None


def run_session(
    client: Client, job_id: str, worker: int, argv: Sequence[str], *, pty: bool, role: str = ""
) -> int:
    """Run `argv`, or attach to rank 0's terminal if it is empty. Return the exit code."""
    kind = os.environ.get("TERM", "").encode("ascii", "ignore").decode()
    terminal = Terminal(kind=kind, size=_size()) if pty else None
    session_id = debugging.open_session(client, job_id, worker, argv, terminal, role)
    over = threading.Event()
    with _raw() if pty and os.isatty(0) else contextlib.nullcontext():
        try:
            return debugging.attach(client, session_id, _inputs(terminal, over), _write)
        finally:
            over.set()


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        # What was typed ahead is kept.
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        # The terminal may have hung up.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, before)


def _size() -> WindowSize:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return WindowSize(rows=rows, columns=columns)
    return WindowSize()


def _inputs(terminal: Terminal | None, over: threading.Event) -> Iterator[AttachSessionRequest]:
    """Yield input and window sizes. gRPC asks for more only as fast as the command reads."""
    size = terminal.size if terminal else None
    sources, sent_s = [0], time.monotonic()
    while not over.is_set():
        request = AttachSessionRequest()
        try:
            if select.select(sources, [], [], _POLL_S)[0] and not over.is_set():
                request.stdin = os.read(0, PIECE_BYTES)
                request.end_of_input = not request.stdin
        except BlockingIOError:
            pass
        except OSError:
            request.end_of_input = True
        if request.end_of_input:
            sources = []
        if size is not None and size != (size := _size()):
            request.resize.CopyFrom(size)
        if request.ByteSize() or time.monotonic() - sent_s >= KEEPALIVE_S:
            yield request
            sent_s = time.monotonic()


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class ExitOnSignal:
    """Turns a signal into an exception, so that `finally` runs, and then into an exit code."""

    def __init__(self) -> None:
        self._number = 0
        self._holding = False

    def __enter__(self) -> "ExitOnSignal":
        # A signal that is ignored, as under nohup, stays ignored.
        numbers = [n for n in _EXIT_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._on_signal) for number in numbers}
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

    def _on_signal(self, number: int, _frame: object) -> None:
        repeated, self._number = bool(self._number), self._number or number
        # A terminal that closes sends SIGHUP twice.
        if number == signal.SIGINT if repeated else not self._holding:
            raise KeyboardInterrupt
