"""How a client reports to its user while it works. The command line has its own reporter."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from yarn_gpu.client import scopes


class Reporter:
    """Sends a client's notices to the logger `yarn_gpu`, and shows no progress of its transfers."""

    def say(self, text: str) -> None:
        # These messages are rare, and explain a wait or a surprise. Warnings show by default.
        logging.getLogger("yarn_gpu").warning("%s", text)

    @contextlib.contextmanager
    def count(
        self, verb: str, total_bytes: int, done_bytes: int = 0
    ) -> Iterator[Callable[[int], None]]:
        # The deadline is checked here, because packing an environment takes minutes without a call.
        yield lambda _count: scopes.check()
