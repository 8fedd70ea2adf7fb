"""Estimates a waiting job's start: from time limits, or else from learnt run times."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.core.cluster.holdings import Scope, scopes_of
from yarn_gpu_scheduler.core.cluster.pinned_devices import DEVICES
from yarn_gpu_scheduler.core.cluster.placement import Offers, demand, place_gang
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.queries import Wait, Why
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.cycle import SchedulingCycle, Start
from yarn_gpu_scheduler.core.planning.planner import Planner
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry

# An estimate blocks the scheduler while it is computed, so its work is limited.
_MAX_JOBS_AHEAD = 2000
_MAX_YEARS = 100
_BEYOND = {
    "USER_CAP": "more than its queue allows one user",
    "QUEUE_CAP": "more than its queue's cap",
    "QUEUE_SHARE": "guaranteed to other queues",
    "YARN_LIMIT": "more than its YARN queue has left",
}


def estimate(planner: Planner, job: Job, wait: Wait, now_s: float) -> Why:
    own = planner.entry_of(job, now_s)
    own = own._replace(sort_key=planner.true_key(own, now_s))
    ahead = sorted(planner.ahead_of(own.sort_key, now_s), key=lambda entry: entry.sort_key)
    nominated = sum(start.entry.sort_key < own.sort_key for start in planner.nominations.values())
    why = Why(1 + len(ahead) + (0 if job.id in planner.nominations else nominated), *wait)
    if wait.reason in ("CLUSTER_UNREACHABLE", "NODES_MISSING", "MAINTENANCE"):
        return why._replace(no_estimate="Nothing says when the nodes that it needs will be there.")
    if wait.reason == DEVICES:
        return why._replace(no_estimate="It waits for particular GPUs.")
    start = planner.nominations.get(job.id)
    if not start and job.id not in planner.waiting.entries and job.retry.not_before_s <= now_s:
        start = _start_at_once(planner, own, now_s)
        if start and start.victims:
            verb = "shrink" if all(start.victims.values()) else "stop"
            message = f"It would {verb} {counted(len(start.victims), 'job')} and then start."
            why = why._replace(reason="PREEMPTING", message=message)
        elif start:
            why = why._replace(reason="", message="It would start at once.")
    if start:
        return why._replace(start_s=now_s + planner.longest_stop_s(start), nodes=start.nodes)
    by_limits = _unless_too_far(_Forecast(planner, own, now_s, guess=False).play(ahead, why), now_s)
    if by_limits.start_s is None:
        guessed = _unless_too_far(
            _Forecast(planner, own, now_s, guess=True).play(ahead, why), now_s
        )
        if guessed.start_s is not None:
            return guessed._replace(start_is_guess=True)
    return by_limits


def _unless_too_far(why: Why, now_s: float) -> Why:
    """Drops an estimate that is too far off to mean anything, or to be written as a date."""
    if why.start_s is None or why.start_s - now_s <= _MAX_YEARS * 365 * 86400:
        return why
    cause = f"The time limits of the jobs before it add up to over {_MAX_YEARS} years."
    return why._replace(start_s=None, nodes=(), no_estimate=cause)


def _start_at_once(planner: Planner, own: QueueEntry, now_s: float) -> Start | None:
    """Returns what the next scheduling cycle would decide if the job were submitted now."""
    reservations = planner.reservations and planner.reservations.copy()
    dry_run = SchedulingCycle(planner.cluster, {}, planner.policy.strict, reservations, now_s)
    for head in sorted(head for head in planner.waiting.heads() if head.sort_key < own.sort_key):
        dry_run.decide(head)
    return dry_run.decide(own)


class _Ending(NamedTuple):
    """The time at which a job in the forecast frees its resources."""

    at_s: float
    order: int
    job: Job
    held: Mapping[str, Resources]
    total: Resources
    # The GPUs that the job could not give back to another queue.
    kept_gpus: int


class _Forecast:
    """Plays the queue forward in order, to find when one job starts.

    Only that job passes others. Later jobs are left out.
    """

    def __init__(self, planner: Planner, own: QueueEntry, now_s: float, *, guess: bool) -> None:
        """With `guess`, jobs end when they are likely to. Otherwise they run to their limits."""
        cluster = self._cluster = planner.cluster
        self._planner, self._guess, self._asked_s = planner, guess, now_s
        self._own, self._now_s = own, now_s
        self._hosts = own.class_queue.hosts(cluster.nodes)
        self._offers = Offers()
        self._held: dict[str, Resources] = dict(cluster.other_use)
        self._used: dict[Scope, Resources] = defaultdict(Resources)
        self._kept_gpus: Counter[str] = Counter()
        self._endings: list[_Ending] = []
        self._order = itertools.count()
        # How long the jobs that this job would preempt may take to save.
        self._grace_s = 0.0
        for name in cluster.total:
            self._offer(name)
        guaranteed = cluster.quotas.within_guarantee(
            own.job.request.queue, own.request_class.claimed_gpus
        )
        candidates = PreemptionCandidates(
            cluster, own.request_class, self._hosts, own.sort_key, guaranteed
        )
        for holding in cluster.holdings.values():
            job, end_s = holding.job, min(holding.ends_by_s, now_s + self._likely_s(holding.job))
            kept_gpus = 0 if holding.reclaimable else holding.total.gpus
            if not planner.policy.strict and candidates.may_stop(holding):
                self._grace_s = max(self._grace_s, planner.stop_s(holding, own.job))
                if kept_gpus and not holding.terminating:
                    # No job is stopped to make room in a queue's share.
                    self._hold(job, {}, NOTHING, end_s, kept_gpus)
            elif holding.lasting_total != holding.total:
                self._grace_s = max(self._grace_s, planner.stop_s(holding, own.job, shrinks=True))
                held = {node: holding.lasting(node) for node in holding.held}
                self._hold(job, held, holding.lasting_total, end_s, kept_gpus)
            else:
                self._hold(job, holding.held, holding.total, end_s, kept_gpus)

    def play(self, ahead: list[QueueEntry], why: Why) -> Why:
        own, nodes = self._own, self._cluster.nodes
        rivals = [
            entry
            for entry in ahead
            if (hosts := entry.class_queue.hosts(nodes)).fits
            and (hosts is self._hosts or not hosts.names.isdisjoint(self._hosts.names))
            and (entry.job.request.queue == own.job.request.queue or not self._over_cap(entry))
        ]
        if len(rivals) > _MAX_JOBS_AHEAD:
            return why._replace(no_estimate=f"More than {_MAX_JOBS_AHEAD} jobs are before it.")
        # A rival that is no larger would take any room before this job could.
        gpus = own.job.total().gpus
        last_small = max(
            (i for i, r in enumerate(rivals) if r.job.total().gpus <= gpus), default=-1
        )
        for index, rival in enumerate(rivals):
            while not (placed := self._place(rival)):
                if index > last_small and self._may_pass(rival) and (placed := self._place(own)):
                    return why._replace(start_s=self._now_s + self._grace_s, nodes=placed)
                if not self._end_next_job():
                    return why._replace(no_estimate=self._why_no_estimate(rival))
            self._start(rival, placed)
        self._now_s = max(self._now_s, own.job.retry.not_before_s)
        while not (placed := self._place(own)):
            if not self._end_next_job():
                return why._replace(no_estimate=self._why_no_estimate(own))
        return why._replace(start_s=self._now_s + self._grace_s, nodes=placed)

    def _likely_s(self, job: Job) -> float:
        return self._planner.guesses.left_s(job, self._asked_s) if self._guess else math.inf

    def _may_pass(self, rival: QueueEntry) -> bool:
        """Whether the job could start before a blocked rival, at the forecast's time."""
        planner, own = self._planner, self._own
        if planner.policy.strict or self._now_s < own.job.retry.not_before_s:
            return False
        if own.request_class.yields_to_earlier:
            return True
        reservations = planner.reservations
        return bool(reservations and self._now_s < reservations.due_s(rival, self._asked_s))

    def _place(self, entry: QueueEntry) -> tuple[str, ...] | None:
        """Returns the nodes on which the job could start at the forecast's time, if any."""
        if self._over_cap(entry):
            return None
        request_class, master = entry.request_class, self._cluster.settings.master
        offers = self._offers.fitting(request_class.size, self._open_to(entry))
        hosts = entry.class_queue.hosts(self._cluster.nodes).by_group
        return place_gang(request_class.groups, hosts, request_class.min_workers, offers, master)

    def _end_next_job(self) -> bool:
        """Advances the time to the next end of a job. Returns False if no job has an end."""
        if not self._endings or self._endings[0].at_s == math.inf:
            return False
        ending = heapq.heappop(self._endings)
        self._now_s = max(self._now_s, ending.at_s)
        self._kept_gpus[ending.job.request.queue] -= ending.kept_gpus
        for scope in scopes_of(ending.job):
            self._used[scope] = self._used[scope].minus(ending.total)
        for name in ending.held.keys() & self._held.keys():
            self._held[name] = self._held[name].minus(ending.held[name])
            self._offer(name)
        return True

    def _start(self, entry: QueueEntry, nodes: tuple[str, ...]) -> None:
        request_class, master = entry.request_class, self._cluster.settings.master
        held = demand(request_class.groups, nodes, master)
        total = request_class.least.plus(master)
        end_s = self._now_s + self._grace_s + min(entry.max_run_s, self._likely_s(entry.job))
        self._hold(entry.job, held, total, end_s, 0 if request_class.reclaimable else total.gpus)

    def _open_to(self, entry: QueueEntry) -> frozenset[str]:
        """Returns the nodes that the job could use at the forecast's time."""
        hosts = entry.class_queue.hosts(self._cluster.nodes).names
        closed = self._cluster.health.maintenance.closed_to(entry.job, self._now_s)
        return hosts.difference(closed) if closed else hosts

    def _over_cap(self, entry: QueueEntry) -> Cap | None:
        request_class, quotas = entry.request_class, self._cluster.quotas
        master = self._cluster.settings.master
        wanted = request_class.least.plus(master)
        for cap in quotas.caps(entry.job, request_class.reclaimable):
            limit, used = cap.limit, self._used[cap.scope]
            if cap.reason == "QUEUE_SHARE":
                keepable_gpus = quotas.keepable_gpus(request_class.queue, kept_gpus=self._kept_gpus)
                limit = limit._replace(gpus=keepable_gpus)
                used = Resources(self._kept_gpus[request_class.queue])
            if (then := cap._replace(limit=limit, used=used)).excess(wanted) != NOTHING:
                return then
        return None

    def _hold(
        self, job: Job, held: Mapping[str, Resources], total: Resources, end_s: float, kept: int
    ) -> None:
        heapq.heappush(self._endings, _Ending(end_s, next(self._order), job, held, total, kept))
        self._kept_gpus[job.request.queue] += kept
        for scope in scopes_of(job):
            self._used[scope] = self._used[scope].plus(total)
        for name in held.keys() & self._held.keys():
            self._held[name] = self._held[name].plus(held[name])
            self._offer(name)

    def _offer(self, name: str) -> None:
        node = self._cluster.nodes.facts[name]
        self._offers.set(name, node.total.minus(self._held[name]), node.total, node.rack)

    def _why_no_estimate(self, entry: QueueEntry) -> str:
        """Says what still keeps a job from starting when every time limit has passed."""
        what = (
            "What it needs" if entry is self._own else f"What job {entry.job.id}, before it, needs"
        )
        cap = self._over_cap(entry)
        if holders := self._counted_by(cap) if cap else self._in_the_way(entry):
            endless, example = counted(len(holders), "job"), min(holders).job.id
            return f"{what} may be held by {endless} with no time limit, such as {example}."
        if not cap and self._open_to(entry) != entry.class_queue.hosts(self._cluster.nodes).names:
            return f"{what} may not be free in time before a planned drain."
        return f"{what} is {_BEYOND[cap.reason] if cap else 'used by other YARN applications'}."

    def _counted_by(self, cap: Cap) -> list[_Ending]:
        """Returns the jobs whose end would make room under a cap."""
        if cap.reason != "QUEUE_SHARE":
            within = [each for each in self._endings if cap.scope in scopes_of(each.job)]
            return [each for each in within if each.total.gpus or cap.reason == "YARN_LIMIT"]
        limits = self._cluster.settings.limits
        return [
            each
            for each in self._endings
            for queue in [each.job.request.queue]
            if each.kept_gpus
            and ((queue,) == cap.scope or self._kept_gpus[queue] > limits(queue).guaranteed_gpus)
        ]

    def _in_the_way(self, entry: QueueEntry) -> list[_Ending]:
        """Returns the jobs that hold some of what a job lacks, on the nodes that it accepts."""
        request_class, master = entry.request_class, self._cluster.settings.master
        hosts = self._open_to(entry)
        free = [self._offers.free(name).minus(master) for name in hosts]
        lacking = [
            resource
            for resource in request_class.least.names()
            for group, workers in request_class.smallest
            if (need := group.size.of(resource))
            and sum(each.of(resource) // need for each in free) < workers
        ]
        # If GPUs are lacking, a job that holds none of them is not the cause.
        resources = lacking[:1] or request_class.least.names()
        return [
            each
            for each in self._endings
            if any(each.held[name].of(r) for name in each.held.keys() & hosts for r in resources)
        ]
