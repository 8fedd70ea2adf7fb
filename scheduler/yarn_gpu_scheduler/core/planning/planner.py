"""Keeps the queue and the holdings in step with the jobs, and makes plans from them."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.placement import demand
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.guesses import Guesses
from yarn_gpu_scheduler.core.model.holds import hold_on
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, JobRequest, State
from yarn_gpu_scheduler.core.model.plans import Admit, Plan, Stop
from yarn_gpu_scheduler.core.model.policy import Policy, SortKey
from yarn_gpu_scheduler.core.model.resources import NOTHING, capacity
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.cycle import SchedulingCycle, Start
from yarn_gpu_scheduler.core.planning.growth import Growth
from yarn_gpu_scheduler.core.planning.held_resources import hold_allocation, hold_nomination
from yarn_gpu_scheduler.core.planning.preemption import Victims
from yarn_gpu_scheduler.core.planning.reservations import Reservations
from yarn_gpu_scheduler.core.planning.timers import Timers
from yarn_gpu_scheduler.core.planning.user_turns import UserTurns
from yarn_gpu_scheduler.core.planning.waiting import ClassQueue, QueueEntry, WaitingJobs

# Order, priority and guarantees can make three jobs preempt each other in a ring before any has
# started. A job that was a victim this often for one event preempts nobody.
_MAX_STOPS_PER_EVENT = 4
# A job that gives up its nomination for free room can lose that room to its own victim, and preempt
# it again. After this many nominations for one event, a job keeps the last and gets no other.
_MAX_NOMINATIONS_PER_EVENT = 4


@dataclass(slots=True)
class _PlanningState:
    """How far the planning for the current event has got."""

    # The jobs that were nominated before this event. Each can lose its nomination only once.
    old_nominations: set[str]
    # The nominations that have yet to be checked before the next cycle begins.
    unchecked: deque[Start] = field(default_factory=deque)
    cycle: SchedulingCycle | None = None
    # The job that the last plan preempted others for. It is nominated once they have been told.
    nominee: Start | None = None
    # How often each job has been a victim.
    stops: Counter[str] = field(default_factory=Counter)
    # How often each job has preempted others.
    nominations: Counter[str] = field(default_factory=Counter)
    keys_refreshed: bool = False


class Planner:
    """Decides which waiting job starts next, and which jobs stop for it. It never changes a job.

    The scheduler tells it of every change to a job with `track`, and then calls `plan` until there
    is no plan left.
    """

    def __init__(self, cluster: Cluster, policy: Policy, guesses: Guesses) -> None:
        self.cluster, self.policy, self.guesses = cluster, policy, guesses
        self.reservations: Reservations | None = None
        if not policy.strict and policy.reserve_after != "strict":
            self.reservations = Reservations(policy.reserve_after, guesses)
        self._settings = cluster.settings
        self.waiting = WaitingJobs(cluster, policy)
        self.growth = Growth(cluster, self.waiting)
        self.turns = UserTurns(cluster, self.waiting, policy.shares) if policy.shares else None
        # By job id, the starts that wait for their victims to go.
        self.nominations: dict[str, Start] = {}
        # The timers say when each job's sort key changes, its backoff ends or it may reserve.
        self.timers = Timers()
        # Something has happened that could let a job start.
        self._needs_replan = False
        self._candidates_by_class: dict[ClassQueue, PreemptionCandidates] = {}
        self.last_cycle = self._empty_cycle = SchedulingCycle(cluster, {}, policy.strict, None, 0)
        self._progress: _PlanningState | None = None
        # The jobs that are being preempted, and will return to the queue.
        self._returning: dict[str, QueueEntry] = {}
        # By id, the elastic jobs that are stopping to go on at another size.
        self.resizing: dict[str, Job] = {}

    @property
    def anyone_waits(self) -> bool:
        """Whether any job is in the queue, or is about to return to it."""
        pinned_devices = self.cluster.pinned_devices
        return bool(
            self.waiting.class_queues
            or self.nominations
            or self._returning
            or pinned_devices.anyone_waits
        )

    def track(self, job: Job, now_s: float) -> None:
        """Updates the job's queue entry and holding.

        Call it after every change to a job, and when the job's timer is due.
        """
        holding, allocation = self.cluster.holdings.get(job.id), job.allocation
        kept: tuple[str, ...] = ()
        if holding and not (allocation and holding.allocation_number == allocation.number):
            if holding.surplus and job.reason == EndReason.RESIZED and job.request.devices is None:
                kept = tuple(holding.surplus.kept.elements())
            self._release(holding, now_s)
            self._needs_replan = True
        self._dequeue(job)
        if self.turns:
            self.turns.track(job)
        until_s, queued_as = math.inf, None
        if allocation:
            sort_key, until_s = self.policy.sort_key(job, now_s)
            self._hold(job, allocation, sort_key, now_s)
        elif job.state == State.PENDING and job.retry.not_before_s > now_s:
            until_s = job.retry.not_before_s
        elif job.state == State.PENDING and not hold_on(job, self._settings):
            sort_key, until_s = self.policy.sort_key(job, now_s)
            queued_as = sort_key
            until_s = min(until_s, self.cluster.health.maintenance.next_closing_s(job, now_s))
            for change_s in (job.retry.no_preemption_until_s, job.retry.avoid_nodes_until_s):
                if change_s > now_s:
                    until_s = min(until_s, change_s)
        if self.cluster.pinned_devices.track(job, queued_as) and queued_as is not None:
            self.waiting.add(job, queued_as, now_s)
            if self.turns:
                self.turns.add(self.waiting.entries[job.id])
        elif self.reservations:
            self.reservations.by_job.pop(job.id, None)
        self._needs_replan |= not allocation
        self.timers.set(job.id, until_s)
        if job.request.is_elastic:
            self.growth.track(job)
        if queued_as is not None and len(kept) >= job.worker_counts[0]:
            # A job that changes its size does not queue for the nodes that it keeps.
            self._nominate(Start(self.waiting.entry_for(job, queued_as, now_s), kept), now_s)

    def before_update(self, job: Job, request: JobRequest, now_s: float) -> None:
        """Drops what rests on the job's present request. `track` must follow the change."""
        holding = self.cluster.holdings.get(job.id)
        if holding and holding.nominated:
            self._release(holding, now_s)
        elif holding:
            self.cluster.change_priority(holding, request.priority)
            self._returning.pop(job.id, None)
        if self.reservations and request.queue != job.request.queue:
            self.reservations.by_job.pop(job.id, None)
        self._needs_replan = True

    def queued(self, now_s: float) -> list[QueueEntry]:
        """Returns the entries of the jobs in the queue, with their true keys, in no order."""
        entries = self.waiting.entries.values()
        return self.turns.with_true_keys(entries, now_s) if self.turns else list(entries)

    def entry_of(self, job: Job, now_s: float) -> QueueEntry:
        """Returns the job's entry in the queue, or the one that it would get there."""
        if entry := self.waiting.entries.get(job.id):
            return entry
        return self.waiting.entry_for(job, self.policy.sort_key(job, now_s).sort_key, now_s)

    def true_key(self, entry: QueueEntry, now_s: float) -> SortKey:
        """Returns the entry's key, which under `fair-share` may be parked. See `UserTurns`."""
        return self.policy.sort_key(entry.job, now_s).sort_key if self.turns else entry.sort_key

    def ahead_of(self, sort_key: SortKey, now_s: float) -> list[QueueEntry]:
        if not self.turns:
            return self.waiting.ahead_of(sort_key)
        return [entry for entry in self.queued(now_s) if entry.sort_key < sort_key]

    def cluster_changed(self) -> None:
        """Call after a change to the nodes or the limits that could let a job start."""
        self._needs_replan = True

    def plan(self, now_s: float) -> Plan | None:
        """Returns the next plan, or None if no more jobs can start now.

        The caller applies the plan, and tracks the jobs that it changed, before calling again.
        """
        if plan := self._plan_for_waiting_jobs(now_s):
            return plan
        stop = self.growth.plan(now_s)
        return [stop] if stop else None

    def _plan_for_waiting_jobs(self, now_s: float) -> Plan | None:
        if self._progress is None:
            for job in self.cluster.pinned_devices.settle():
                self.track(job, now_s)
            if not self._needs_replan:
                return None
            self._progress = _PlanningState(set(self.nominations))
            self._end_cycle(self._progress)
        progress = self._progress
        while True:
            if progress.nominee:
                self._nominate(progress.nominee, now_s)
                progress.nominee = None
                if self._needs_replan:
                    self._end_cycle(progress)
            while progress.unchecked:
                nomination = progress.unchecked.popleft()
                if admit := self._check_nomination(nomination, progress, now_s):
                    return admit
            progress.cycle = progress.cycle or self._begin_cycle(progress, now_s)
            if progress.cycle and (start := progress.cycle.next_start()):
                if plan := self._plan_for(start, progress, now_s):
                    return plan
            elif self._needs_replan:
                self._end_cycle(progress)
            else:
                if reserved := self.last_cycle.reserved:
                    due_s, job_id = reserved.next_due
                    self.timers.bring_forward(job_id, due_s)
                self._progress = None
                return None

    def _begin_cycle(self, progress: _PlanningState, now_s: float) -> SchedulingCycle | None:
        self._needs_replan, self.last_cycle = False, self._empty_cycle
        if not self.waiting.class_queues and not self._returning:
            return None
        if self.turns:
            self.turns.refresh(now_s)

        def may_stop_others(job_id: str) -> bool:
            return (
                progress.stops[job_id] < _MAX_STOPS_PER_EVENT
                and progress.nominations[job_id] < _MAX_NOMINATIONS_PER_EVENT
                and len(self.nominations) < self.policy.max_nominations
            )

        cycle = SchedulingCycle(
            self.cluster,
            self._candidates_by_class,
            self.policy.strict,
            self.reservations,
            now_s,
            may_stop_others,
        )
        cycle.begin(self.waiting.heads(), list(self._returning.values()))
        self.last_cycle = cycle
        return cycle

    def _end_cycle(self, progress: _PlanningState) -> None:
        """Makes planning start over: first the nominations, then the queue from its head."""
        progress.cycle = None
        # A resized job comes last, so that its new master cannot crowd out the job it shrank for.
        progress.unchecked.extend(
            sorted(self.nominations.values(), key=lambda s: (not s.victims, s.entry.sort_key))
        )

    def _plan_for(self, start: Start, progress: _PlanningState, now_s: float) -> Plan | None:
        if self.turns or (start.job.sweep and not self.policy.strict):
            # The order changes with the owner's share, or as the sweep's next job joins the queue.
            progress.cycle, self._needs_replan = None, True
        if not start.victims:
            turns = self.turns.taken_by(start.entry, start.nodes) if self.turns else ()
            yields = start.entry.request_class.yields_to_earlier
            return Admit(start.job, start.nodes, yields, turns)
        if not progress.keys_refreshed and self._rests_on_old_keys(start, now_s):
            # Otherwise each victim would get a better key as it queues, and preempt the next one.
            progress.keys_refreshed = self._needs_replan = True
            placed = [each.job for each in self.cluster.holdings.values() if not each.nominated]
            for job in placed:
                self.track(job, now_s)
            self._end_cycle(progress)
            return None
        progress.nominee = start
        progress.nominations[start.job.id] += 1
        progress.stops.update(victim.job.id for victim in start.victims)
        for victim, shrunk in start.victims.items():
            if victim.nominated:
                self.track(victim.job, now_s)
            elif shrunk:
                self.cluster.set_surplus(victim, shrunk)
        return [self._stop(v, start) for v in start.victims if not (v.nominated or v.terminating)]

    def _rests_on_old_keys(self, start: Start, now_s: float) -> bool:
        """Whether a victim would sort before the starting job if its key were computed again."""
        return any(
            self.policy.sort_key(victim.job, now_s).sort_key
            < start.entry.sort_key
            < victim.sort_key
            for victim, shrunk in start.victims.items()
            if not (shrunk or victim.nominated or victim.terminating)
        )

    def stop_s(self, victim: Holding, job: Job, *, shrinks: bool = False) -> float:
        """Returns how long `victim` may take to stop for `job`, or only to shrink."""
        if victim.nominated or not victim.job.attempt:
            return 0
        grace_s = victim.job.status.stop_grace_s or timing.grace_s(victim.job)
        if victim.job.request.priority < job.request.priority and not shrinks:
            return grace_s
        return min(grace_s, self._settings.max_grace_s)

    def longest_stop_s(self, start: Start) -> float:
        stops_s = (
            self.stop_s(victim, start.job, shrinks=bool(shrunk))
            for victim, shrunk in start.victims.items()
        )
        return max(stops_s, default=0)

    def _nominate(self, start: Start, now_s: float) -> None:
        """Holds the job's nodes, so that no other job takes what its victims free."""
        self._dequeue(start.job)
        self.timers.set(start.job.id, math.inf)
        self.nominations[start.job.id] = start
        hold_nomination(self.cluster, start, now_s)

    def _stop(self, victim: Holding, start: Start) -> Stop:
        job, grace_s = start.job, self._settings.max_grace_s
        if start.victims[victim]:
            message = f"It gives up some of its workers for job {job.id}."
            return Stop(victim.job, message, grace_s, reason=EndReason.RESIZED)
        other_queue = victim.job.request.queue != job.request.queue
        if start.guaranteed and other_queue and victim.reclaimable:
            message = f"It gives GPUs back to queue {job.request.queue}, for job {job.id}."
            return Stop(victim.job, message, grace_s, displaced=True)
        if victim.job.request.priority < job.request.priority:
            message = f"It is preempted for job {job.id}, which has a higher priority."
            return Stop(victim.job, message, math.inf, displaced=True)
        message = f"It gives way to job {job.id}, which is before it in the queue."
        return Stop(victim.job, message, grace_s)

    def _check_nomination(
        self, start: Start, progress: _PlanningState, now_s: float
    ) -> Admit | None:
        """Admits a nominated job whose victims have gone, or queues it again if that is better."""
        holdings, entry, job = self.cluster.holdings, start.entry, start.job
        if any(holdings.get(victim.job.id) is victim for victim in start.victims):
            may_retry = progress.nominations[job.id] < _MAX_NOMINATIONS_PER_EVENT
            if may_retry and self._fits_elsewhere(start):
                self.track(job, now_s)
            return None
        self._release(holdings[job.id], now_s)
        yields, old = entry.request_class.yields_to_earlier, progress.old_nominations
        if job.id in old and not yields and self.last_cycle.held_back_by(entry):
            # An earlier job has come meanwhile, and this job could not give way to it.
            old.remove(job.id)
            self.track(job, now_s)
        elif not start.victims:
            # Only a job that changes its size is nominated without victims.
            if nodes := self.growth.nodes_after_resize(entry, start.nodes, now_s):
                return Admit(job, nodes, yields)
            self.track(job, now_s)
        elif self._still_fits(start):
            nodes = start.nodes
            if job.request.is_elastic:
                nodes = self.growth.extended(entry, nodes, job.request.workers)
            return Admit(job, nodes, yields)
        elif again := self._terminating_on(start):
            # Jobs that are stopping for others will free the room that it needs.
            self._nominate(start._replace(victims=again), now_s)
        else:
            self.track(job, now_s)
        return None

    def _fits_elsewhere(self, start: Start) -> bool:
        """Whether a nominated job fits on free resources, and so need not wait for its victims."""
        entry, request_class = start.entry, start.entry.request_class
        # The job's nomination is already counted in what each cap has in use.
        caps = self.cluster.quotas.caps(entry.job, request_class.reclaimable)
        return (
            all(cap.limit.holds(cap.used) for cap in caps)
            and (request_class.yields_to_earlier or not self.last_cycle.held_back_by(entry))
            and len(self.last_cycle.place_in(entry, len(start.nodes)) or ()) == len(start.nodes)
        )

    def _terminating_on(self, start: Start) -> Victims:
        on_node = self.cluster.on_node
        return {each: None for node in start.nodes for each in on_node[node] if each.terminating}

    def _still_fits(self, start: Start) -> bool:
        cluster, job, master = self.cluster, start.job, self._settings.master
        wanted, groups = job.total(len(start.nodes)).plus(master), job.request.groups
        caps = cluster.quotas.caps(job, start.entry.request_class.reclaimable)
        return (
            all(cap.excess(wanted) == NOTHING for cap in caps)
            and start.entry.class_queue.hosts(cluster.nodes).accept(groups, start.nodes)
            and all(
                capacity(cluster.free(node), held, master)
                for node, held in demand(groups, start.nodes, NOTHING).items()
            )
        )

    def _hold(self, job: Job, allocation: Allocation, sort_key: SortKey, now_s: float) -> None:
        self._needs_replan |= hold_allocation(self.cluster, job, allocation, sort_key, now_s)
        if job.status.stop == EndReason.PREEMPTED and job.id not in self._returning:
            class_queue = ClassQueue(self.waiting.class_of(job, now_s))
            self._returning[job.id] = QueueEntry(sort_key, math.inf, job, class_queue)
        if job.status.stop == EndReason.RESIZED:
            self.resizing[job.id] = job
        else:
            self.resizing.pop(job.id, None)

    def _dequeue(self, job: Job) -> None:
        entry = self.waiting.remove(job)
        if entry and self.turns:
            self.turns.remove(entry)
        if entry and not entry.class_queue.entries:
            self._candidates_by_class.pop(entry.class_queue, None)

    def _release(self, holding: Holding, now_s: float) -> None:
        self.cluster.release(holding)
        self.cluster.confirmed_usage.forget(holding.job, now_s)
        self.nominations.pop(holding.job.id, None)
        self._returning.pop(holding.job.id, None)
        self.resizing.pop(holding.job.id, None)
