"""One walk down the queue, which decides for each job whether it starts, and at whose cost."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.nodes import Hosts
from yarn_gpu_scheduler.core.cluster.placement import Offer, only, place, room
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.cluster.reservations import Holder, Scope
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.planning.backfill import Blocked
from yarn_gpu_scheduler.core.planning.candidates import Prospect
from yarn_gpu_scheduler.core.planning.preemption import Rehearsal, room_if_cleared
from yarn_gpu_scheduler.core.planning.waiting import Line, Place


class Start(NamedTuple):
    place: Place
    nodes: tuple[str, ...]
    # These must be gone first.
    victims: Sequence[Holder] = ()
    # It takes back its queue's guarantee.
    guaranteed: bool = False


class Round:
    """Changes nothing itself. Whoever takes a start from it must apply that before the next."""

    def __init__(
        self,
        cluster: Cluster,
        prospects: dict[Line, Prospect],
        strict: bool,
        now_s: float,
        may_stop_others: Callable[[str], bool] = lambda _job_id: True,
    ) -> None:
        self._may_stop_others = may_stop_others
        self._cluster, self._prospects, self._strict = cluster, prospects, strict
        self._now_s = now_s
        self._master = cluster.settings.master
        self._blocked: dict[Scope, Blocked] = {}
        # The first job that waits for each cap.
        self._capped: dict[Scope, Place] = {}
        self._heap: list[Place] = []
        self._returning: set[str] = set()

    def begin(self, firsts: list[Place], returning: Sequence[Place]) -> None:
        """`firsts` head the class queues. `returning` jobs are stopping, and will queue again."""
        self._heap = [*firsts, *returning]
        heapq.heapify(self._heap)
        self._returning = {place.job.id for place in returning}

    def next_start(self) -> Start | None:
        """Goes on down the queue to the next job that can start."""
        while self._heap:
            first = heapq.heappop(self._heap)
            if first.job.id in self._returning:
                self._block(first, ready=True)
            elif start := self.decide(first):
                if following := first.line.next_after(first.rank):
                    heapq.heappush(self._heap, following)
                return start
        return None

    def held_back_by(self, first: Place) -> Place | None:
        """The earlier job that keeps it from what is free."""
        job = first.job
        blocked = self._blocked.get(())
        for earlier in (
            blocked and blocked.first,
            self._capped.get((job.request.queue,)),
            self._capped.get((job.request.queue, job.owner)),
        ):
            if earlier and earlier.rank < first.rank:
                return earlier
        return None

    def decide(self, first: Place) -> Start | None:
        cluster, job, shape = self._cluster, first.job, first.line.shape
        hosts = first.line.hosts(cluster.nodes)
        # 1. A job that no longer fits the cluster blocks nobody.
        if hosts.room < shape.fewest:
            return None
        # 2. One that waits for a cap blocks only those under the same cap.
        workers, forced = shape.workers, list[Holder]()
        if caps := cluster.quotas.caps(job, shape.gives_back):
            workers, forced = self._under_caps(first, caps)
            if not workers:
                return None
        # 3. The earlier jobs that it has to mind. One that gives way delays nobody.
        blocked = None
        if self._blocked and (self._strict or not shape.yields_to_earlier):
            blocked = self._blocked.get((job.request.queue,) if self._guaranteed(first) else ())
            if self._strict:
                return None
        offers: Sequence[Offer] = cluster.offers.holding(shape.size, hosts.names)
        if blocked:
            return self._pass(first, workers, forced, offers, blocked)
        # 4. All of it in what is free; or else as much as stopping others allows.
        nodes = None if forced else self.place_in(first, workers, offers)
        if not nodes or len(nodes) < workers:
            start = self._rehearse(first, workers, forced, None)
            if start and len(start.nodes) > len(nodes or ()):
                return start
        if nodes:
            return Start(first, nodes)
        self._block(first, ready=True)
        return None

    def place_in(
        self, first: Place, workers: int, offers: Sequence[Offer] | None = None
    ) -> tuple[str, ...] | None:
        """As many of `workers` as fit, on GPUs that are known to suit if they can be had."""
        shape, master = first.line.shape, self._master
        hosts = first.line.hosts(self._cluster.nodes)
        if offers is None:
            offers = self._cluster.offers.holding(shape.size, hosts.names)
        if shape.last_gpus is not None:
            return self._place_uneven(first, offers, hosts)
        if not offers:
            return None
        if shape.fewest < workers:
            workers = max(shape.fewest, min(workers, room(offers, shape.size, master)))
        if hosts.known is not hosts.names and (
            nodes := place(shape.size, workers, only(offers, hosts.known), master)
        ):
            return nodes
        return place(shape.size, workers, offers, master)

    def _place_uneven(
        self, first: Place, offers: Sequence[Offer], hosts: Hosts
    ) -> tuple[str, ...] | None:
        *sizes, last = first.job.worker_sizes
        if not (nodes := place(sizes[0], len(sizes), offers, self._master)):
            return None
        rest = self._cluster.offers.holding(last, hosts.names.difference(nodes))
        node = place(last, 1, rest, self._master)
        return nodes + node if node else None

    def _pass(
        self,
        first: Place,
        workers: int,
        forced: list[Holder],
        offers: Sequence[Offer],
        blocked: Blocked,
    ) -> Start | None:
        """Past blocked jobs: if it ends in time, or on what they do not need."""
        line, size = first.line, first.line.shape.size
        unwanted = blocked.unwanted(line.hosts(self._cluster.nodes).names)
        fits = not forced and room(offers, size, self._master) >= line.shape.fewest
        if fits:
            in_time = first.span_s < math.inf and first.span_s <= blocked.window_s(first.span_s)
            if not in_time:
                offers = blocked.spare(offers, size) if unwanted or not size.gpus else ()
            if nodes := self.place_in(first, workers, offers):
                return Start(first, nodes)
        if unwanted and (start := self._rehearse(first, workers, forced, unwanted)):
            return start
        if fits and line.places and line.spans_s[0] < math.inf:
            self._try_shorter(first, blocked.window_s(line.spans_s[0]))
        self._block(first, ready=bool(unwanted))
        return None

    def _try_shorter(self, first: Place, window_s: float) -> None:
        if shorter := first.line.next_after(first.rank, window_s):
            heapq.heappush(self._heap, shorter)

    def _under_caps(self, first: Place, caps: list[Cap]) -> tuple[int, list[Holder]]:
        """How many workers its caps allow, or 0; and the later jobs that must stop for that."""
        job, shape = first.job, first.line.shape
        if self._capped and (self._strict or not shape.yields_to_earlier):
            for cap in caps:
                earlier = self._capped.get(cap.scope)
                if earlier and (shape.size.gpus or not earlier.job.request.size.gpus):
                    return 0, []
        workers = shape.workers
        for cap in caps:
            left = cap.most.minus(cap.used)
            if shape.fewest < workers:
                workers = max(
                    shape.fewest, min(workers, left.minus(self._master).count_of(job.request.size))
                )
        wanted = job.total(workers).plus(self._master)
        forced: dict[Holder, None] = {}
        for cap in caps:
            if cap.most.minus(cap.used).holds(wanted):
                continue
            excess = cap.excess(wanted)
            # Jobs that could give back count for nothing in a queue's share.
            if not self._strict and cap.reason != "QUEUE_SHARE":
                later = self._cluster.ranked.after(first.rank, cap.scope)
                prospect = self._prospect(first) if later else None
                for holder in later:
                    if excess == NOTHING:
                        break
                    if (
                        prospect
                        and prospect.may_stop(holder)
                        and excess.minus(holder.total) != excess
                    ):
                        forced[holder], excess = None, excess.minus(holder.total)
            if excess != NOTHING:
                if cap.most.holds(wanted):
                    self._capped.setdefault(cap.scope, first)
                return 0, []
        for spared in reversed(list(forced)):
            rest = [holder for holder in forced if holder is not spared]
            if all(_freed(rest, cap).holds(cap.excess(wanted)) for cap in caps):
                del forced[spared]
        return workers, list(forced)

    def _rehearse(
        self, first: Place, workers: int, forced: list[Holder], among: frozenset[str] | None
    ) -> Start | None:
        cluster, shape = self._cluster, first.line.shape
        if self._strict or not self._may_stop_others(first.job.id):
            return None
        if not (cluster.leaving or cluster.ranked.any_after(first.rank) or self._guaranteed(first)):
            return None
        prospect = self._prospect(first)
        count, rooms = prospect.rooms(every=among is not None)
        if among is not None:
            rooms = {node: held for node, held in rooms.items() if node in among}
            count = sum(rooms.values())
        uneven = shape.last_gpus is not None
        if count < shape.fewest - uneven:
            return None
        rehearsal = Rehearsal(prospect, self._now_s, forced)
        if not rehearsal.add(shape.size, min(count, workers - uneven), rooms):
            return None
        if uneven:
            last = first.job.worker_sizes[-1]
            rest = (among or prospect.nodes).difference(rehearsal.nodes)
            if not rehearsal.add(last, 1, room_if_cleared(prospect, last, rest)):
                return None
        if among is not None and not rehearsal.victims:
            return None
        return Start(first, tuple(rehearsal.nodes), list(rehearsal.victims), prospect.guaranteed)

    def _guaranteed(self, first: Place) -> bool:
        if not self._cluster.settings.queues:
            return False
        return self._cluster.quotas.within_guarantee(
            first.job.request.queue, first.job.total().gpus
        )

    def _prospect(self, first: Place) -> Prospect:
        line, guaranteed = first.line, self._guaranteed(first)
        hosts, prospect = line.hosts(self._cluster.nodes), self._prospects.get(line)
        if prospect and prospect.hosts is hosts and prospect.guaranteed == guaranteed:
            prospect.move_to(first.rank)
            return prospect
        prospect = Prospect(self._cluster, line.shape, hosts, first.rank, guaranteed)
        if line.places:
            self._prospects[line] = prospect
        return prospect

    def _block(self, first: Place, *, ready: bool) -> None:
        for scope in ((), (first.job.request.queue,)) if self._cluster.settings.queues else ((),):
            if scope not in self._blocked:
                self._blocked[scope] = Blocked(self._cluster, self._now_s, self._due_s)
            self._blocked[scope].add(first, ready=ready)

    def _due_s(self, first: Place) -> float:
        return self._prospect(first).due_s() if first.line.places else math.inf


def _freed(holders: list[Holder], cap: Cap) -> Resources:
    freed = NOTHING
    for holder in holders:
        if (holder.job.request.queue, holder.job.owner)[: len(cap.scope)] == cap.scope:
            freed = freed.plus(holder.total)
    return freed
