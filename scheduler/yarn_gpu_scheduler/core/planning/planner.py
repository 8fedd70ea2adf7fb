"""Keeps the queue and the cluster in step with the jobs, and says who starts and who stops."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.placement import capacity, demand
from yarn_gpu_scheduler.core.cluster.reservations import Holder
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, State
from yarn_gpu_scheduler.core.model.plans import Admit, Plan, Preempt
from yarn_gpu_scheduler.core.model.policy import Policy, Rank
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.planning.candidates import Prospect
from yarn_gpu_scheduler.core.planning.cycle import Round, Start
from yarn_gpu_scheduler.core.planning.holds import hold_on
from yarn_gpu_scheduler.core.planning.timers import Timers
from yarn_gpu_scheduler.core.planning.waiting import Line, Place, Waiting, shape_of

# Order, priority and guarantees can form a ring among three jobs that have not even started.
_MOST_STOPS_AT_ONCE = 4


@dataclass(slots=True)
class _Progress:
    """How far the planning for the current event has got."""

    # The jobs that were nominated before this event. Each can lose its nomination only once.
    old_promises: set[str]
    # The nominations that have yet to be checked before the next cycle begins.
    unchecked: deque[Start] = field(default_factory=deque)
    cycle: Round | None = None
    # The job that the last plan preempted others for. It is nominated once they have been told.
    nominee: Start | None = None
    # How often each job has been a victim.
    stops: Counter[str] = field(default_factory=Counter)
    reranked: bool = False


class Planner:
    """Decides which waiting job starts next, and which jobs stop for it. It never changes a job.

    The scheduler tells it of every change to a job with `track`, and then calls `plan` until there
    is no plan left.
    """

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self.cluster, self.policy = cluster, policy
        self._settings = cluster.settings
        self.waiting = Waiting(cluster.settings)
        # By job id, the starts that wait for their victims to go.
        self.promises: dict[str, Start] = {}
        # When a job's rank changes, or its back-off ends.
        self.timers = Timers()
        # Something has happened that could let a job start.
        self._stale = False
        self._prospects: dict[Line, Prospect] = {}
        self.last_round = self._empty_round = Round(cluster, {}, policy.strict, 0)
        self._progress: _Progress | None = None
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
        if holder and not (allocation and holder.allocation_number == allocation.number):
            self._release(holder, now_s)
            holder, self._stale = None, True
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
        self._stale |= not allocation
        self.timers.set(job.id, until_s)

    def cluster_changed(self) -> None:
        """Call after a change to the nodes or the limits that could let a job start."""
        self._stale = True

    def plan(self, now_s: float) -> Plan | None:
        """Returns the next plan, or None if no more jobs can start now.

        The caller applies the plan, and tracks the jobs that it changed, before calling again.
        """
        if self._progress is None:
            for job in self.cluster.claims.settle():
                self.track(job, now_s)
            if not self._stale:
                return None
            self._progress = _Progress(set(self.promises))
            self._end_cycle(self._progress)
        progress = self._progress
        while True:
            if progress.nominee:
                self._promise(progress.nominee, now_s)
                progress.nominee = None
                if self._stale:
                    self._end_cycle(progress)
            while progress.unchecked:
                nomination = progress.unchecked.popleft()
                if admit := self._check_nomination(nomination, progress.old_promises, now_s):
                    return admit
            progress.cycle = progress.cycle or self._begin_cycle(progress, now_s)
            if progress.cycle and (start := progress.cycle.next_start()):
                if plan := self._plan_for(start, progress, now_s):
                    return plan
            elif self._stale:
                self._end_cycle(progress)
            else:
                self._progress = None
                return None

    def _begin_cycle(self, progress: _Progress, now_s: float) -> Round | None:
        self._stale, self.last_round = False, self._empty_round
        if not self.waiting.lines and not self._returning:
            return None

        stops = progress.stops

        def may_stop_others(job_id: str) -> bool:
            preempted_too_often = stops[job_id] >= _MOST_STOPS_AT_ONCE
            return not preempted_too_often and len(self.promises) < self.policy.most_promises

        cycle = Round(self.cluster, self._prospects, self.policy.strict, now_s, may_stop_others)
        firsts = [line.places[0] for line in self.waiting.lines.values()]
        cycle.begin(firsts, list(self._returning.values()))
        self.last_round = cycle
        return cycle

    def _end_cycle(self, progress: _Progress) -> None:
        """Makes planning start over: first the nominations, then the queue from its head."""
        progress.cycle = None
        progress.unchecked.extend(sorted(self.promises.values(), key=lambda s: s.place.rank))

    def _plan_for(self, start: Start, progress: _Progress, now_s: float) -> Plan | None:
        if not start.victims:
            return Admit(start.place.job, start.nodes, start.place.line.shape.yields_to_earlier)
        if not progress.reranked and self._rests_on_old_ranks(start, now_s):
            # Otherwise each victim would get a better key as it queues, and preempt the next one.
            progress.reranked = self._stale = True
            for holder in [h for h in self.cluster.holders.values() if not h.promised]:
                self.track(holder.job, now_s)
            self._end_cycle(progress)
            return None
        progress.nominee = start
        progress.stops.update(victim.job.id for victim in start.victims)
        for victim in start.victims:
            if victim.promised:
                self.track(victim.job, now_s)
        return [self._preempt(v, start) for v in start.victims if not (v.promised or v.leaving)]

    def may_stay(self, job: Job, now_s: float) -> bool:
        """Whether it is stopping at its slice's end, and would be admitted to the same nodes again."""
        attempt, allocation, cluster = job.attempt, job.allocation, self.cluster
        if not (attempt and allocation and job.status.stop == EndReason.TIME_SLICE):
            return False
        if self.anyone_waits or allocation.outcome:
            return False
        if job.time_left_s is not None and job.time_left_s <= now_s - attempt.start_s:
            return False
        # New tokens cost least between slices.
        lifetime_s = cluster.settings.token_lifetime_s
        if (
            lifetime_s
            and now_s + (job.request.time_slice_s or 0) > allocation.start_s + lifetime_s / 2
        ):
            return False
        # The queues may have been reloaded since it was admitted.
        caps = cluster.quotas.caps(job, cluster.holders[job.id].gives_back)
        return (
            not hold_on(job, cluster.settings)
            and all(cap.most.holds(cap.used) for cap in caps)
            and cluster.nodes.hosts(
                job.request.size, job.request.constraints, job.request.queue
            ).names
            >= {*allocation.nodes}
        )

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

    def _check_nomination(self, start: Start, old: set[str], now_s: float) -> Admit | None:
        """Admits a nominated job whose victims have gone, or queues it again if that is better."""
        holders, place, job = self.cluster.holders, start.place, start.place.job
        if any(holders.get(victim.job.id) is victim for victim in start.victims):
            if self._fits_elsewhere(start):
                self.track(job, now_s)
            return None
        self._release(holders[job.id], now_s)
        yields = place.line.shape.yields_to_earlier
        if job.id in old and not yields and self.last_round.held_back_by(place):
            # An earlier job has come meanwhile, and this job could not give way to it.
            old.remove(job.id)
            self.track(job, now_s)
        elif self._still_fits(start):
            return Admit(job, start.nodes, yields)
        elif again := self._leaving_on(start):
            # Jobs that are stopping for others will free the room that it needs.
            self._promise(start._replace(victims=again), now_s)
        else:
            self.track(job, now_s)
        return None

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
            self._stale |= rank > holder.rank or (leaving and not holder.leaving)
            cluster.update(holder, rank, ends_by_s, leaving)
        elif held:
            if holder:
                cluster.release(holder)
                self._stale = True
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
                    allocation_number=allocation.number,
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
