"""Decides when an elastic job grows, and on which nodes it goes on after a resize."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.placement import demand, place_gang, room, without
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.gangs import Constraints, largest_within
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job, State
from yarn_gpu_scheduler.core.model.plans import Stop
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, capacity, total_of
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry, WaitingJobs
from yarn_gpu_scheduler.core.policies import resize_policy

# The size of a worker, the nodes that it accepts, and its queue.
_Kind = tuple[Resources, Constraints, str]


@dataclass(slots=True)
class _SmallJobs:
    """The jobs that could use more workers of one kind, and the room that there is for those."""

    jobs: dict[str, Job] = field(default_factory=dict)
    # Since when there has been room for one more worker, for two more, and so on.
    idle_since_s: list[float] = field(default_factory=list)
    # When one of the jobs may be able to grow, if nothing changes before.
    next_s: float = -math.inf


class Growth:
    """Decides when an elastic job stops in order to go on with more workers.

    Nothing is held for the job while it saves, so a job that comes meanwhile is not delayed.
    """

    def __init__(self, cluster: Cluster, waiting: WaitingJobs) -> None:
        self._cluster, self._waiting = cluster, waiting
        self._small: dict[_Kind, _SmallJobs] = {}
        # By job id, what the jobs that are stopping in order to grow count on getting.
        self._expected: dict[str, dict[str, Resources]] = {}
        self._change_count = 0
        self.next_s = math.inf

    def track(self, job: Job) -> None:
        """Call it after every change to a job that is elastic."""
        group = job.request.groups[0]
        kind = (group.size, group.constraints, job.request.queue)
        if job.status.stop != EndReason.RESIZED and job.id in self._expected:
            del self._expected[job.id]
            self.next_s = -math.inf
        if (
            job.state == State.RUNNING
            and job.workers < job.worker_counts[-1]
            and timing.saves_within(job, self._cluster.settings.max_grace_s)
        ):
            small = self._small.setdefault(kind, _SmallJobs())
            small.jobs[job.id], small.next_s, self.next_s = job, -math.inf, -math.inf
        elif kind in self._small:
            self._small[kind].jobs.pop(job.id, None)
            if not self._small[kind].jobs:
                del self._small[kind]

    def plan(self, now_s: float) -> Stop | None:
        """Returns the next job to stop. Call it once no more waiting jobs can start."""
        cluster = self._cluster
        if not self._small:
            self.next_s = math.inf
        elif now_s >= self.next_s or cluster.change_count != self._change_count:
            for kind, small in self._small.items():
                self._note_room(kind, small, now_s)
            due = [small for small in self._small.values() if now_s >= small.next_s]
            if due and (stop := self._first_to_grow(due, now_s)):
                return stop
            self.next_s = min(small.next_s for small in self._small.values())
            self._change_count = cluster.change_count
        return None

    def nodes_after_resize(
        self, entry: QueueEntry, held: tuple[str, ...], now_s: float
    ) -> tuple[str, ...]:
        """Returns the nodes of a job that has stopped for a resize, and has kept `held`.

        Other nominations are left out of the count. They were planned around what the job keeps,
        and overbook nodes and caps only until their other victims have gone.
        """
        cluster, wanted, master = self._cluster, entry.request_class, self._cluster.settings.master
        free = {
            node: cluster.total[node].less(cluster.other_use[node]).less(cluster.allocated(node))
            for node in entry.class_queue.hosts(cluster.nodes).names.intersection(held)
        }
        nodes = _fitting(held, free, wanted.size, master)
        if len(nodes) < wanted.min_workers:
            # Other jobs have used up the room for a master. That must not cost the job its place.
            nodes = _fitting(held, free, wanted.size, NOTHING)[: wanted.min_workers]
        for cap in cluster.quotas.caps(entry.job, wanted.reclaimable):
            nominated = [each.total for each in cluster.quotas.counted_by(cap) if each.nominated]
            left = cap.limit.minus(cap.used.minus(total_of(nominated))).minus(master)
            nodes = nodes[: left.count_of(wanted.size)]
        if len(nodes) < wanted.min_workers:
            return ()
        most = resize_policy.most_after_shrinking(entry.job, len(nodes), now_s)
        nodes = self.extended(entry, nodes, most)
        # The master is counted on the first node, where a nominated job needs room for one too.
        own = demand(wanted.groups, nodes, NOTHING)
        tight = {n for n in own if not cluster.balance(n).less(own[n]).holds(master.times(2))}
        return tuple(sorted(nodes, key=tight.__contains__))

    def extended(self, entry: QueueEntry, nodes: tuple[str, ...], most: int) -> tuple[str, ...]:
        """Returns the nodes of a job that is about to start, with more that are idle now."""
        nodes += self._more(entry, nodes, most - len(nodes), holds_them=False)
        return nodes[: largest_within(entry.request_class.counts, min(most, len(nodes)))]

    def _note_room(self, kind: _Kind, small: _SmallJobs, now_s: float) -> None:
        cluster, size, since_s = self._cluster, kind[0], small.idle_since_s
        offers = cluster.offers.fitting(size, cluster.nodes.hosts(*kind).names)
        offers = without(offers, _by_node(*self._expected.values()), size)
        count = room(offers, size, cluster.settings.master)
        if count:
            count = min(count, max(job.request.workers for job in small.jobs.values()))
        if count != len(since_s):
            small.idle_since_s = since_s[:count] + [now_s] * (count - len(since_s))
            small.next_s = now_s

    def _first_to_grow(self, due: list[_SmallJobs], now_s: float) -> Stop | None:
        """Tries the jobs in the queue's order. If none grows, it notes when to look again."""
        holdings, next_s = self._cluster.holdings, [math.inf] * len(due)
        jobs = [
            (holdings[job.id].sort_key, index, job)
            for index, small in enumerate(due)
            if small.idle_since_s
            for job in small.jobs.values()
        ]
        for _, index, job in sorted(jobs, key=lambda each: each[0]):
            wait_s = resize_policy.growth_wait_s(job)
            # When the job may take one more worker, two more, and so on.
            ready_s = [
                max(since_s, job.attempts[-1].start_s) + wait_s
                for since_s in due[index].idle_since_s[: job.request.workers - job.workers]
            ]
            if count := bisect_right(ready_s, now_s):
                if stop := self._grow(job, count, now_s):
                    return stop
                # A cap or a planned drain may be in the way, or the gain may be too small.
                next_s[index] = min(next_s[index], now_s + wait_s)
            if count < len(ready_s):
                next_s[index] = min(next_s[index], ready_s[count])
        for small, at_s in zip(due, next_s, strict=True):
            small.next_s = at_s
        return None

    def _grow(self, job: Job, count: int, now_s: float) -> Stop | None:
        cluster, attempt = self._cluster, job.attempts[-1]
        holding = cluster.holdings[job.id]
        entry = self._waiting.entry_for(job, holding.sort_key, now_s)
        if not entry.class_queue.hosts(cluster.nodes).names.issuperset(attempt.nodes):
            return None
        # The job would lose the workers that leave a node no room for a master.
        free = {node: cluster.balance(node).plus(holding.held[node]) for node in attempt.nodes}
        kept = _fitting(attempt.nodes, free, entry.request_class.size, cluster.settings.master)
        more = self._more(entry, kept, count + job.workers - len(kept), holds_them=True)
        workers = len(kept) + len(more)
        grace_s = cluster.settings.max_grace_s
        if not resize_policy.is_worth_growing(job, workers, now_s, grace_s):
            return None
        self._expected[job.id] = demand(job.request.groups, more, NOTHING)
        message = f"It grows from {counted(job.workers, 'worker')}, since there is room for more."
        return Stop(job, message, grace_s, reason=EndReason.RESIZED)

    def _more(
        self, entry: QueueEntry, nodes: tuple[str, ...], count: int, *, holds_them: bool
    ) -> tuple[str, ...]:
        """Places up to `count` workers beside those on `nodes`, to a size that the job can use."""
        cluster, request_class = self._cluster, entry.request_class
        size, master = request_class.size, cluster.settings.master
        own = {} if holds_them else demand(request_class.groups, nodes, NOTHING)
        own_total = NOTHING if holds_them else size.times(len(nodes)).plus(master)
        used = _by_node(own, *self._expected.values())
        hosts = entry.class_queue.hosts(cluster.nodes)
        offers = without(cluster.offers.fitting(size, hosts.names), used, size)
        count = min(count, room(offers, size, master))
        for cap in cluster.quotas.caps(entry.job, request_class.reclaimable):
            uncounted = total_of(
                held
                for job_id, expected in self._expected.items()
                if cap.covers(cluster.holdings[job_id].job)
                for held in expected.values()
            ).plus(own_total)
            count = min(count, cap.limit.minus(cap.used).minus(uncounted).count_of(size))
        count = largest_within(request_class.counts, len(nodes) + count) - len(nodes)
        if count <= 0:
            return ()
        return place_gang(request_class.groups, hosts.by_group, count, offers, master) or ()


def _by_node(*demands: Mapping[str, Resources]) -> dict[str, Resources]:
    """Adds up what several gangs need on each node."""
    used: dict[str, Resources] = {}
    for each in demands:
        for node, held in each.items():
            used[node] = used.get(node, NOTHING).plus(held)
    return used


def _fitting(
    nodes: tuple[str, ...], free: Mapping[str, Resources], size: Resources, master: Resources
) -> tuple[str, ...]:
    """Returns the node of each of these workers that has room in what is `free` there."""
    rooms = Counter({node: capacity(there, size, master) for node, there in free.items()})
    return tuple((Counter(nodes) & rooms).elements())
