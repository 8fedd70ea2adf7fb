"""Puts files' times on a clock that never steps.

The kernel stamps files with the wall clock. After a step of that clock, a save in progress would
look long finished, or the save of a signal's handler would look older than the signal. A pause
of the node would also look like a long rest, so this clock treats it as a step.
"""

import asyncio
import math
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.base import clocks
from yarn_gpu.base.system import System
from yarn_gpu.worker.files.folders import Found, State

_NS = 10**9
# Files are stamped with a coarse clock, so a smaller difference shows nothing.
_TICK_S = 0.02
# How old the newest restored file is taken to be, if its time lies in the future.
_RESTORED_AGE_S = 10


class _Period(NamedTuple):
    """From one step of the wall clock to the next. Periods overlap, since we notice a step late."""

    start_s: float
    end_s: float
    # To add to the wall clock's times.
    shift_s: float


class FileClock:
    """A clock that equals the wall clock until that steps. Only `now_s` is thread-safe."""

    def __init__(self, restored: State, system: System) -> None:
        self._wall_s = system.wall_s
        self._awake = clocks.AwakeClock(system)
        self._offset_s = self._wall_s() - self._awake.now_s()
        self._periods = [_Period(-math.inf, self.now_s(), 0)]
        # By path, each file as the last look found it. And those whose times we have changed.
        self._found = restored
        self._shifted: State = {}
        now_ns = round(self.now_s() * _NS)
        ahead_ns = max((found.modified_ns for found in restored.values()), default=0) - now_ns
        if ahead_ns > 0:
            # They were written before a step back, or on a node whose clock is ahead.
            ahead_ns += _RESTORED_AGE_S * _NS
            self._shifted = {
                path: replace(
                    found,
                    modified_ns=found.modified_ns - ahead_ns,
                    changed_ns=min(found.changed_ns, now_ns),
                )
                for path, found in restored.items()
                if found.is_file
            }

    def now_s(self) -> float:
        return self._awake.now_s() + self._offset_s

    async def keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(clocks.TICK_S)
            self.now_s()

    def steady_state(self, state: State) -> State:
        """The same files with their times on this clock. An unchanged file keeps its time."""
        self._notice_step()
        before, self._found = self._found, state
        if len(self._periods) == 1 and not self._shifted:
            return state
        shifted = {}
        for path, found in state.items():
            if before.get(path) == found:
                shifted[path] = self._shifted.get(path, found)
            elif found.is_file:
                shifted[path] = self._steady_file(found)
        self._shifted = shifted
        return state | shifted

    def _steady_file(self, found: Found) -> Found:
        changed_ns = self.steady_ns(found.changed_ns)
        modified_ns = found.modified_ns + changed_ns - found.changed_ns
        return replace(found, changed_ns=changed_ns, modified_ns=modified_ns)

    def steady_ns(self, stamp_ns: int) -> int:
        """Put a file's time, up to the last look, on this clock.

        Of several fits the latest wins.
        """
        if len(self._periods) == 1:
            return stamp_ns
        readings = (
            stamp_ns + round(shift_s * _NS)
            for start_s, end_s, shift_s in self._periods
            if start_s - _TICK_S <= stamp_ns / _NS + shift_s <= end_s + _TICK_S
        )
        return max(readings, default=round(self._periods[-1].end_s * _NS))

    def _notice_step(self) -> None:
        # This thread may be held up between any two of these.
        before_s, wall_s, now_s = self.now_s(), self._wall_s(), self.now_s()
        last = self._periods[-1]
        self._periods[-1] = last._replace(end_s=now_s)
        if not before_s - _TICK_S <= wall_s + last.shift_s <= now_s + _TICK_S:
            self._periods.append(_Period(last.end_s, now_s, now_s - wall_s))
