"""Notices ranks whose collective has timed out. They are the victims of a stall."""

import re
from collections.abc import Callable

# What PyTorch says under NCCL and under Gloo. Plain searches come first, to keep floods cheap.
_HINTS = ("atchdog ", "Timed out waiting")
_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout|watchdog got stuck for"
    r"|Timed out waiting \d+ms for (?:send|recv) operation"
)
# PyTorch can take minutes to end a rank after its message. One that lives longer has recovered.
DYING_S = 300.0


class CollectiveTimeouts:
    """Reads the ranks' output as it comes, since a launcher's report would bury the message."""

    def __init__(self, now_s: Callable[[], float]) -> None:
        self.on_timeout: Callable[[], object] = lambda: None
        self._now_s = now_s
        self._heard_s: dict[int, float] = {}

    def hear(self, rank: int, text: str) -> None:
        if any(hint in text for hint in _HINTS) and _TIMEOUT.search(text):
            self._heard_s[rank] = self._now_s()
            self.on_timeout()

    @property
    def victims(self) -> set[int]:
        return {rank for rank, at_s in self._heard_s.items() if self._now_s() - at_s < DYING_S}
