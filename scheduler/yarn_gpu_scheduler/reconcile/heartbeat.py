"""Slows heartbeats and polls on a large cluster, so that they do not swamp the scheduler."""

from yarn_gpu.protocol import leases

_HEARTBEATS_A_SECOND = 500


def heartbeat_s(masters: int) -> float:
    """Return the interval between heartbeats. Leases and timeouts do not depend on it."""
    return min(leases.SLOWEST_HEARTBEAT_S, max(leases.HEARTBEAT_S, masters / _HEARTBEATS_A_SECOND))


def extra_poll_delay_s(masters: int) -> float:
    """Return the added delay between polls, each of which brings 1.5 kB for every master."""
    return min(2.0, heartbeat_s(masters) - leases.HEARTBEAT_S)
