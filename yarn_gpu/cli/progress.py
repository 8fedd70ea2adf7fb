"""Shows long transfers on stderr: as one changing line on a terminal, and as few lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from yarn_gpu.base import output
from yarn_gpu.base.units import format_bytes
from yarn_gpu.client.reporting import Reporter

_TERMINAL_EVERY_S = 0.2
_LOG_EVERY_S = 10.0


class Progress(Reporter):
    """The command line's `Reporter`."""

    def say(self, text: str) -> None:
        output.note(text)

    @contextlib.contextmanager
    def count(
        self, verb: str, total_bytes: int, done_bytes: int = 0
    ) -> Iterator[Callable[[int], None]]:
        on_terminal = sys.stderr.isatty()
        every_s = _TERMINAL_EVERY_S if on_terminal else _LOG_EVERY_S
        shown_s, done = time.monotonic(), done_bytes

        def show() -> None:
            part = min(done, total_bytes)
            line = f"{verb} the environment: {format_bytes(part)} of {format_bytes(total_bytes)}"
            line += f" ({100 * part // max(1, total_bytes)}%)"
            sys.stderr.write(f"\r{line}\x1b[K" if on_terminal else f"{line}\n")
            sys.stderr.flush()

        def add(count: int) -> None:
            nonlocal shown_s, done
            done += count
            if time.monotonic() - shown_s >= every_s:
                shown_s = time.monotonic()
                show()

        show()
        try:
            yield add
            done = total_bytes
            show()
        finally:
            if on_terminal:
                sys.stderr.write("\n")
