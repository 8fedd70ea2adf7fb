"""The scheduler's own time, which setting the wall clock does not move.

The core and the journal count in it. It starts out equal to the wall clock and then follows the
monotonic clock, also from one run of the scheduler to the next. Each step of the wall clock is
recorded, so that users are shown the time that the wall clock had at each event.

On another host, or after a reboot, the time goes on by a shared database's clock if there is one,
so the hosts' own clocks need not agree.
"""

import bisect
import logging
import math

from yarn_gpu.base.clocks import MIN_STEP_S
from yarn_gpu_scheduler.state.clock_records import ClockSpan
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.journal import Journal

_log = logging.getLogger(__name__)
# The database's clock may be off by this much from what the journal says of it.
_UNRECORDED_S = 2 * MIN_STEP_S


class Clock:
    """Tells the scheduler's time, and converts it to and from the wall clock."""

    def __init__(self, journal: Journal, host: Host) -> None:
        self._journal, self._host = journal, host
        self._spans = journal.clock.spans()
        self._boot = host.boot_id()
        last = self._spans[-1] if self._spans else None
        # The time since the last event, if only the wall clock says how long that was.
        self.unproven_s = 0.0
        self._database_skew_s = journal.clock.database_skew_s()
        database_lead_s, max_unproven_s = journal.database.clock_lead_s, math.inf
        if last and last.boot == self._boot:
            self._offset_s = last.offset_s
        elif database_lead_s is not None and self._database_skew_s is not None:
            self._offset_s = database_lead_s - self._database_skew_s
            max_unproven_s = journal.database.vacant_s + _UNRECORDED_S
        else:
            self._offset_s = self._host.wall_clock_lead_s() - (last.skew_s if last else 0)
        known_s = max(journal.last_event_s(), last.since_s if last else 0)
        self._offset_s += max(0, known_s - self.now_s())
        if last and last.boot != self._boot:
            self.unproven_s = min(max(0, self.now_s() - known_s), max_unproven_s)

    def now_s(self) -> float:
        return self._host.monotonic_s() + self._offset_s

    def follow_wall_clock(self) -> None:
        """Records a step of the wall clock, or a new boot, in the journal."""
        self._follow_database_clock()
        skew_s = self._host.wall_clock_lead_s() - self._offset_s
        if self._spans:
            last = self._spans[-1]
            if abs(skew_s - last.skew_s) >= MIN_STEP_S:
                _log.warning(
                    "The wall clock has moved by %+.1f s. No limit or lease moves with it.",
                    skew_s - last.skew_s,
                )
            elif (last.boot, last.offset_s) == (self._boot, self._offset_s):
                return
        span = ClockSpan(self.now_s(), skew_s, self._boot, self._offset_s, self.unproven_s)
        self._journal.clock.add_span(span)
        self._spans.append(span)
        self.unproven_s = 0

    def _follow_database_clock(self) -> None:
        if (lead_s := self._journal.database.clock_lead_s) is None:
            return
        skew_s, last_s = lead_s - self._offset_s, self._database_skew_s
        if last_s is None or abs(skew_s - last_s) >= MIN_STEP_S:
            self._journal.clock.set_database_skew(skew_s)
            self._database_skew_s = skew_s

    def to_wall_s(self, at_s: float) -> float:
        """Return what the wall clock showed, or will show, at a moment of the scheduler's time."""
        index = bisect.bisect_right(self._spans, at_s, key=lambda span: span.since_s)
        return at_s + self._spans[index - 1].skew_s if index else at_s

    def from_wall_s(self, wall_s: float) -> float:
        """Return the last moment at which the wall clock showed `wall_s`, or stepped over it."""
        until_s = math.inf
        for span in reversed(self._spans):
            if wall_s - span.skew_s >= span.since_s:
                return min(wall_s - span.skew_s, until_s)
            until_s = span.since_s
        return min(wall_s, until_s)

    def surely_ago_s(self, age_s: float) -> float:
        """Return a moment at least that long ago, even if the host booted with a wrong date."""
        at_s = self.now_s() - age_s
        for span in reversed(self._spans):
            if span.since_s > at_s:
                at_s -= span.unproven_s
        return at_s

    def wall_age_s(self, age_s: float) -> float:
        """Return how old a file must look by the wall clock to be surely that old."""
        wall_s = self._host.monotonic_s() + self._host.wall_clock_lead_s()
        return max(age_s, wall_s - self.to_wall_s(self.surely_ago_s(age_s)))
