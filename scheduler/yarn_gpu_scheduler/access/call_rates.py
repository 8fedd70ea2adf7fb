"""Limits each user's rate of calls, so that one runaway script cannot slow the other users."""

import time
from collections.abc import Callable

# A user who has been idle may at once make the calls of this many seconds.
_BURST_S = 10.0
# Building a long list takes as long as many small calls, so each so many bytes count as one.
_BYTES_A_CALL = 16 << 10
_NOTE_EVERY_S = 60.0


class CallRates:
    """A token bucket for each user, kept as the time at which it will be full again."""

    def __init__(self, a_second: int, now_s: Callable[[], float] = time.monotonic) -> None:
        self.a_second = a_second
        # How many calls have been refused.
        self.refused = 0
        self._now_s = now_s
        self._full_s: dict[str, float] = {}
        self._noted_s: dict[str, float] = {}

    def admit(self, user: str) -> float:
        """Count a call and return 0, or refuse it and return how long the user should wait."""
        now_s = self._now_s()
        wait_s = self._full_s.get(user, now_s) + 1 / self.a_second - _BURST_S - now_s
        if wait_s > 0:
            self.refused += 1
            return wait_s
        self._count(user, 1)
        return 0

    def count_answer(self, user: str, size_bytes: int) -> None:
        self._count(user, size_bytes // _BYTES_A_CALL)

    def is_worth_a_note(self, user: str) -> bool:
        """Return True for at most one of a user's refusals in each minute."""
        now_s = self._now_s()
        if user in self._noted_s and now_s < self._noted_s[user] + _NOTE_EVERY_S:
            return False
        self._noted_s[user] = now_s
        return True

    def _count(self, user: str, calls: int) -> None:
        now_s = self._now_s()
        self._full_s[user] = max(self._full_s.get(user, now_s), now_s) + calls / self.a_second
