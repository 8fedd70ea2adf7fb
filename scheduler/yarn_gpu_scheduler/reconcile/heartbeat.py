"""Slows heartbeats and polls on a large cluster, so that they do not swamp the scheduler."""

from yarn_gpu.protocol import leases

_HEARTBEATS_A_SECOND = 500
# Masters are spread over this many parts of the interval.
_TURNS = 499


def heartbeat_s(masters: int) -> float:
    """Return the interval between heartbeats. Leases and timeouts do not depend on it."""
    return min(leases.SLOWEST_HEARTBEAT_S, max(leases.HEARTBEAT_S, masters / _HEARTBEATS_A_SECOND))


def until_heartbeat_s(interval_s: float, job_number: int, now_s: float) -> float:
    """Return how long until a master's turn. On a large cluster their turns are spread out.

    Timers that restart when they fire would bunch up at each pause, and then block other calls.
    """
    if interval_s == leases.HEARTBEAT_S:
        return interval_s
    return interval_s - (now_s - interval_s * (job_number % _TURNS) / _TURNS) % interval_s


def extra_poll_delay_s(masters: int) -> float:
    """Return the added delay between polls, each of which brings 1.5 kB for every master."""
    return min(2.0, heartbeat_s(masters) - leases.HEARTBEAT_S)
