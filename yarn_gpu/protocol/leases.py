"""The timeouts and leases on which the scheduler, masters and workers must agree.

An allocation's timeouts all follow from the `silence_timeout` that it was admitted with, which the
functions below take as `silence_s`. The first release always used the minimum, and no lease shrinks
as the setting grows. The scheduler therefore also waits long enough for a master of that release.
"""

HEARTBEAT_S = 1.0
# A scheduler with many masters asks for fewer heartbeats, but never for a longer interval than
# this.
SLOWEST_HEARTBEAT_S = 4.0
# A master gives up a worker that has been silent this long. The default outlasts a pause of 30 s
# that begins just before the slowest heartbeat, and the time to connect again afterwards.
DEFAULT_SILENCE_S = 45.0
MIN_SILENCE_S = 8.0
MAX_SILENCE_S = 300.0
# A master renews its workers' leases only for this long after the scheduler or the job folder last
# confirmed that it owns the job. This lease can lapse and be renewed, so it need not outlast a
# pause.
MASTER_LEASE_S = 30.0
# A worker's ranks are surely gone this long after its lease ends or it sends SIGKILL.
KILL_MARGIN_S = 2.0
# A new master tries for this long to claim its allocation.
CLAIM_S = 120.0
# Ranks that are being ended get SIGKILL this long after SIGTERM.
KILL_AFTER_S = 5.0
# A worker has this long to end its ranks and store its log.
CLEANUP_S = 30.0
# A transfer may exceed the start and clean-up timeouts while it never pauses for this long.
STALL_S = 30.0
# How long a save waits for ranks that have not attached to the library.
ATTACH_WAIT_S = 30.0
# A rank that has stepped and then takes this long has stalled, unless its job says otherwise.
STALL_TIMEOUT_S = 1800.0


def worker_lease_s(silence_s: float) -> float:
    """A worker kills its ranks when its master has not answered it for this long.

    It is longer than the silence, because a renewal is a few heartbeats old when it arrives.
    """
    return silence_s + 7


def master_silence_s(silence_s: float) -> float:
    """The scheduler gives up a master that has been silent this long."""
    return max(silence_s, 5 * SLOWEST_HEARTBEAT_S)


def lapsed_lease_timeout_s(silence_s: float) -> float:
    """A master ends its gang when its own lease has been lapsed for this long."""
    return silence_s - MIN_SILENCE_S


def ranks_gone_s(silence_s: float) -> float:
    """Every rank is surely gone this long after the last renewal that a master can have given."""
    return worker_lease_s(silence_s) + KILL_MARGIN_S


def fenced_ranks_gone_s(silence_s: float) -> float:
    """Every rank is surely gone this long after a new master fences one that may still run."""
    return MASTER_LEASE_S + ranks_gone_s(silence_s)
