"""What each queue and user holds, against guarantees, caps and YARN's own ceilings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.nodes import Nodes
from yarn_gpu_scheduler.core.cluster.reservations import Holder, Scope
from yarn_gpu_scheduler.core.model.jobs import ANYWHERE, Job
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.model.settings import UNLIMITED, Settings


class Cap(NamedTuple):
    # As in a waiting job's reason.
    reason: str
    scope: Scope
    most: Resources
    used: Resources

    def excess(self, wanted: Resources) -> Resources:
        """Only in what is wanted: a queue that is over in GPUs may still start a job with none."""
        over = self.used.plus(wanted).minus(self.most)
        return Resources(*(o if w else 0 for o, w in zip(over, wanted, strict=True)))


class Quotas:
    def __init__(self, settings: Settings, nodes: Nodes, changed: Callable[[Holder], None]) -> None:
        """`changed` hears of each holder that comes into its queue's guarantee, or leaves it."""
        self._settings, self._nodes, self._changed = settings, nodes, changed
        self._has_guarantees = any(limits.guaranteed_gpus for limits in settings.queues.values())
        self._used: dict[Scope, Resources] = defaultdict(Resources)
        self.yarn_ceilings: dict[str, Resources] = {}
        # By queue: the GPUs of jobs that cannot give them back, and all that use up the guarantee.
        self._kept_gpus: Counter[str] = Counter()
        self._charged_gpus: Counter[str] = Counter()
        # By queue, the jobs that can give back: those within the guarantee, and those beyond it.
        self._within: dict[str, list[Holder]] = defaultdict(list)
        self._beyond: dict[str, list[Holder]] = defaultdict(list)

    def see(self, headroom: Mapping[str, Resources], granted: Mapping[str, Resources]) -> bool:
        """True if anything changed."""
        before = self.yarn_ceilings
        self.yarn_ceilings = {
            queue: room.plus(granted.get(queue, NOTHING)) for queue, room in headroom.items()
        }
        return before != self.yarn_ceilings

    def within_guarantee(self, queue: str, gpus: int) -> bool:
        guaranteed = self._settings.limits(queue).guaranteed_gpus
        return 0 < gpus <= guaranteed - self._charged_gpus[queue]

    def caps(self, job: Job, gives_back: bool) -> list[Cap]:
        queue, limits, caps = job.request.queue, self._settings.limits(job.request.queue), []
        if limits.max_gpus_per_user is not None:
            used = self._used[queue, job.owner]
            caps.append(Cap("USER_CAP", (queue, job.owner), _gpus(limits.max_gpus_per_user), used))
        if limits.max_gpus is not None:
            caps.append(Cap("QUEUE_CAP", (queue,), _gpus(limits.max_gpus), self._used[queue,]))
        if self._has_guarantees and not gives_back:
            used = Resources(self._kept_gpus[queue])
            caps.append(Cap("QUEUE_SHARE", (queue,), _gpus(self.keepable_gpus(queue)), used))
        if queue in self.yarn_ceilings:
            caps.append(Cap("YARN_LIMIT", (queue,), self.yarn_ceilings[queue], self._used[queue,]))
        return caps

    def keepable_gpus(self, queue: str, *, idle: bool = False) -> int:
        """The most for a queue's jobs that cannot give back: its own share, and nobody's."""
        if not self._has_guarantees:
            return UNLIMITED
        settings = self._settings
        own = settings.limits(queue)
        if idle:
            gpus = sum(total.gpus for total in self._nodes.totals_when_well(ANYWHERE, queue))
        else:
            accepted = self._nodes.accepted(ANYWHERE, queue)
            gpus = sum(total.gpus * len(names) for total, names in accepted.items())
        for other in {*settings.queues, *self._kept_gpus} - {queue}:
            limits = settings.limits(other)
            if own.partition in (None, limits.partition):
                gpus -= max(limits.guaranteed_gpus, 0 if idle else self._kept_gpus[other])
        return max(gpus, own.guaranteed_gpus)

    def add(self, holder: Holder) -> None:
        job, gpus = holder.job, holder.total.gpus
        for scope in ((job.request.queue,), (job.request.queue, job.owner)):
            self._used[scope] = self._used[scope].plus(holder.total)
        if not self._has_guarantees or not gpus:
            return
        holder.guaranteed = self.within_guarantee(job.request.queue, gpus)
        if holder.guaranteed or not holder.gives_back:
            self._charged_gpus[job.request.queue] += gpus
        if holder.gives_back:
            (self._within if holder.guaranteed else self._beyond)[job.request.queue].append(holder)
        else:
            self._kept_gpus[job.request.queue] += gpus
            self._rebalance(job.request.queue)

    def remove(self, holder: Holder) -> None:
        job, gpus = holder.job, holder.total.gpus
        for scope in ((job.request.queue,), (job.request.queue, job.owner)):
            self._used[scope] = self._used[scope].minus(holder.total)
        if not self._has_guarantees or not gpus:
            return
        if holder.gives_back:
            (self._within if holder.guaranteed else self._beyond)[job.request.queue].remove(holder)
        else:
            self._kept_gpus[job.request.queue] -= gpus
        if holder.guaranteed or not holder.gives_back:
            self._charged_gpus[job.request.queue] -= gpus
            self._rebalance(job.request.queue)

    def _rebalance(self, queue: str) -> None:
        """The guarantee goes first to jobs that cannot give back, then to the longest running."""
        within, beyond = self._within[queue], self._beyond[queue]
        left = self._settings.limits(queue).guaranteed_gpus - self._charged_gpus[queue]
        while left < 0 and within:
            beyond.insert(0, within.pop())
            left -= self._move(beyond[0], guaranteed=False)
        for holder in list(beyond):
            if left <= 0:
                break
            if holder.total.gpus <= left:
                beyond.remove(holder)
                within.append(holder)
                left -= self._move(holder, guaranteed=True)

    def _move(self, holder: Holder, *, guaranteed: bool) -> int:
        gpus = holder.total.gpus if guaranteed else -holder.total.gpus
        holder.guaranteed = guaranteed
        self._charged_gpus[holder.job.request.queue] += gpus
        self._changed(holder)
        return gpus


def _gpus(count: int) -> Resources:
    return Resources(count, UNLIMITED, UNLIMITED)
