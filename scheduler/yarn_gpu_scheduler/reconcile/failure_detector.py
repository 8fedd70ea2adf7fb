"""Tells a master that has fallen silent from one that the scheduler could not have heard."""

import math
from collections.abc import Iterable

from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Allocation
from yarn_gpu_scheduler.reconcile import heartbeat

# `check` is called at least once a second. After a longer gap than this, the scheduler was paused.
_PAUSED_AFTER_S = 3.0
# A stream that an outage broke can take this long to be found broken and dialled again.
_REDIAL_S = 20.0
_MIN_SILENCE_S = leases.master_silence_s(leases.MIN_SILENCE_S)


def allowed_silence_s(allocation: Allocation) -> float:
    """Return how long a master may be silent. Before its claim, only the start timeout applies."""
    return math.inf if allocation.claim_s is None else leases.master_silence_s(allocation.silence_s)


class FailureDetector:
    """Records when each master was last heard, and reports those that are overdue.

    It does no I/O and reads no clock.
    """

    def __init__(self) -> None:
        self._heard_s: dict[ev.AllocationId, float] = {}
        self._has_spoken: set[ev.AllocationId] = set()
        self._checked_s = -math.inf
        # When the scheduler was last paused or cut off.
        self._outage_s = -math.inf
        self._heartbeat_s = leases.HEARTBEAT_S

    def heard_from(self, name: ev.AllocationId, now_s: float) -> None:
        self._heard_s[name] = now_s
        self._has_spoken.add(name)

    def has_spoken(self, name: ev.AllocationId) -> bool:
        """Whether the master has ever reached this scheduler."""
        return name in self._has_spoken

    def is_quiet(self, name: ev.AllocationId, now_s: float) -> bool:
        """Whether the master has missed a few heartbeats. If not, it lives, whatever YARN says."""
        return now_s - self._heard_s.get(name, now_s) > 3 * self._heartbeat_s

    def is_missing(self, name: ev.AllocationId, now_s: float) -> bool:
        """Whether the master is quiet, and no outage of the scheduler could be the cause."""
        excused = now_s < self._excused_until_s(self._heard_s.get(name, now_s))
        return self.is_quiet(name, now_s) and not (self._was_paused(now_s) or excused)

    def check(
        self, masters: Iterable[tuple[ev.AllocationId, float]], now_s: float, *, cut_off: bool
    ) -> list[ev.Event]:
        """Return events for overdue masters. `masters` has each one's allowed silence."""
        masters = list(masters)
        # The expected interval shrinks slowly, because a master learns of a shorter one only with
        # our next message.
        fallen_s = self._heartbeat_s - (now_s - self._checked_s) / 10
        self._heartbeat_s = max(fallen_s, heartbeat.heartbeat_s(len(masters)))
        was_paused, self._checked_s = self._was_paused(now_s), now_s
        if was_paused:
            self._heard_s.clear()
        if was_paused or cut_off:
            self._outage_s = now_s
        self._heard_s = {name: self._heard_s.get(name, now_s) for name, _ in masters}
        self._has_spoken.intersection_update(self._heard_s)
        events: list[ev.Event] = []
        oldest_s = min(self._heard_s.values(), default=now_s)
        if not (was_paused or cut_off) and now_s < oldest_s + _MIN_SILENCE_S:
            return events
        for name, silence_s in masters:
            if was_paused or (cut_off and self.is_quiet(name, now_s)):
                events.append(ev.MasterOutOfReach(name))
            elif now_s >= self._silent_at_s(self._heard_s[name], silence_s):
                events.append(ev.MasterFellSilent(name))
        return events

    def _was_paused(self, now_s: float) -> bool:
        return now_s - self._checked_s > _PAUSED_AFTER_S

    def _silent_at_s(self, heard_s: float, silence_s: float) -> float:
        return max(max(heard_s, self._outage_s) + silence_s, self._excused_until_s(heard_s))

    def _excused_until_s(self, heard_s: float) -> float:
        """Return until when an outage excuses a master that has not spoken since."""
        return (
            -math.inf if heard_s > self._outage_s else self._outage_s + _MIN_SILENCE_S + _REDIAL_S
        )
