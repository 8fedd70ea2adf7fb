"""The input and output of a process that a user talks to: three pipes, or a pseudo-terminal."""

import asyncio
import contextlib
import os
import signal
import termios
from collections.abc import Callable

from yarn_gpu.spec.session_terms import PIECE_BYTES
from yarn_gpu.v1.debug_pb2 import Terminal, WindowSize

_KILL_AFTER_S = 2.0
_REPEAT_END_S = 0.5
_MAX_CELLS = 0xFFFF


class Console:
    """Connects a process to a user's session, in place of the log."""

    def __init__(self, terminal: Terminal | None) -> None:
        self.env: dict[str, str] = {}
        # What the shim inherits.
        self.pipes: list[int] = []
        # The exit code is as a shell would report it.
        self.exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.closed = asyncio.Event()
        self._signal: Callable[[int], None] | None = None
        if terminal is None:
            (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.stdio: str | list[int] = [stdin, stdout, stderr]
            self.pipes, self._theirs = [stdin, stdout, stderr], [stdin, stdout, stderr]
            self.outputs = {"stdout": out, "stderr": err}
        else:
            self._input, slave = os.openpty()
            self.stdio, self._theirs = os.ttyname(slave), [slave]
            self.outputs = {"stdout": os.dup(self._input)}
            self.env["TERM"] = terminal.kind or "xterm"
            self.resize(terminal.size)
        self._ours = [self._input, *self.outputs.values()]
        for descriptor in self._ours:
            os.set_blocking(descriptor, False)

    def started(self, send_signal: Callable[[int], None]) -> None:
        self._signal = send_signal
        if self.closed.is_set():
            self._hang_up()

    def ended(self, code: int | None) -> None:
        """Note that the process and all its descendants are gone.

        `code` is as in `Program.ended`.
        """
        self._signal = None
        _close_all(self._theirs)
        code = -signal.SIGKILL if code is None else code
        if not self.exit_code.done():
            self.exit_code.set_result(code if code >= 0 else 128 - code)

    async def read(self, stream: str) -> bytes:
        """The next piece of output. It is empty once the process has ended and all is read."""
        descriptor, loop = self.outputs[stream], asyncio.get_running_loop()
        while True:
            try:
                return os.read(descriptor, PIECE_BYTES)
            except BlockingIOError:
                await _ready(descriptor, loop.add_reader, loop.remove_reader)
            except OSError:
                # A terminal reports its end with an error.
                return b""

    async def write(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        while data and self._input in self._ours and not self.exit_code.done():
            try:
                data = data[os.write(self._input, data) :]
            except BlockingIOError:
                await _ready(self._input, loop.add_writer, loop.remove_writer)
            except OSError:
                return

    async def end_input(self) -> None:
        """Close the input.

        A terminal cannot be closed, so it gets Ctrl-D until this is cancelled.
        """
        while not self.pipes:
            await self.write(b"\x04")
            await asyncio.sleep(_REPEAT_END_S)
        if self._input in self._ours:
            self._ours.remove(self._input)
            os.close(self._input)

    def resize(self, size: WindowSize) -> None:
        if not self.pipes:
            cells = (min(size.rows or 24, _MAX_CELLS), min(size.columns or 80, _MAX_CELLS))
            termios.tcsetwinsize(self._input, cells)

    def close(self, *, may_start: bool) -> None:
        """Ends the process. Nobody may be reading or writing any more."""
        self.closed.set()
        if self._signal:
            self._hang_up()
        if may_start and not self.exit_code.done():
            # A terminal's path would pass to the next one, and a shim may be about to open it.
            self.exit_code.add_done_callback(lambda _: _close_all(self._ours))
        else:
            _close_all(self._ours)
            _close_all(self._theirs)

    def _hang_up(self, number: int = signal.SIGHUP) -> None:
        if self._signal:
            self._signal(number)
            asyncio.get_running_loop().call_later(_KILL_AFTER_S, self._hang_up, signal.SIGKILL)


async def _ready(descriptor: int, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        with contextlib.suppress(OSError):
            os.close(descriptors.pop())
