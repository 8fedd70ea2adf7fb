"""Which of the schedulers that share a database is active, and which are standbys."""

from dataclasses import dataclass

from yarn_gpu.protocol.rpc.endpoint import Endpoint, join_endpoints
from yarn_gpu_scheduler.config import agreement
from yarn_gpu_scheduler.state.lease import Lease, SchedulerInfo, Seen

# Each scheduler announces itself this often, and reads what the others have announced.
ANNOUNCE_EVERY_S = 1.0
_RUNNING_WITHIN_S = 10.0
# A scheduler that is down may come back, so masters and clients keep its address for this long.
_FORGET_AFTER_S = 7 * 86400


@dataclass(frozen=True)
class FailoverStatus:
    """What the database last said of the schedulers, as one of them sees it."""

    is_active: bool = False
    # The holder of the lease.
    active: SchedulerInfo | None = None
    seen: tuple[Seen, ...] = ()
    # Why the database does not answer, or "".
    database_problem: str = ""

    @classmethod
    def read(cls, lease: Lease) -> "FailoverStatus":
        """Ask the database. This blocks."""
        holder = lease.holder()
        seen = (each for each in lease.schedulers() if each.silent_s < _FORGET_AFTER_S)
        return cls(active=holder.scheduler if holder else None, seen=tuple(seen))

    @property
    def running(self) -> list[SchedulerInfo]:
        recent = (each.scheduler for each in self.seen if each.silent_s < _RUNNING_WITHIN_S)
        return [scheduler for scheduler in recent if not scheduler.has_stopped]

    @property
    def standbys(self) -> list[SchedulerInfo]:
        """The schedulers that are ready to take over."""
        return [one for one in self.running if not self.active or one.name != self.active.name]

    @property
    def differing_keys(self) -> list[str]:
        """The keys of the configuration on which the running schedulers disagree."""
        settings = [scheduler.settings for scheduler in self.running]
        return sorted({key for one in settings for key in agreement.differing(settings[0], one)})

    def endpoint(self, me: SchedulerInfo) -> Endpoint:
        """Return the users' endpoint, with the address of every scheduler that could take over."""
        # Where a new host has taken an old one's address, the later announcement counts.
        oldest_first = sorted(self.seen, key=lambda each: -each.silent_s)
        schedulers = {one.address: one for one in (*(each.scheduler for each in oldest_first), me)}
        return join_endpoints(
            Endpoint(address, "", one.certificate, one.principal)
            for address, one in sorted(schedulers.items())
            if not agreement.conflicting(me.settings, one.settings)
        )

    def describe(self) -> str:
        if self.is_active:
            return "This scheduler is the active one."
        if self.database_problem:
            return "This scheduler is a standby, and cannot reach its database."
        if self.active:
            return f"This scheduler is a standby. The active one is at {self.active.address}."
        return "This scheduler is a standby, and none is active yet."
