"""What each queue and user holds, against guarantees, caps and YARN's own ceilings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.holdings import Holding, Scope, scopes_of
from yarn_gpu_scheduler.core.cluster.nodes import Nodes
from yarn_gpu_scheduler.core.model.gangs import ANYWHERE
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.model.settings import UNLIMITED, Settings


class Cap(NamedTuple):
    """One limit that applies to a job, and how much of it is in use."""

    # The reason that is shown for a job that waits for this cap.
    reason: str
    scope: Scope
    limit: Resources
    used: Resources

    @property
    def counts_reclaimable(self) -> bool:
        """Whether stopping jobs that can give their GPUs back makes room under the cap."""
        return self.reason != "QUEUE_SHARE"

    def covers(self, job: Job) -> bool:
        return self.scope in scopes_of(job)

    def excess(self, wanted: Resources) -> Resources:
        """Returns how far `wanted` would go over the cap.

        Only resources that are wanted count, so a queue that has too many GPUs may still start a
        job that needs none.
        """
        return self.used.plus(wanted).minus(self.limit).only_in(wanted)


class Quotas:
    """Counts what each queue and user holds, and decides which jobs a guarantee protects."""

    def __init__(
        self, settings: Settings, nodes: Nodes, changed: Callable[[Holding], None]
    ) -> None:
        """`changed` is called for each holding that enters or leaves its queue's guarantee."""
        self._settings, self._nodes, self._changed = settings, nodes, changed
        self._has_guarantees = any(limits.guaranteed_gpus for limits in settings.queues.values())
        self._used: dict[Scope, Resources] = defaultdict(Resources)
        self._holdings: dict[Scope, dict[Holding, None]] = defaultdict(dict)
        self.yarn_ceilings: dict[str, Resources] = {}
        # For each queue: the GPUs that cannot be reclaimed, and the GPUs that count against its
        # guarantee.
        self._kept_gpus: Counter[str] = Counter()
        self._charged_gpus: Counter[str] = Counter()
        # For each queue: the reclaimable holdings within its guarantee, and those beyond it.
        self._within: dict[str, list[Holding]] = defaultdict(list)
        self._beyond: dict[str, list[Holding]] = defaultdict(list)

    def see(self, headroom: Mapping[str, Resources], granted: Mapping[str, Resources]) -> bool:
        """Takes in YARN's headroom for each queue. Returns True if a ceiling changed."""
        before = self.yarn_ceilings
        self.yarn_ceilings = {
            queue: room.plus(granted.get(queue, NOTHING)) for queue, room in headroom.items()
        }
        return before != self.yarn_ceilings

    def within_guarantee(self, queue: str, gpus: int) -> bool:
        guaranteed = self._settings.limits(queue).guaranteed_gpus
        return 0 < gpus <= guaranteed - self._charged_gpus[queue]

    def caps(self, job: Job, reclaimable: bool) -> list[Cap]:
        queue, limits, caps = job.request.queue, self._settings.limits(job.request.queue), []
        if limits.max_gpus_per_user is not None:
            used = self._used[queue, job.owner]
            caps.append(Cap("USER_CAP", (queue, job.owner), _gpus(limits.max_gpus_per_user), used))
        if limits.max_gpus is not None:
            caps.append(Cap("QUEUE_CAP", (queue,), _gpus(limits.max_gpus), self._used[queue,]))
        if self._has_guarantees and not reclaimable:
            used = Resources(self._kept_gpus[queue])
            caps.append(Cap("QUEUE_SHARE", (queue,), _gpus(self.keepable_gpus(queue)), used))
        if queue in self.yarn_ceilings:
            caps.append(Cap("YARN_LIMIT", (queue,), self.yarn_ceilings[queue], self._used[queue,]))
        return caps

    def could_hold(self, cap: Cap, wanted: Resources) -> bool:
        """Whether the cap would have room for that much once all running jobs had ended."""
        if cap.limit.holds(wanted) or cap.reason != "QUEUE_SHARE":
            return cap.limit.holds(wanted)
        return wanted.gpus <= self.keepable_gpus(cap.scope[0], kept_gpus=Counter())

    def counted_by(self, cap: Cap) -> list[Holding]:
        """Returns the holdings whose end would make room under a cap."""
        if cap.reason != "QUEUE_SHARE":
            return list(self._holdings[cap.scope])
        return [
            holding
            for queue, gpus in self._kept_gpus.items()
            if (queue,) == cap.scope or gpus > self._settings.limits(queue).guaranteed_gpus
            for holding in self._holdings[queue,]
            if not holding.reclaimable
        ]

    def keepable_gpus(
        self, queue: str, *, idle: bool = False, kept_gpus: Counter[str] | None = None
    ) -> int:
        """Returns how many GPUs the queue may give to jobs that cannot give them back.

        That is its own guarantee, and the GPUs that are guaranteed to no queue. A forecast gives
        its own `kept_gpus`, which are what such jobs hold in each queue.
        """
        if not self._has_guarantees:
            return UNLIMITED
        settings, kept_gpus = self._settings, self._kept_gpus if kept_gpus is None else kept_gpus
        own = settings.limits(queue)
        accepted = (self._nodes.when_healthy() if idle else self._nodes).accepted(ANYWHERE, queue)
        gpus = sum(total.gpus * len(names) for total, names in accepted.items())
        for other in {*settings.queues, *kept_gpus} - {queue}:
            limits = settings.limits(other)
            if own.partition in (None, limits.partition):
                gpus -= max(limits.guaranteed_gpus, 0 if idle else kept_gpus[other])
        return max(gpus, own.guaranteed_gpus)

    def add(self, holding: Holding) -> None:
        queue, gpus = holding.job.request.queue, holding.total.gpus
        for scope in scopes_of(holding.job):
            self._used[scope] = self._used[scope].plus(holding.total)
            self._holdings[scope][holding] = None
        if not self._has_guarantees or not gpus:
            return
        job = holding.job
        if job.request.is_elastic and holding.reclaimable:
            gpus = min(gpus, job.total(job.worker_counts[0]).gpus)
        holding.claimed_gpus = gpus
        holding.guaranteed = self.within_guarantee(queue, gpus)
        if holding.guaranteed or not holding.reclaimable:
            self._charged_gpus[queue] += gpus
        if holding.reclaimable:
            (self._within if holding.guaranteed else self._beyond)[queue].append(holding)
        else:
            self._kept_gpus[queue] += gpus
            self._rebalance(queue)

    def remove(self, holding: Holding) -> None:
        queue, gpus = holding.job.request.queue, holding.claimed_gpus
        for scope in scopes_of(holding.job):
            self._used[scope] = self._used[scope].minus(holding.total)
            del self._holdings[scope][holding]
        if not self._has_guarantees or not gpus:
            return
        if holding.reclaimable:
            (self._within if holding.guaranteed else self._beyond)[queue].remove(holding)
        else:
            self._kept_gpus[queue] -= gpus
        if holding.guaranteed or not holding.reclaimable:
            self._charged_gpus[queue] -= gpus
            self._rebalance(queue)

    def _rebalance(self, queue: str) -> None:
        """Shares out a guarantee: first to jobs that cannot give GPUs back, then to the oldest."""
        within, beyond = self._within[queue], self._beyond[queue]
        left = self._settings.limits(queue).guaranteed_gpus - self._charged_gpus[queue]
        while left < 0 and within:
            beyond.insert(0, within.pop())
            left -= self._move(beyond[0], guaranteed=False)
        for holding in list(beyond):
            if left <= 0:
                break
            if holding.claimed_gpus <= left:
                beyond.remove(holding)
                within.append(holding)
                left -= self._move(holding, guaranteed=True)

    def _move(self, holding: Holding, *, guaranteed: bool) -> int:
        gpus = holding.claimed_gpus if guaranteed else -holding.claimed_gpus
        holding.guaranteed = guaranteed
        self._charged_gpus[holding.job.request.queue] += gpus
        self._changed(holding)
        return gpus


def _gpus(count: int) -> Resources:
    return Resources(count, UNLIMITED, UNLIMITED)
