"""Finds where a waiting job would fit if the jobs that it may preempt were gone."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.nodes import GangHosts
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import Resources, capacity
from yarn_gpu_scheduler.core.planning.waiting import RequestClass

# The search looks at this many nodes more than a gang needs, to find cheaper victims.
_SPARE_CHOICES = 24


@dataclass(slots=True)
class GroupSearch:
    """One group of the waiting job, with what has been found for it so far."""

    size: Resources
    min_workers: int
    nodes: frozenset[str]
    # How many workers each node would hold, their sum, and the nodes that must be checked again.
    rooms: dict[str, int] = field(default_factory=dict)
    room: int = 0
    unchecked: dict[str, None] | None = None
    # For each node, the times at which time limits make room for one more worker.
    openings_s: dict[str, list[float]] = field(default_factory=dict)
    untimed: set[str] | None = None


class PreemptionCandidates:
    """The jobs that one waiting job may preempt, and the room that this would make on each node.

    One instance is kept for the head of each class queue. It recomputes only the nodes that
    changed.
    """

    def __init__(
        self,
        cluster: Cluster,
        request_class: RequestClass,
        hosts: GangHosts,
        sort_key: SortKey,
        guaranteed: bool,
    ) -> None:
        self.cluster, self.request_class, self.hosts = cluster, request_class, hosts
        self.sort_key, self.guaranteed = sort_key, guaranteed
        # No job is preempted for a node that may have the wrong GPUs, if other nodes will do.
        self.groups = [
            GroupSearch(group.size, workers, its.known if its.known_room >= workers else its.names)
            for (group, workers), its in zip(request_class.smallest, hosts.by_group, strict=True)
        ]
        self._change_count = cluster.change_count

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

    def cleared(self, node: str, *, surely: bool = False) -> Resources:
        """Returns what the node would have free if every job that may be preempted were gone.

        Elastic jobs count as giving up all that they can on this one node. With `surely`, they give
        up only what they could while also shrinking on their other nodes.
        """
        free = self.cluster.balance(node)
        for holding in self.cluster.on_node[node]:
            if self.may_stop(holding):
                free = free.plus(holding.held[node])
            elif surplus := holding.surplus:
                free = free.plus(surplus.surely(node) if surely else surplus.at_most(node))
        return free

    def rooms(self, group: GroupSearch, *, every: bool = False) -> tuple[int, dict[str, int]]:
        """Returns at most how many of a group's workers would fit in all, and on each node.

        If there is plenty of room, the search stops early, unless `every` is set.
        """
        self._catch_up()
        cluster, size, rooms = self.cluster, group.size, group.rooms
        # An elastic job cannot shrink on all of its nodes at once, so those may be of no use.
        enough = self.request_class.workers + _SPARE_CHOICES + cluster.shrinkable_nodes
        unchecked: Iterable[str]
        if group.unchecked is None:
            rooms.clear()
            group.room, unchecked = 0, self._nodes_to_check(group)
        else:
            unchecked = group.unchecked
            group.room -= sum([rooms.pop(node, 0) for node in unchecked])
        for node in unchecked:
            if len(rooms) >= enough and not every:
                # The next call starts over, because the cheapest victims may have changed by then.
                group.unchecked = None
                return group.room, rooms
            if node in group.nodes and (
                count := capacity(self.cleared(node), size, cluster.settings.master)
            ):
                rooms[node] = count
                group.room += count
        group.unchecked = {}
        return group.room, rooms

    def due_s(self) -> float:
        """Returns when time limits make room for each group, or infinity if they never do."""
        self._catch_up()
        return max(map(self._due_s, self.groups))

    def _due_s(self, group: GroupSearch) -> float:
        for node in group.nodes if group.untimed is None else group.untimed & group.nodes:
            group.openings_s[node] = self._openings_on(group, node)
        group.untimed = set()
        openings_s = sorted([at_s for times in group.openings_s.values() for at_s in times])
        min_workers = group.min_workers
        return openings_s[min_workers - 1] if len(openings_s) >= min_workers else math.inf

    def _openings_on(self, group: GroupSearch, node: str) -> list[float]:
        size, min_workers, master = group.size, group.min_workers, self.cluster.settings.master
        free = self.cleared(node)
        openings_s = [-math.inf] * min(min_workers, capacity(free, size, master))
        for holding in sorted(self.cluster.on_node[node], key=attrgetter("ends_by_s")):
            if holding.ends_by_s == math.inf or len(openings_s) == min_workers:
                break
            if not self.may_stop(holding):
                free = free.plus(holding.held[node])
                if holding.surplus:
                    free = free.less(holding.surplus.at_most(node))
                count = min(min_workers, capacity(free, size, master))
                openings_s += [holding.ends_by_s] * (count - len(openings_s))
        return openings_s

    def _nodes_to_check(self, group: GroupSearch) -> Iterator[str]:
        """Yields every node that could have room, those with the cheapest victims first."""
        cluster, seen = self.cluster, set[str]()
        offers = cluster.offers.fitting(group.size, group.nodes)
        later = cluster.preemptible.after(None if self.guaranteed else self.sort_key)
        holdings = chain(cluster.terminating.values(), cluster.shrinkable.values(), later)
        held = (holding.held for holding in holdings)
        for node in chain.from_iterable(chain((offer.names for offer in offers), held)):
            if node not in seen:
                seen.add(node)
                yield node

    def _catch_up(self) -> None:
        if self._change_count != self.cluster.change_count:
            self._invalidate(self.cluster.changed_since(self._change_count))
            self._change_count = self.cluster.change_count

    def _invalidate(self, nodes: Iterable[str]) -> None:
        for group in self.groups:
            if group.unchecked is not None:
                group.unchecked.update(dict.fromkeys(nodes))
            if group.untimed is not None:
                group.untimed.update(nodes)
