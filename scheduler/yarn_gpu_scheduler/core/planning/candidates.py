"""Finds where a waiting job would fit if the jobs that it may preempt were gone."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.nodes import Hosts
from yarn_gpu_scheduler.core.cluster.placement import capacity
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.planning.waiting import RequestClass

# The search looks at this many nodes more than a gang needs, to find cheaper victims.
_SPARE_CHOICES = 24


class PreemptionCandidates:
    """The jobs that one waiting job may preempt, and the room that this would make on each node.

    One instance is kept for the head of each class queue. It recomputes only the nodes that
    changed.
    """

    def __init__(
        self,
        cluster: Cluster,
        request_class: RequestClass,
        hosts: Hosts,
        sort_key: SortKey,
        guaranteed: bool,
    ) -> None:
        self.cluster, self.request_class, self.hosts = cluster, request_class, hosts
        self.sort_key, self.guaranteed = sort_key, guaranteed
        # No job is preempted for a node that may have the wrong GPUs, if other nodes will do.
        self.nodes = hosts.known if hosts.known_room >= request_class.min_workers else hosts.names
        self._change_count = cluster.change_count
        # How many workers each node would hold, their sum, and the nodes that must be checked
        # again.
        self._rooms: dict[str, int] = {}
        self._room = 0
        self._unchecked: dict[str, None] | None = None
        # For each node, the times at which time limits make room for one more worker.
        self._openings_s: dict[str, list[float]] = {}
        self._untimed: set[str] | None = None

    def may_stop(self, holding: Holding) -> bool:
        if holding.terminating:
            return True
        request_class = self.request_class
        if not (holding.preemptible and request_class.may_preempt):
            return False
        if holding.job.request.queue != request_class.queue:
            if holding.guaranteed:
                return False
            if self.guaranteed and holding.reclaimable and holding.total.gpus:
                return True
        if holding.sort_key < self.sort_key:
            return False
        if holding.nominated or holding.job.request.priority < request_class.priority:
            return True
        return holding.yields_to_earlier and holding.start_s > request_class.spares_until_s

    def move_to(self, sort_key: SortKey) -> None:
        """Switches to the job with this key, which is the new head of the class queue."""
        if sort_key != self.sort_key:
            for holding in self.cluster.preemptible.between(sort_key, self.sort_key):
                self._invalidate(holding.held)
            self.sort_key = sort_key

    def cleared(self, node: str) -> list[int]:
        """Returns what the node would have free if every job that may be preempted were gone."""
        free = self.cluster.balance(node)
        for holding in self.cluster.on_node[node]:
            if self.may_stop(holding):
                gpus, cpus, memory_mib = holding.held[node]
                free = [free[0] + gpus, free[1] + cpus, free[2] + memory_mib]
        return free

    def rooms(self, *, every: bool = False) -> tuple[int, dict[str, int]]:
        """Returns how many workers would fit in all, and on each node.

        If there is plenty of room, the search stops early, unless `every` is set.
        """
        self._catch_up()
        cluster, size, rooms = self.cluster, self.request_class.size, self._rooms
        enough = math.inf if every else self.request_class.workers + _SPARE_CHOICES
        unchecked: Iterable[str]
        if self._unchecked is None:
            rooms.clear()
            self._room, unchecked = 0, self._nodes_to_check()
        else:
            unchecked = self._unchecked
            self._room -= sum([rooms.pop(node, 0) for node in unchecked])
        for node in unchecked:
            if len(rooms) >= enough:
                # The next call starts over, because the cheapest victims may have changed by then.
                self._unchecked = None
                return self._room, rooms
            if node in self.nodes and (
                count := capacity(self.cleared(node), size, cluster.settings.master)
            ):
                rooms[node] = count
                self._room += count
        self._unchecked = {}
        return self._room, rooms

    def due_s(self) -> float:
        """Returns when time limits make room for the job, or infinity if they never do."""
        self._catch_up()
        for node in self.nodes if self._untimed is None else self._untimed & self.nodes:
            self._openings_s[node] = self._openings_on(node)
        self._untimed = set()
        openings_s = sorted([at_s for times in self._openings_s.values() for at_s in times])
        min_workers = self.request_class.min_workers
        return openings_s[min_workers - 1] if len(openings_s) >= min_workers else math.inf

    def _openings_on(self, node: str) -> list[float]:
        size, min_workers = self.request_class.size, self.request_class.min_workers
        master = self.cluster.settings.master
        free = self.cleared(node)
        openings_s = [-math.inf] * min(min_workers, capacity(free, size, master))
        for holding in sorted(self.cluster.on_node[node], key=attrgetter("ends_by_s")):
            if holding.ends_by_s == math.inf or len(openings_s) == min_workers:
                break
            if not self.may_stop(holding):
                gpus, cpus, memory_mib = holding.held[node]
                free = [free[0] + gpus, free[1] + cpus, free[2] + memory_mib]
                count = min(min_workers, capacity(free, size, master))
                openings_s += [holding.ends_by_s] * (count - len(openings_s))
        return openings_s

    def _nodes_to_check(self) -> Iterator[str]:
        """Yields every node that could have room, those with the cheapest victims first."""
        cluster, seen = self.cluster, set[str]()
        offers = cluster.offers.fitting(self.request_class.size, self.nodes)
        later = cluster.preemptible.after(None if self.guaranteed else self.sort_key)
        held = (holding.held for holding in chain(cluster.terminating.values(), later))
        for node in chain.from_iterable(chain((offer.names for offer in offers), held)):
            if node not in seen:
                seen.add(node)
                yield node

    def _catch_up(self) -> None:
        if self._change_count != self.cluster.change_count:
            self._invalidate(self.cluster.changed_since(self._change_count))
            self._change_count = self.cluster.change_count

    def _invalidate(self, nodes: Iterable[str]) -> None:
        if self._unchecked is not None:
            self._unchecked.update(dict.fromkeys(nodes))
        if self._untimed is not None:
            self._untimed.update(nodes)
