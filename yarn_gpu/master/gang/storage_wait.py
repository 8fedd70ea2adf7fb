"""How long a gang has waited for its store, and when it stops waiting. Pure."""

from yarn_gpu.base.units import format_duration

# Cancelling is how an owner ends a wait, so a cancelled job rides out only a short outage.
_CANCELLED_TIMEOUT_S = 30.0


class StorageWait:
    """Time in which the store holds a gang up does not count toward the gang's deadlines.

    The gang may wait for up to `timeout_s` while it starts, again for each save, and again from
    when it is asked to stop or its ranks end.
    """

    def __init__(self, timeout_s: float, now_s: float) -> None:
        # What the gang is waiting for now, or "".
        self.cause = ""
        # What the gang was waiting for when the timeout came.
        self.gave_up_on = ""
        self.is_ending = False
        self._waited_s = 0.0
        # All the time that it has waited since it began to end.
        self.waited_at_end_s = 0.0
        self._timeout_s = timeout_s
        self._counted_until_s = now_s
        self._counts = False

    def reset(self) -> None:
        """The gang has started or has saved, so it may wait in full again."""
        if not self.is_ending:
            self._waited_s, self.gave_up_on = 0, ""

    def begin_ending(self) -> None:
        self.reset()
        self.is_ending = True

    def cancel(self) -> None:
        if self._timeout_s > _CANCELLED_TIMEOUT_S:
            self._timeout_s, self._waited_s = _CANCELLED_TIMEOUT_S, 0

    def follow(self, cause: str, now_s: float, *, holds_up: bool) -> float:
        """Takes what the gang waits for from now on. Returns by how much to postpone deadlines.

        A wait that `holds_up` nothing, such as that of a running job's log, has no timeout.
        """
        delay_s = now_s - self._counted_until_s if self._counts else 0
        delay_s = min(delay_s, self._timeout_s - self._waited_s)
        self._waited_s, self._counted_until_s = self._waited_s + delay_s, now_s
        if self.is_ending:
            self.waited_at_end_s += delay_s
        if cause and holds_up and self._waited_s >= self._timeout_s:
            self.gave_up_on = self.gave_up_on or cause
        self.cause = "" if self.gave_up_on else cause
        self._counts = bool(self.cause) and holds_up
        return delay_s

    @property
    def warning(self) -> str:
        timeout = format_duration(self._timeout_s)
        return f"It gave up waiting for storage after {timeout}: {self.gave_up_on}."
