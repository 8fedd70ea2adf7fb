"""Estimates a waiting job's latest start, if every job before it runs to its time limit."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.core.cluster.pinned_devices import DEVICES
from yarn_gpu_scheduler.core.cluster.placement import Offers, demand, place_gang
from yarn_gpu_scheduler.core.cluster.reservations import Scope
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.queries import Wait, Why
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.cycle import SchedulingCycle, Start
from yarn_gpu_scheduler.core.planning.planner import Planner
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry

# An estimate blocks the scheduler while it is computed, so its work is limited.
_MAX_JOBS_AHEAD = 2000


def estimate(planner: Planner, job: Job, wait: Wait, now_s: float) -> Why:
    own = planner.waiting.entries.get(job.id) or planner.waiting.entry_for(
        job, planner.policy.sort_key(job, now_s).sort_key, now_s
    )
    ahead = sorted(planner.waiting.ahead_of(own.sort_key), key=lambda entry: entry.sort_key)
    nominated = sum(start.entry.sort_key < own.sort_key for start in planner.nominations.values())
    why = Why(1 + len(ahead) + (0 if job.id in planner.nominations else nominated), *wait)
    if wait.reason in ("CLUSTER_UNREACHABLE", "NODES_MISSING"):
        return why._replace(no_estimate="Nothing says when the nodes that it needs will be there.")
    if wait.reason == DEVICES:
        return why._replace(no_estimate="It waits for particular GPUs.")
    start = planner.nominations.get(job.id)
    if not start and job.id not in planner.waiting.entries and job.retry.not_before_s <= now_s:
        start = _start_at_once(planner, own, now_s)
        if start and start.victims:
            message = f"It would stop {counted(len(start.victims), 'job')} and then start."
            why = why._replace(reason="PREEMPTING", message=message)
        elif start:
            why = why._replace(reason="", message="It would start at once.")
    if start:
        return why._replace(start_s=now_s + planner.longest_stop_s(start), nodes=start.nodes)
    return _Forecast(planner, own, now_s).play(ahead, why)


def _start_at_once(planner: Planner, own: QueueEntry, now_s: float) -> Start | None:
    """Returns what the next scheduling cycle would decide if the job were submitted now."""
    dry_run = SchedulingCycle(planner.cluster, {}, planner.policy.strict, now_s)
    firsts = [class_queue.entries[0] for class_queue in planner.waiting.class_queues.values()]
    for first in sorted(first for first in firsts if first.sort_key < own.sort_key):
        dry_run.decide(first)
    return dry_run.decide(own)


class _Ending(NamedTuple):
    """The time at which a job in the forecast frees its resources."""

    at_s: float
    order: int
    job: Job
    held: Mapping[str, Resources]
    total: Resources


class _Forecast:
    """Plays the queue forward in strict order, to find when one job starts.

    Backfilled jobs are left out, because they cannot delay that job.
    """

    def __init__(self, planner: Planner, own: QueueEntry, now_s: float) -> None:
        cluster = self._cluster = planner.cluster
        self._own, self._now_s = own, now_s
        self._hosts = own.class_queue.hosts(cluster.nodes)
        self._offers = Offers()
        self._held: dict[str, Resources] = dict(cluster.other_use)
        self._used: dict[Scope, Resources] = defaultdict(Resources)
        self._endings: list[_Ending] = []
        self._order = itertools.count()
        # How long the jobs that this job would preempt may take to save.
        self._grace_s = 0.0
        for name in cluster.total:
            self._offer(name)
        guaranteed = cluster.quotas.within_guarantee(own.job.request.queue, own.job.total().gpus)
        candidates = PreemptionCandidates(
            cluster, own.request_class, self._hosts, own.sort_key, guaranteed
        )
        for reservation in cluster.reservations.values():
            if not planner.policy.strict and candidates.may_stop(reservation):
                self._grace_s = max(self._grace_s, planner.stop_s(reservation, own.job))
            else:
                self._hold(
                    reservation.job, reservation.held, reservation.total, reservation.ends_by_s
                )

    def play(self, ahead: list[QueueEntry], why: Why) -> Why:
        own, nodes = self._own, self._cluster.nodes
        rivals = [
            entry
            for entry in ahead
            if (hosts := entry.class_queue.hosts(nodes)).room >= entry.request_class.min_workers
            and (hosts is self._hosts or not hosts.names.isdisjoint(self._hosts.names))
            and (entry.job.request.queue == own.job.request.queue or not self._over_cap(entry))
        ]
        if len(rivals) > _MAX_JOBS_AHEAD:
            return why._replace(no_estimate=f"More than {_MAX_JOBS_AHEAD} jobs are before it.")
        for rival in rivals:
            if not self._start(rival):
                return why._replace(no_estimate=self._unknown(f"job {rival.job.id}, before it,"))
        self._now_s = max(self._now_s, own.job.retry.not_before_s)
        if not (placed := self._start(own)):
            return why._replace(no_estimate=self._unknown("it"))
        return why._replace(start_s=self._now_s + self._grace_s, nodes=placed)

    def _start(self, first: QueueEntry) -> tuple[str, ...] | None:
        """Advances the time until the job fits, and starts it. Returns None if it never fits."""
        request_class, master = first.request_class, self._cluster.settings.master
        hosts = first.class_queue.hosts(self._cluster.nodes).names
        while self._over_cap(first) or not (
            nodes := place_gang(
                request_class.size,
                request_class.min_workers,
                self._offers.holding(request_class.size, hosts),
                master,
            )
        ):
            if not self._endings or self._endings[0].at_s == math.inf:
                return None
            ending = heapq.heappop(self._endings)
            self._now_s = max(self._now_s, ending.at_s)
            for scope in _scopes(ending.job):
                self._used[scope] = self._used[scope].minus(ending.total)
            for name in ending.held.keys() & self._held.keys():
                self._held[name] = self._held[name].minus(ending.held[name])
                self._offer(name)
        held = demand([request_class.size] * request_class.min_workers, nodes, master)
        total = request_class.size.times(request_class.min_workers).plus(master)
        self._hold(first.job, held, total, self._now_s + self._grace_s + first.max_run_s)
        return nodes

    def _over_cap(self, first: QueueEntry) -> bool:
        request_class = first.request_class
        master = self._cluster.settings.master
        wanted = request_class.size.times(request_class.min_workers).plus(master)
        return any(
            cap._replace(used=self._used[cap.scope]).excess(wanted) != NOTHING
            for cap in self._cluster.quotas.caps(first.job, request_class.reclaimable)
        )

    def _hold(
        self, job: Job, held: Mapping[str, Resources], total: Resources, end_s: float
    ) -> None:
        heapq.heappush(self._endings, _Ending(end_s, next(self._order), job, held, total))
        for scope in _scopes(job):
            self._used[scope] = self._used[scope].plus(total)
        for name in held.keys() & self._held.keys():
            self._held[name] = self._held[name].plus(held[name])
            self._offer(name)

    def _offer(self, name: str) -> None:
        node = self._cluster.nodes.facts[name]
        self._offers.set(name, node.total.minus(self._held[name]), node.total, node.rack)

    def _unknown(self, who: str) -> str:
        if not self._endings:
            return f"What {who} needs is used by other YARN applications, or over a limit."
        endless = counted(len(self._endings), "job")
        example = self._endings[0].job.id
        return f"What {who} needs may be held by {endless} with no time limit, such as {example}."


def _scopes(job: Job) -> tuple[Scope, Scope]:
    return (job.request.queue,), (job.request.queue, job.owner)
