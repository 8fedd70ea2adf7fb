"""How long each part trusts the others' silence. The scheduler, master and worker must agree."""

HEARTBEAT_S = 1.0
# A scheduler with many masters asks them for fewer heartbeats, but for no fewer than this.
SLOWEST_HEARTBEAT_S = 4.0
# A master gives up a worker that has been silent this long.
WORKER_SILENCE_S = 8.0
# A worker ends its ranks when its master has been silent this long.
WORKER_LEASE_S = 15.0
# The scheduler gives up a master that has been silent this long.
MASTER_SILENCE_S = 20.0
# A master ends its gang when neither the scheduler nor the job folder has vouched for it this long.
MASTER_LEASE_S = 30.0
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
