"""How often to hear from each master and to poll YARN, so that size does not swamp us. Pure."""

from yarn_gpu.protocol import leases

_HEARTBEATS_A_SECOND = 500


def heartbeat_s(masters: int) -> float:
    """FailureDetector and leases are as long at any pace, so a failure is found as soon."""
    return min(leases.SLOWEST_HEARTBEAT_S, max(leases.HEARTBEAT_S, masters / _HEARTBEATS_A_SECOND))


def extra_poll_delay_s(masters: int) -> float:
    """What to add between polls. The ResourceManager writes 1.5 kB for each master in each."""
    return min(2.0, heartbeat_s(masters) - leases.HEARTBEAT_S)
