"""What a client has to tell while it works. The command line has a reporter of its own."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from yarn_gpu.client import scopes


class LogReporter:
    def say(self, text: str) -> None:
        # These are few, and explain a wait or a surprise, so they show with no logging set up.
        logging.getLogger("yarn_gpu").warning("%s", text)

    @contextlib.contextmanager
    def count(
        self, verb: str, total_bytes: int, done_bytes: int = 0
    ) -> Iterator[Callable[[int], None]]:
        # Packing an environment can take minutes, and makes no call that a deadline would end.
        yield lambda _count: scopes.check()
