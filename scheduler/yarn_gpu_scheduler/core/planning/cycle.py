"""One pass down the queue, which decides which jobs can start and which must stop for them."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Holding, Scope
from yarn_gpu_scheduler.core.cluster.placement import Offer, place_gang, room, without
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.cluster.surplus import Surplus
from yarn_gpu_scheduler.core.model.gangs import largest_within
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.planning import caps as under_caps
from yarn_gpu_scheduler.core.planning.backfill import BlockedJobs
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.preemption import Victims, clear_nodes, make_room
from yarn_gpu_scheduler.core.planning.reservations import Reservations, ReservationsInForce
from yarn_gpu_scheduler.core.planning.waiting import ClassQueue, QueueEntry, ends_within

# Guesses change as jobs end, so they have no index. The class queues share this many of them in
# their search for jobs that are short enough to borrow what is reserved.
_GUESSES_PER_CYCLE = 2000


class Start(NamedTuple):
    """A cycle's decision that a job can start on these nodes."""

    entry: QueueEntry
    nodes: tuple[str, ...]
    # These jobs must have stopped before the job starts. `Victims` explains the values.
    victims: Mapping[Holding, Surplus | None] = {}
    # The job is taking back its queue's guarantee.
    guaranteed: bool = False

    @property
    def job(self) -> Job:
        return self.entry.job


