"""Limits each user's rate of calls, so that one runaway script cannot slow the other users."""

import time
from collections.abc import Callable

# A user who has been idle may make this many seconds' worth of calls at once.
_BURST_S = 10.0
# A long list costs as much to build as many small calls, so this many bytes count as one call.
_BYTES_PER_CALL = 16 << 10
_AUDIT_EVERY_S = 60.0


class CallRates:
    """A token bucket for each user, kept as the time at which it will be full again."""

    def __init__(self, per_second: int, now_s: Callable[[], float] = time.monotonic) -> None:
        self.per_second = per_second
        # How many calls have been refused.
        self.refused = 0
        self._now_s = now_s
        self._full_s: dict[str, float] = {}
        self._audited_s: dict[str, float] = {}

    def admit(self, user: str) -> float:
        """Count a call and return 0, or refuse it and return how long the user should wait."""
        now_s = self._now_s()
        wait_s = self._full_s.get(user, now_s) + 1 / self.per_second - _BURST_S - now_s
        if wait_s > 0:
            self.refused += 1
            return wait_s
        self._count(user, 1)
        return 0

    def count_response(self, user: str, size_bytes: int) -> None:
        self._count(user, size_bytes // _BYTES_PER_CALL)

    def should_audit(self, user: str) -> bool:
        """Return True for at most one of a user's refusals in each minute."""
        now_s = self._now_s()
        if user in self._audited_s and now_s < self._audited_s[user] + _AUDIT_EVERY_S:
            return False
        self._audited_s[user] = now_s
        return True

    def _count(self, user: str, calls: int) -> None:
        now_s = self._now_s()
        self._full_s[user] = max(self._full_s.get(user, now_s), now_s) + calls / self.per_second
