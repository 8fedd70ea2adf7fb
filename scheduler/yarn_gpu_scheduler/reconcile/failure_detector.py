"""Tells a master that has fallen silent from one that the scheduler could not have heard. Pure."""

import math
from collections.abc import Iterable

from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Allocation
from yarn_gpu_scheduler.reconcile import heartbeat

# The clock is read several times a second. After a longer gap, the scheduler was not running.
_PAUSED_AFTER_S = 3.0
# A stream that an outage broke can take this long to be found broken and dialled again.
_REDIAL_S = 20.0
_MIN_SILENCE_S = leases.master_silence_s(leases.MIN_SILENCE_S)


def allowed_silence_s(allocation: Allocation) -> float:
    """Until its master has claimed it, only the start timeout applies."""
    return math.inf if allocation.claim_s is None else leases.master_silence_s(allocation.silence_s)


class FailureDetector:
    def __init__(self) -> None:
        self._heard_s: dict[ev.AllocationId, float] = {}
        self._checked_s = -math.inf
        # When the scheduler was last paused or cut off.
        self._outage_s = -math.inf
        self._heartbeat_s = leases.HEARTBEAT_S

    def heard_from(self, name: ev.AllocationId, now_s: float) -> None:
        self._heard_s[name] = now_s

    def is_quiet(self, name: ev.AllocationId, now_s: float) -> bool:
        """It has missed a few heartbeats. A master that talks is alive, whatever YARN says."""
        return now_s - self._heard_s.get(name, now_s) > 3 * self._heartbeat_s

    def is_missing(self, name: ev.AllocationId, now_s: float) -> bool:
        """It is quiet, and no outage of the scheduler's own could be the cause."""
        heard_s = self._heard_s.get(name, now_s)
        excused = now_s - self._checked_s > _PAUSED_AFTER_S or now_s < self._excused_until_s(
            heard_s
        )
        return self.is_quiet(name, now_s) and not excused

    def check(
        self, masters: Iterable[tuple[ev.AllocationId, float]], now_s: float, *, cut_off: bool
    ) -> list[ev.Event]:
        """`masters` are the live allocations, each with how long it may be silent."""
        masters = list(masters)
        # It falls slowly, since a master hears of a quicker pace only after its next heartbeat.
        fallen_s = self._heartbeat_s - (now_s - self._checked_s) / 10
        self._heartbeat_s = max(fallen_s, heartbeat.heartbeat_s(len(masters)))
        was_away, self._checked_s = now_s - self._checked_s > _PAUSED_AFTER_S, now_s
        if was_away:
            self._heard_s.clear()
        if was_away or cut_off:
            self._outage_s = now_s
        self._heard_s = {name: self._heard_s.get(name, now_s) for name, _ in masters}
        events: list[ev.Event] = []
        oldest_s = min(self._heard_s.values(), default=now_s)
        if not (was_away or cut_off) and now_s < oldest_s + _MIN_SILENCE_S:
            return events
        for name, silence_s in masters:
            if was_away or (cut_off and self.is_quiet(name, now_s)):
                events.append(ev.MasterOutOfReach(name))
            elif now_s >= self._silent_at_s(self._heard_s[name], silence_s):
                events.append(ev.MasterFellSilent(name))
        return events

    def _silent_at_s(self, heard_s: float, silence_s: float) -> float:
        return max(max(heard_s, self._outage_s) + silence_s, self._excused_until_s(heard_s))

    def _excused_until_s(self, heard_s: float) -> float:
        """One that has spoken since the outage is connected again, and needs no excuse."""
        return (
            -math.inf if heard_s > self._outage_s else self._outage_s + _MIN_SILENCE_S + _REDIAL_S
        )
