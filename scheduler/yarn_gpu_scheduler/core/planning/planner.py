"""Keeps the queue and the cluster in step with the jobs, and says who starts and who stops."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.placement import capacity, demand
from yarn_gpu_scheduler.core.cluster.reservations import Holder
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, State
from yarn_gpu_scheduler.core.model.policy import Policy, Rank
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.planning.candidates import Prospect
from yarn_gpu_scheduler.core.planning.cycle import Round, Start
from yarn_gpu_scheduler.core.planning.holds import hold_on
from yarn_gpu_scheduler.core.planning.timers import Timers
from yarn_gpu_scheduler.core.planning.waiting import Line, Place, Waiting, shape_of

# Order, priority and guarantees can form a ring among three jobs that have not even started.
_MOST_STOPS_AT_ONCE = 4
# Time alone can change a plan, but not so little.
_PLAN_LASTS_S = 0.1


class Admit(NamedTuple):
    job: Job
    nodes: tuple[str, ...]
    yields_to_earlier: bool


class Preempt(NamedTuple):
    job: Job
    message: str
    most_grace_s: float
    # For a priority or a guarantee, rather than to give way.
    displaced: bool


class Planner:
    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self.cluster, self.policy = cluster, policy
        self._settings = cluster.settings
        self.waiting = Waiting(cluster.settings)
        # By job id, the starts that wait for their victims to go.
        self.promises: dict[str, Start] = {}
        # When a job's rank changes, or its back-off ends.
        self.timers = Timers()
        # Something has happened that could let a job start.
        self.stale = False
        self._prospects: dict[Line, Prospect] = {}
        self.last_round = self._empty_round = Round(cluster, {}, policy.strict, 0)
        self._planned_s = -math.inf
        # The jobs that are stopping for others.
        self._returning: dict[str, Place] = {}

    @property
    def anyone_waits(self) -> bool:
        """In the queue, or about to be back in it."""
        claims = self.cluster.claims
        return bool(self.waiting.lines or self.promises or self._returning or claims.anyone_waits)

    def track(self, job: Job, now_s: float) -> None:
        """Call after every change to a job, and when its timer is due."""
        holder, allocation = self.cluster.holders.get(job.id), job.allocation
        is_new = not holder and job.id not in self.waiting.places
        if holder and not (allocation and not holder.promised):
            self._release(holder, now_s)
            holder = None
        self._dequeue(job)
        until_s, queued_as = math.inf, None
        if allocation:
            rank, until_s = self.policy.rank(job, now_s)
            self._hold(job, allocation, holder, rank, now_s)
        elif job.state == State.PENDING and job.retry.not_before_s > now_s:
            until_s = job.retry.not_before_s
        elif job.state == State.PENDING and not hold_on(job, self._settings):
            rank, until_s = self.policy.rank(job, now_s)
            queued_as = rank
            for change_s in (job.retry.no_preemption_until_s, job.retry.avoid_nodes_until_s):
                if change_s > now_s:
                    until_s = min(until_s, change_s)
        if self.cluster.claims.track(job, queued_as) and queued_as is not None:
            self.waiting.add(job, queued_as, now_s)
        # In a burst of submits, most join a line behind a job that has just been passed over.
        is_idle = is_new and 0 <= now_s - self._planned_s < _PLAN_LASTS_S
        self.stale |= not allocation and not (is_idle and self.waiting.is_shadowed(job))
        self.timers.set(job.id, until_s)

    def plan(self, now_s: float) -> Iterator[Admit | Preempt]:
        """Each order must be carried out, and its job tracked, before the next is taken."""
        stops: dict[str, int] = {}
        restless: set[str] = set()
        reranked = False
        for job in self.cluster.claims.settle():
            self.track(job, now_s)
        old_promises = set(self.promises)

        def may_stop_others(job_id: str) -> bool:
            return job_id not in restless and len(self.promises) < self.policy.most_promises

        while self.stale:
            if self.promises:
                yield from self._keep_promises(old_promises, now_s)
            self.stale = False
            if not self.waiting.lines and not self._returning:
                self.last_round = self._empty_round
                return
            walk = Round(self.cluster, self._prospects, self.policy.strict, now_s, may_stop_others)
            self.last_round, self._planned_s = walk, now_s
            firsts = [line.places[0] for line in self.waiting.lines.values()]
            for start in walk.starts(firsts, list(self._returning.values())):
                if not start.victims:
                    yield Admit(
                        start.place.job, start.nodes, start.place.line.shape.yields_to_earlier
                    )
                    continue
                if not reranked and self._rests_on_old_ranks(start, now_s):
                    # Or each victim, ranked afresh as it queues, would go on to stop the next.
                    reranked = self.stale = True
                    for holder in [h for h in self.cluster.holders.values() if not h.promised]:
                        self.track(holder.job, now_s)
                    break
                for victim in start.victims:
                    stops[victim.job.id] = stops.get(victim.job.id, 0) + 1
                    if stops[victim.job.id] >= _MOST_STOPS_AT_ONCE:
                        restless.add(victim.job.id)
                    if victim.promised:
                        self.track(victim.job, now_s)
                    elif not victim.leaving:
                        yield self._preempt(victim, start)
                self._promise(start, now_s)
                if self.stale:
                    break

    def _rests_on_old_ranks(self, start: Start, now_s: float) -> bool:
        """Whether a victim would go first after all, given what the policy has learnt since."""
        return any(
            self.policy.rank(victim.job, now_s).rank < start.place.rank < victim.rank
            for victim in start.victims
            if not (victim.promised or victim.leaving)
        )

    def stop_s(self, victim: Holder, job: Job) -> float:
        """How long `victim` may take to stop for `job`."""
        if victim.promised or not victim.job.attempt:
            return 0
        grace_s = victim.job.status.stop_grace_s or timing.grace_s(victim.job)
        if victim.job.request.priority < job.request.priority:
            return grace_s
        return min(grace_s, self._settings.max_grace_s)

    def longest_stop_s(self, start: Start) -> float:
        return max((self.stop_s(victim, start.place.job) for victim in start.victims), default=0)

    def _promise(self, start: Start, now_s: float) -> None:
        """Hold its nodes for it, so that nobody else takes what its victims free."""
        place, job = start.place, start.place.job
        self._dequeue(job)
        self.timers.set(job.id, math.inf)
        self.promises[job.id] = start
        sizes = job.worker_sizes[: len(start.nodes)]
        held = demand(sizes, start.nodes, self._settings.master)
        total = job.total(len(sizes)).plus(self._settings.master)
        shape, ends_by_s = place.line.shape, now_s + place.span_s
        self.cluster.hold(
            Holder(
                job,
                held,
                total,
                place.rank,
                now_s,
                ends_by_s,
                shape.yields_to_earlier,
                shape.gives_back,
                stoppable=True,
                promised=True,
            )
        )

    def _preempt(self, victim: Holder, start: Start) -> Preempt:
        job, grace_s = start.place.job, self._settings.max_grace_s
        if start.guaranteed and victim.job.request.queue != job.request.queue and victim.gives_back:
            message = f"It gives GPUs back to queue {job.request.queue}, for job {job.id}."
            return Preempt(victim.job, message, grace_s, displaced=True)
        if victim.job.request.priority < job.request.priority:
            message = f"It is preempted for job {job.id}, which has a higher priority."
            return Preempt(victim.job, message, math.inf, displaced=True)
        message = f"It gives way to job {job.id}, which is before it in the queue."
        return Preempt(victim.job, message, grace_s, displaced=False)

    def _keep_promises(self, old: set[str], now_s: float) -> Iterator[Admit]:
        """The `old` ones were made before this event. Each is doubted at most once."""
        holders = self.cluster.holders
        for start in sorted(self.promises.values(), key=lambda start: start.place.rank):
            place, job = start.place, start.place.job
            shape = place.line.shape
            if all(holders.get(victim.job.id) is not victim for victim in start.victims):
                self._release(holders[job.id], now_s)
                if (
                    job.id in old
                    and not shape.yields_to_earlier
                    and self.last_round.held_back_by(place)
                ):
                    old.remove(job.id)
                    # An earlier job has come meanwhile, and this one could not make way for it.
                    self.track(job, now_s)
                elif self._still_fits(start):
                    yield Admit(job, start.nodes, shape.yields_to_earlier)
                elif again := self._leaving_on(start):
                    # Its room is on its way, from jobs that are stopping for others.
                    self._promise(start._replace(victims=again), now_s)
                else:
                    self.track(job, now_s)
            elif self._fits_elsewhere(start):
                self.track(job, now_s)

    def _fits_elsewhere(self, start: Start) -> bool:
        """Then it need not wait for the saves."""
        place, shape = start.place, start.place.line.shape
        # What it is promised is counted as used already.
        caps = self.cluster.quotas.caps(place.job, shape.gives_back)
        return (
            all(cap.most.holds(cap.used) for cap in caps)
            and (shape.yields_to_earlier or not self.last_round.held_back_by(place))
            and len(self.last_round.place_in(place, len(start.nodes)) or ()) == len(start.nodes)
        )

    def _leaving_on(self, start: Start) -> list[Holder]:
        on_node = self.cluster.on_node
        return list({h: None for node in start.nodes for h in on_node[node] if h.leaving})

    def _still_fits(self, start: Start) -> bool:
        cluster, job, master = self.cluster, start.place.job, self._settings.master
        hosts = start.place.line.hosts(cluster.nodes).names
        sizes = job.worker_sizes[: len(start.nodes)]
        wanted = job.total(len(sizes)).plus(master)
        caps = cluster.quotas.caps(job, start.place.line.shape.gives_back)
        return all(cap.excess(wanted) == NOTHING for cap in caps) and all(
            node in hosts and capacity(cluster.free(node), held, master)
            for node, held in demand(sizes, start.nodes, NOTHING).items()
        )

    def _hold(
        self, job: Job, allocation: Allocation, holder: Holder | None, rank: Rank, now_s: float
    ) -> None:
        cluster, settings = self.cluster, self._settings
        ends_by_s = timing.ends_by_s(job, now_s)
        # One whose exits are in doubt stays for as long as its leases do.
        leaving = (
            job.status.stop not in (None, EndReason.TOKENS_EXPIRING)
            and not allocation.outcome
            and ((job.status.stop_grace_s or 0) <= settings.max_grace_s)
        )
        if job.status.stop == EndReason.PREEMPTED and job.id not in self._returning:
            line = Line(shape_of(job, settings, now_s))
            self._returning[job.id] = Place(rank, math.inf, job, line)
        held = None
        if not holder or allocation.claim_s is not None:
            held = demand(
                job.worker_sizes, allocation.nodes, settings.master, allocation.master_node
            )
            if allocation.claim_s is not None or allocation.granted_s:
                cluster.grants.track(job, allocation, settings.master)
        if holder and held in (None, holder.held):
            self.stale |= rank > holder.rank or (leaving and not holder.leaving)
            cluster.update(holder, rank, ends_by_s, leaving)
        elif held:
            if holder:
                cluster.release(holder)
                self.stale = True
            stop_any = settings.limits(job.request.queue).stop_any
            cluster.hold(
                Holder(
                    job,
                    held,
                    job.total().plus(settings.master),
                    rank,
                    allocation.start_s,
                    ends_by_s,
                    allocation.yields_to_earlier,
                    gives_back=allocation.yields_to_earlier or stop_any,
                    stoppable=job.request.can_save or stop_any,
                    leaving=leaving,
                )
            )

    def _dequeue(self, job: Job) -> None:
        if (place := self.waiting.remove(job)) and not place.line.places:
            self._prospects.pop(place.line, None)

    def _release(self, holder: Holder, now_s: float) -> None:
        self.cluster.release(holder)
        self.cluster.grants.forget(holder.job, now_s)
        self.promises.pop(holder.job.id, None)
        self._returning.pop(holder.job.id, None)