class SchedulingCycle:
    """Visits the waiting jobs in order, and remembers which are blocked so later jobs respect them.

    A cycle changes no job and no holding. Its caller applies each start before it asks for the
    next.
    """

    def __init__(
        self,
        cluster: Cluster,
        candidates: dict[ClassQueue, PreemptionCandidates],
        strict: bool,
        reservations: Reservations | None,
        now_s: float,
        may_stop_others: Callable[[str], bool] = lambda _job_id: True,
    ) -> None:
        """Without `reservations`, a job that cannot give way has to respect every blocked job."""
        self._may_stop_others = may_stop_others
        self._cluster, self._candidates_by_class, self._strict = cluster, candidates, strict
        self._now_s = now_s
        self._master = cluster.settings.master
        self._blocked: dict[Scope, BlockedJobs] = {}
        # For each cap, the first job that waits for it.
        self._capped: dict[Scope, QueueEntry] = {}
        self.reserved: ReservationsInForce | None = None
        if reservations:
            self.reserved = ReservationsInForce(reservations, cluster, now_s, self._candidates)
        self._guesses_per_class = 0
        self._heap: list[QueueEntry] = []
        self._returning: set[str] = set()

    def begin(self, heads: list[QueueEntry], returning: Sequence[QueueEntry]) -> None:
        """Fills the cycle with the head of each class queue, and with the `returning` jobs.

        Those are stopping for others now, and keep their turn because they will queue again.
        """
        self._heap = [*heads, *returning]
        heapq.heapify(self._heap)
        self._guesses_per_class = _GUESSES_PER_CYCLE // max(1, len(heads))
        self._returning = {entry.job.id for entry in returning}

    def next_start(self) -> Start | None:
        """Goes on down the queue to the next job that can start."""
        while self._heap:
            entry = heapq.heappop(self._heap)
            if entry.job.id in self._returning:
                if not self.reserved:
                    self._block(entry, ready=True)
            elif start := self.decide(entry):
                if following := entry.class_queue.next_after(entry.sort_key):
                    heapq.heappush(self._heap, following)
                return start
        return None

    def held_back_by(self, entry: QueueEntry) -> QueueEntry | None:
        """Returns the earlier job that keeps this job from using what is free, if there is one."""
        if self.reserved:
            return next((each.entry for each in self.reserved.before(entry)), None)
        job = entry.job
        blocked = self._blocked.get(())
        for earlier in (
            blocked and blocked.first,
            self._capped.get((job.request.queue,)),
            self._capped.get((job.request.queue, job.owner)),
        ):
            if earlier and earlier.sort_key < entry.sort_key:
                return earlier
        return None

    def decide(self, entry: QueueEntry) -> Start | None:
        """Returns how the job can start, or else notes what it waits for and returns None."""
        cluster, job, request_class = self._cluster, entry.job, entry.request_class
        hosts = entry.class_queue.hosts(cluster.nodes)
        # 1. A job that no longer fits the cluster blocks nobody.
        if not hosts.fits:
            return None
        # 2. A job that waits for a cap blocks only the jobs under the same cap.
        workers, forced = request_class.workers, Victims()
        if caps := cluster.quotas.caps(job, request_class.reclaimable):
            workers, forced = self._under_caps(entry, caps)
            if not workers:
                return None
        # 3. Without reservations, a job behind blocked ones can only backfill or give way.
        blocked = None
        if self._blocked and (self._strict or not request_class.yields_to_earlier):
            blocked = self._blocked.get((job.request.queue,) if self._guaranteed(entry) else ())
            if self._strict:
                return None
        offers: Sequence[Offer] = cluster.offers.fitting(request_class.size, hosts.names)
        if blocked:
            return self._backfill(entry, workers, forced, offers, blocked)
        # 4. Any job that fits may start, but it has to respect reservations or give way.
        start = self._find_start(entry, workers, forced, offers, None)
        if not start and self.reserved and len(request_class.groups) > 1:
            start = self._start_on(entry, self.reserved.nodes_of(job), forced)
        if start and self.reserved and not request_class.yields_to_earlier:
            start = self._respect_reservations(self.reserved, start, workers, forced, offers)
        # 5. A blocked job that has waited long enough gets a reservation.
        if not start and self.reserved:
            self.reserved.wait_for_nodes(entry, caps)
        elif not start:
            self._block(entry, ready=True)
        return start

    def _find_start(
        self,
        entry: QueueEntry,
        workers: int,
        forced: Victims,
        offers: Sequence[Offer],
        among: frozenset[str] | None,
    ) -> Start | None:
        """Puts the whole gang on free resources, or else as much of it as preemption allows."""
        nodes = None if forced else self.place_in(entry, workers, offers)
        if entry.request_class.is_elastic:
            # An elastic job stops others only for the workers that it cannot do without.
            workers = entry.request_class.min_workers
        if not nodes or len(nodes) < workers:
            start = self._plan_preemption(entry, workers, forced, among)
            if start and len(start.nodes) > len(nodes or ()):
                return start
        return Start(entry, nodes) if nodes else None

    def _respect_reservations(
        self,
        reserved: ReservationsInForce,
        start: Start,
        workers: int,
        forced: Victims,
        offers: Sequence[Offer],
    ) -> Start | None:
        """Lets a job borrow what is reserved if it is likely to end in time, or else moves it."""
        entry, guesses = start.entry, reserved.guesses
        on_nodes, on_caps = reserved.on_nodes_of(entry), reserved.on_caps_of(entry)
        touched = on_caps + [each for each in on_nodes if each.needs().keys() & start.nodes]
        if not touched:
            return start
        window_s = min(each.lent_until_s() for each in touched) - self._now_s
        if ends_within(entry, guesses.left_s(entry.job, self._now_s), window_s):
            return start
        if not on_caps:
            others = entry.class_queue.hosts(self._cluster.nodes).names
            for each in on_nodes:
                offers = without(offers, each.needs(), entry.request_class.size)
                others = others.difference(each.needs())
            if elsewhere := self._find_start(entry, workers, forced, offers, others):
                return elsewhere
        if window_s > 0 and (
            shorter := entry.class_queue.next_likely_within(
                entry.sort_key, window_s, guesses, self._guesses_per_class
            )
        ):
            heapq.heappush(self._heap, shorter)
        return None

    def place_in(
        self, entry: QueueEntry, workers: int, offers: Sequence[Offer] | None = None
    ) -> tuple[str, ...] | None:
        """Places as many of `workers` as fit."""
        request_class, master = entry.request_class, self._master
        hosts = entry.class_queue.hosts(self._cluster.nodes)
        if offers is None:
            offers = self._cluster.offers.fitting(request_class.size, hosts.names)
        if not offers:
            return None
        if request_class.min_workers < workers:
            fitting = room(offers, request_class.size, master)
            workers = largest_within(request_class.counts, min(workers, fitting))
        return place_gang(request_class.groups, hosts.by_group, workers, offers, master)

    def _backfill(
        self,
        entry: QueueEntry,
        workers: int,
        forced: Victims,
        offers: Sequence[Offer],
        blocked: BlockedJobs,
    ) -> Start | None:
        """Starts a job ahead of blocked ones, if it ends in time or uses nothing that they need."""
        class_queue, size = entry.class_queue, entry.request_class.size
        unwanted = blocked.unwanted(class_queue.hosts(self._cluster.nodes).names)
        fits = not forced and room(offers, size, self._master) >= entry.request_class.min_workers
        # What elastic jobs would give up counts as idle.
        may_fit = fits or bool(self._cluster.shrinkable)
        in_time = may_fit and entry.max_run_s < math.inf
        in_time = in_time and entry.max_run_s <= blocked.window_s(entry.max_run_s)
        if fits:
            if not in_time:
                has_spare = unwanted or not entry.request_class.needs_gpus
                offers = blocked.spare(offers, size) if has_spare else ()
            if nodes := self.place_in(entry, workers, offers):
                return Start(entry, nodes)
        if entry.request_class.is_elastic:
            workers = entry.request_class.min_workers
        if in_time and self._cluster.shrinkable:
            start = self._plan_preemption(entry, workers, forced, None)
            if start and all(start.victims.values()):
                return start
        if unwanted and (start := self._plan_preemption(entry, workers, forced, unwanted)):
            return start
        if may_fit and class_queue.entries and class_queue.max_runs_s[0] < math.inf:
            self._try_shorter(entry, blocked.window_s(class_queue.max_runs_s[0]))
        self._block(entry, ready=bool(unwanted))
        return None

    def _try_shorter(self, entry: QueueEntry, window_s: float) -> None:
        if shorter := entry.class_queue.next_after(entry.sort_key, window_s):
            heapq.heappush(self._heap, shorter)

    def _under_caps(self, entry: QueueEntry, caps: list[Cap]) -> tuple[int, Victims]:
        """Returns how many workers the job's caps allow, and which later jobs must stop for that.

        The count is 0 if the job has to wait.
        """
        job, request_class = entry.job, entry.request_class
        if self._capped and (self._strict or not request_class.yields_to_earlier):
            for cap in caps:
                earlier = self._capped.get(cap.scope)
                if earlier and (request_class.needs_gpus or not earlier.request_class.needs_gpus):
                    return 0, {}
        workers = request_class.workers
        for cap in caps if request_class.min_workers < workers else ():
            used = cap.used
            if not request_class.is_elastic:
                # The job keeps the size that it starts with, so no surplus may make that smaller.
                used = used.minus(under_caps.surplus_under(self._cluster, cap))
            allowed = cap.limit.minus(used).minus(self._master).count_of(request_class.size)
            workers = largest_within(request_class.counts, min(workers, allowed))
        cluster, wanted, forced = self._cluster, job.total(workers).plus(self._master), Victims()
        for cap in caps:
            if cap.limit.minus(cap.used).holds(wanted):
                continue
            if cap.counts_reclaimable:
                under_caps.shrink_under(cluster, cap, wanted, forced)
            if cap.counts_reclaimable and not self._strict:
                under_caps.stop_under(
                    cluster, cap, wanted, forced, entry.sort_key, lambda: self._candidates(entry)
                )
            if under_caps.excess_after(forced, cap, wanted) != NOTHING:
                if self.reserved and cluster.quotas.could_hold(cap, wanted):
                    self.reserved.wait_for_cap(entry, cap)
                elif cap.limit.holds(wanted):
                    self._capped.setdefault(cap.scope, entry)
                return 0, {}
        under_caps.spare_unneeded(caps, wanted, forced)
        return workers, forced

    def _plan_preemption(
        self, entry: QueueEntry, workers: int, forced: Victims, among: frozenset[str] | None
    ) -> Start | None:
        cluster, request_class = self._cluster, entry.request_class
        has_victims = cluster.shrinkable or (
            not self._strict
            and (
                cluster.terminating
                or cluster.preemptible.any_after(entry.sort_key)
                or self._guaranteed(entry)
            )
        )
        if not (has_victims and self._may_stop_others(entry.job.id)):
            return None
        candidates, rooms_by_group = self._candidates(entry), []
        for group in candidates.groups:
            count, rooms = candidates.rooms(group, every=among is not None)
            if among is not None:
                rooms = {node: held for node, held in rooms.items() if node in among}
                count = sum(rooms.values())
            if count < group.min_workers:
                return None
            rooms_by_group.append(rooms)
        most = largest_within(request_class.counts, min(count, workers))
        # The count is too high if it has an elastic job shrink on more nodes than it can.
        for size in dict.fromkeys((most, request_class.min_workers)):
            found = make_room(candidates, size, rooms_by_group, forced, self._now_s)
            if not found and any(forced.values()):
                # Any workers make room under a cap, so those on the needed nodes may be enough.
                stopped: Victims = {each: None for each, shrunk in forced.items() if not shrunk}
                found = make_room(candidates, size, rooms_by_group, stopped, self._now_s)
                if found and not self._shrink_under_caps(entry, size, found[1]):
                    found = None
            if found:
                nodes, victims = found
                if among is not None and not victims:
                    return None
                return Start(entry, nodes, victims, candidates.guaranteed)
        return None

    def _shrink_under_caps(self, entry: QueueEntry, workers: int, victims: Victims) -> bool:
        """Adds to `victims` the surplus that the caps still lack. Returns True if it is enough."""
        wanted = entry.job.total(workers).plus(self._master)
        caps = self._cluster.quotas.caps(entry.job, entry.request_class.reclaimable)
        for cap in caps:
            if cap.counts_reclaimable:
                under_caps.shrink_under(self._cluster, cap, wanted, victims)
        return all(under_caps.excess_after(victims, cap, wanted) == NOTHING for cap in caps)

    def _start_on(self, entry: QueueEntry, nodes: tuple[str, ...], forced: Victims) -> Start | None:
        """Tries the very nodes that are reserved for a gang, which a search by groups can miss."""
        groups, candidates = entry.request_class.groups, self._candidates(entry)
        if not (nodes and candidates.hosts.accept(groups, nodes)):
            return None
        victims = clear_nodes(candidates, nodes, forced, self._now_s)
        if victims is None or (victims and not self._may_stop_others(entry.job.id)):
            return None
        return Start(entry, nodes, victims, candidates.guaranteed)

    def _guaranteed(self, entry: QueueEntry) -> bool:
        if not self._cluster.settings.queues:
            return False
        request_class = entry.request_class
        return self._cluster.quotas.within_guarantee(
            request_class.queue, request_class.claimed_gpus
        )

    def _candidates(self, entry: QueueEntry) -> PreemptionCandidates:
        class_queue, guaranteed = entry.class_queue, self._guaranteed(entry)
        hosts = class_queue.hosts(self._cluster.nodes)
        candidates = self._candidates_by_class.get(class_queue)
        if candidates and candidates.hosts is hosts and candidates.guaranteed == guaranteed:
            candidates.move_to(entry.sort_key)
            return candidates
        candidates = PreemptionCandidates(
            self._cluster, class_queue.request_class, hosts, entry.sort_key, guaranteed
        )
        if class_queue.entries:
            self._candidates_by_class[class_queue] = candidates
        return candidates

    def _block(self, entry: QueueEntry, *, ready: bool) -> None:
        for scope in ((), (entry.job.request.queue,)) if self._cluster.settings.queues else ((),):
            if scope not in self._blocked:
                self._blocked[scope] = BlockedJobs(self._cluster, self._now_s, self._due_s)
            self._blocked[scope].add(entry, ready=ready)

    def _due_s(self, entry: QueueEntry) -> float:
        return self._candidates(entry).due_s() if entry.class_queue.entries else math.inf
