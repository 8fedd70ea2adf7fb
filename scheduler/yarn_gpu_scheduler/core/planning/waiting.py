"""The waiting jobs, grouped into class queues of jobs that ask for the same.

If the head of a class queue cannot start, the jobs behind it cannot either. So the cost of planning
grows with the number of classes, and not with the number of jobs.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.nodes import GangHosts, Nodes
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.gangs import Group, gang_total
from yarn_gpu_scheduler.core.model.guesses import Guesses, Kinds, kinds_of
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import Policy, SortKey
from yarn_gpu_scheduler.core.model.resources import Resources, least_of

_SORT_KEY = attrgetter("sort_key")
# A guess is a mean, which a few long jobs raise, so most jobs end a little before it.
_TYPICAL_SHARE = 0.9


class RequestClass(NamedTuple):
    """Everything that decides whether a job can start, except its sort key and its time limit."""

    groups: tuple[Group, ...]
    # The sizes that the gang may have, ascending.
    counts: Sequence[int]
    is_elastic: bool
    queue: str
    # The owner is set only in a queue that caps each user.
    owner: str
    priority: int
    yields_to_earlier: bool
    reclaimable: bool
    may_preempt: bool
    # The job does not preempt jobs of its own priority that had started by this time.
    spares_until_s: float

    @property
    def workers(self) -> int:
        return self.counts[-1]

    @property
    def min_workers(self) -> int:
        return self.counts[0]

    @property
    def size(self) -> Resources:
        """What each worker needs at least, whichever group it is in."""
        groups = self.groups
        return groups[0].size if len(groups) == 1 else least_of(group.size for group in groups)

    @property
    def needs_gpus(self) -> bool:
        return any(group.size.gpus for group in self.groups)

    @property
    def smallest(self) -> list[tuple[Group, int]]:
        """Each group, with the workers that it has in the smallest gang."""
        return [(group, min(group.workers, self.counts[0])) for group in self.groups]

    @property
    def least(self) -> Resources:
        """The resources of the smallest gang."""
        return gang_total(self.groups, self.counts[0])

    @property
    def claimed_gpus(self) -> int:
        """The GPUs that count against a guarantee. An elastic job claims only what it must have."""
        return gang_total(self.groups, self.counts[0 if self.is_elastic else -1]).gpus


def avoiding(groups: tuple[Group, ...], nodes: tuple[str, ...]) -> tuple[Group, ...]:
    """Returns groups that also stay off these nodes."""
    if not nodes:
        return groups
    return tuple(
        replace(
            group, constraints=replace(group.constraints, avoid=group.constraints.avoid + nodes)
        )
        for group in groups
    )


@dataclass(slots=True, eq=False)
class ClassQueue:
    """The waiting jobs of one request class, in the order of their sort keys."""

    request_class: RequestClass
    entries: list["QueueEntry"] = field(default_factory=list)
    # The `max_run_s` of every entry, shortest first.
    max_runs_s: list[float] = field(default_factory=list)
    _hosts: tuple[int, GangHosts] | None = None

    def hosts(self, nodes: Nodes) -> GangHosts:
        if not self._hosts or self._hosts[0] != nodes.version:
            wanted = self.request_class
            hosts = nodes.gang_hosts(wanted.groups, wanted.min_workers, wanted.queue)
            self._hosts = (nodes.version, hosts)
        return self._hosts[1]

    def next_after(self, sort_key: SortKey, longest_s: float = math.inf) -> "QueueEntry | None":
        """Returns the next entry whose limit lets it run for at most that long."""
        if self.entries and self.max_runs_s[0] <= longest_s:
            for index in range(
                bisect_right(self.entries, sort_key, key=_SORT_KEY), len(self.entries)
            ):
                if self.entries[index].max_run_s <= longest_s:
                    return self.entries[index]
        return None

    def next_likely_within(
        self, sort_key: SortKey, longest_s: float, guesses: Guesses, depth: int
    ) -> "QueueEntry | None":
        """Returns the next entry that its limit or a guess says will run for at most that long.

        Only the next `depth` entries get a guess.
        """
        first = bisect_right(self.entries, sort_key, key=_SORT_KEY)
        for entry in self.entries[first : first + depth]:
            if ends_within(entry, guesses.run_s(entry.kinds), longest_s):
                return entry
        return self.next_after(sort_key, longest_s)


class QueueEntry(NamedTuple):
    """One waiting job in its class queue."""

    sort_key: SortKey
    # The longest that the job could hold its nodes.
    max_run_s: float
    job: Job
    class_queue: ClassQueue
    # The jobs from whose run times this job's is guessed.
    kinds: Kinds = ()

    @property
    def request_class(self) -> RequestClass:
        return self.class_queue.request_class


def ends_within(entry: QueueEntry, guess_s: float, window_s: float) -> bool:
    """Whether a job is likely to end in time, by its limit or by a guess of its run time."""
    return entry.max_run_s <= window_s or guess_s * _TYPICAL_SHARE <= window_s


class WaitingJobs:
    """All the jobs that are in the queue, indexed by request class and by id."""

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster, self._strict, self._by_shares = cluster, policy.strict, bool(policy.shares)
        self.class_queues: dict[RequestClass, ClassQueue] = {}
        # Each entry is kept under its job's id.
        self.entries: dict[str, QueueEntry] = {}

    def class_of(self, job: Job, now_s: float) -> RequestClass:
        cluster, request, counts = self._cluster, job.request, job.worker_counts
        limits = cluster.settings.limits(request.queue)
        yields_to_earlier = timing.saves_within(job, cluster.settings.max_grace_s)
        if request.is_elastic and not yields_to_earlier:
            # It could not give more workers back in time.
            counts = counts[:1]
        elif len(counts) > 1 and request.devices and request.gpus:
            most = cluster.pinned_devices.usable_gpus(job) // request.groups[0].size.gpus
            counts = counts[: max(1, bisect_right(counts, most))]
        failed_on = job.retry.failed_on if now_s < job.retry.avoid_nodes_until_s else ()
        return RequestClass(
            avoiding(request.groups, failed_on + cluster.health.maintenance.closed_to(job, now_s)),
            counts,
            request.is_elastic,
            request.queue,
            "" if limits.max_gpus_per_user is None else job.owner,
            request.priority,
            yields_to_earlier,
            yields_to_earlier or limits.stop_any,
            not self._strict and now_s >= job.retry.no_preemption_until_s,
            -math.inf if job.status.displaced_s is None else job.status.displaced_s,
        )

    def entry_for(self, job: Job, sort_key: SortKey, now_s: float) -> QueueEntry:
        """Returns the entry that the job would get, without adding it."""
        request_class = self.class_of(job, now_s)
        if self._by_shares and sort_key.level:
            # Before its turn a job stops nobody of its priority, so it needs no class of its own.
            request_class = request_class._replace(spares_until_s=-math.inf)
        class_queue = self.class_queues.get(request_class) or ClassQueue(request_class)
        return QueueEntry(sort_key, timing.ends_by_s(job, 0), job, class_queue, kinds_of(job))

    def add(self, job: Job, sort_key: SortKey, now_s: float) -> None:
        entry = self.entries[job.id] = self.entry_for(job, sort_key, now_s)
        class_queue = entry.class_queue
        if not class_queue.entries:
            self.class_queues[class_queue.request_class] = class_queue
        insort(class_queue.entries, entry, key=_SORT_KEY)
        insort(class_queue.max_runs_s, entry.max_run_s)

    def remove(self, job: Job) -> QueueEntry | None:
        if entry := self.entries.pop(job.id, None):
            class_queue = entry.class_queue
            del class_queue.entries[bisect_left(class_queue.entries, entry.sort_key, key=_SORT_KEY)]
            del class_queue.max_runs_s[bisect_right(class_queue.max_runs_s, entry.max_run_s) - 1]
            if not class_queue.entries:
                del self.class_queues[class_queue.request_class]
        return entry

    def move(self, entry: QueueEntry, sort_key: SortKey) -> None:
        entries = entry.class_queue.entries
        del entries[bisect_left(entries, entry.sort_key, key=_SORT_KEY)]
        self.entries[entry.job.id] = entry = entry._replace(sort_key=sort_key)
        insort(entries, entry, key=_SORT_KEY)

    def heads(self) -> list[QueueEntry]:
        """Returns the first entry of each class queue, in no particular order."""
        return [class_queue.entries[0] for class_queue in self.class_queues.values()]

    def ahead_of(self, sort_key: SortKey) -> list[QueueEntry]:
        """Returns the entries that sort before the key, in no particular order."""
        return [
            entry
            for class_queue in self.class_queues.values()
            for entry in class_queue.entries[
                : bisect_left(class_queue.entries, sort_key, key=_SORT_KEY)
            ]
        ]
