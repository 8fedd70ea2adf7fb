"""How often to hear from each master and to poll YARN, so that size does not swamp us. Pure."""

from yarn_gpu.protocol import leases

_HEARTBEATS_A_SECOND = 500


def heartbeat_s(masters: int) -> float:
    """Silences and leases are as long at any pace, so a failure is found as soon."""
    return min(leases.SLOWEST_HEARTBEAT_S, max(leases.HEARTBEAT_S, masters / _HEARTBEATS_A_SECOND))


def is_owed_answer(unanswered_s: float, gap_s: float) -> bool:
    """Every other heartbeat is. A master turns to its job folder after three with no answer.

    `gap_s` is since its last report, since an older master reports each second at any pace.
    """
    return unanswered_s >= 1.5 * min(max(gap_s, leases.HEARTBEAT_S), leases.SLOWEST_HEARTBEAT_S)


def unasked_s(beat_s: float) -> float:
    """How often to speak to a master of our own accord. At a slower pace we answer its reports."""
    return beat_s if beat_s == leases.HEARTBEAT_S else 2.5 * beat_s


def rest_s(masters: int) -> float:
    """What to add between polls. The ResourceManager writes 1.5 kB for each master in each."""
    return min(2.0, heartbeat_s(masters) - leases.HEARTBEAT_S)
