"""How long each part trusts the others' silence. The scheduler, master and worker must agree.

An allocation's timeouts all follow from the `silence_timeout` that it was admitted with, which the
functions below take as `silence_s`. The first release had the least one, and no lease shrinks as
it grows. So the scheduler also waits long enough for a master that does not know the setting.
"""

HEARTBEAT_S = 1.0
# A scheduler with many masters asks them for fewer heartbeats, but for no fewer than this.
SLOWEST_HEARTBEAT_S = 4.0
# A master gives up a worker that has been silent this long. The default outlasts a pause of 30 s
# that begins just before the slowest heartbeat, and the time to connect again afterwards.
DEFAULT_SILENCE_S = 45.0
MIN_SILENCE_S = 8.0
MAX_SILENCE_S = 300.0
# A master renews its workers' leases only for this long after the scheduler or the job folder has
# vouched for it. The lease can lapse and be renewed, so it need not outlast a pause.
MASTER_LEASE_S = 30.0
# From the end of a worker's lease, or from its SIGKILL, until its ranks are surely gone.
KILL_MARGIN_S = 2.0
# A new master tries for this long to claim its allocation.
CLAIM_S = 120.0
# Between SIGTERM and SIGKILL, when ranks are ended.
KILL_AFTER_S = 5.0
# For a worker to end its ranks and store its log.
CLEANUP_S = 30.0
# A transfer outlasts the start and clean-up timeouts for as long as it pauses less than this.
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
    """A master ends its gang when its own lease has lapsed for this long."""
    return silence_s - MIN_SILENCE_S


def ranks_gone_s(silence_s: float) -> float:
    """From the last renewal that a master can have given until every rank is surely gone."""
    return worker_lease_s(silence_s) + KILL_MARGIN_S


def fenced_ranks_gone_s(silence_s: float) -> float:
    """The same from a later claim in the job folder, for a master that may be running still."""
    return MASTER_LEASE_S + ranks_gone_s(silence_s)
