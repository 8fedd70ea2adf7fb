"""Where a waiting job would fit if the jobs that it may stop were gone, now and later."""

import math
from collections.abc import Iterable
from operator import attrgetter

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.nodes import Hosts
from yarn_gpu_scheduler.core.cluster.placement import capacity
from yarn_gpu_scheduler.core.cluster.reservations import Holder
from yarn_gpu_scheduler.core.model.policy import Rank
from yarn_gpu_scheduler.core.planning.waiting import Shape

# How many nodes beyond those that a gang needs are weighed for cheaper victims.
_SPARE_CHOICES = 24


class Prospect:
    """Kept for the first job of each line, and brought up to date only where nodes changed."""

    def __init__(
        self, cluster: Cluster, shape: Shape, hosts: Hosts, rank: Rank, guaranteed: bool
    ) -> None:
        self.cluster, self.shape, self.hosts = cluster, shape, hosts
        self.rank, self.guaranteed = rank, guaranteed
        # Nobody is stopped for a node that may have the wrong GPUs, if others will do.
        self.nodes = hosts.known if hosts.known_room >= shape.fewest else hosts.names
        self._change_count = cluster.change_count
        # How many workers each node would hold, and the nodes for which that is not known.
        self._rooms: dict[str, int] = {}
        self._room = 0
        self._unweighed: dict[str, None] | None = None
        # When time limits make room for each further worker on a node.
        self._openings_s: dict[str, list[float]] = {}
        self._untimed: set[str] | None = None

    def may_stop(self, holder: Holder) -> bool:
        if holder.leaving:
            return True
        shape = self.shape
        if not (holder.stoppable and shape.stops_others):
            return False
        if holder.job.request.queue != shape.queue:
            if holder.guaranteed:
                return False
            if self.guaranteed and holder.gives_back and holder.total.gpus:
                return True
        if holder.rank < self.rank:
            return False
        if holder.promised or holder.job.request.priority < shape.priority:
            return True
        return holder.yields_to_earlier and holder.start_s > shape.spares_until_s

    def move_to(self, rank: Rank) -> None:
        """Another job is now the first of the line."""
        if rank != self.rank:
            for holder in self.cluster.ranked.between(rank, self.rank):
                self._doubt(holder.held)
            self.rank = rank

    def cleared(self, node: str) -> list[int]:
        """What the node would have free."""
        free = self.cluster.balance(node)
        for holder in self.cluster.on_node[node]:
            if self.may_stop(holder):
                gpus, cpus, memory_mib = holder.held[node]
                free = [free[0] + gpus, free[1] + cpus, free[2] + memory_mib]
        return free

    def rooms(self, *, every: bool = False) -> tuple[int, dict[str, int]]:
        """How many workers fit in all, and on each node. With room to spare, only some nodes."""
        self._catch_up()
        cluster, size, rooms = self.cluster, self.shape.size, self._rooms
        if self._unweighed is None:
            rooms.clear()
            self._room, self._unweighed = 0, self._promising()
        enough = math.inf if every else self.shape.workers + _SPARE_CHOICES
        for node in self._unweighed:
            self._room -= rooms.pop(node, 0)
        for node in self._unweighed:
            if len(rooms) >= enough:
                # Next time, other jobs will be the last in rank.
                self._unweighed = None
                return self._room, rooms
            if node in self.nodes and (
                count := capacity(self.cleared(node), size, cluster.settings.master)
            ):
                rooms[node] = count
                self._room += count
        self._unweighed.clear()
        return self._room, rooms

    def due_s(self) -> float:
        """When time limits make room for the job; infinite if they never do."""
        self._catch_up()
        for node in self.nodes if self._untimed is None else self._untimed & self.nodes:
            self._openings_s[node] = self._openings_on(node)
        self._untimed = set()
        openings_s = sorted([at_s for times in self._openings_s.values() for at_s in times])
        fewest = self.shape.fewest
        return openings_s[fewest - 1] if len(openings_s) >= fewest else math.inf

    def _openings_on(self, node: str) -> list[float]:
        size, fewest, master = self.shape.size, self.shape.fewest, self.cluster.settings.master
        free = self.cleared(node)
        openings_s = [-math.inf] * min(fewest, capacity(free, size, master))
        for holder in sorted(self.cluster.on_node[node], key=attrgetter("ends_by_s")):
            if holder.ends_by_s == math.inf or len(openings_s) == fewest:
                break
            if not self.may_stop(holder):
                gpus, cpus, memory_mib = holder.held[node]
                free = [free[0] + gpus, free[1] + cpus, free[2] + memory_mib]
                count = min(fewest, capacity(free, size, master))
                openings_s += [holder.ends_by_s] * (count - len(openings_s))
        return openings_s

    def _promising(self) -> dict[str, None]:
        """Every node that could have room, those with the cheapest victims first."""
        cluster = self.cluster
        offers = cluster.offers.holding(self.shape.size, self.nodes)
        later = cluster.ranked.after(None if self.guaranteed else self.rank)
        return dict.fromkeys(
            [node for offer in offers for node in offer.names]
            + [node for holder in (*cluster.leaving.values(), *later) for node in holder.held]
        )

    def _catch_up(self) -> None:
        if self._change_count != self.cluster.change_count:
            self._doubt(self.cluster.changed_since(self._change_count))
            self._change_count = self.cluster.change_count

    def _doubt(self, nodes: Iterable[str]) -> None:
        if self._unweighed is not None:
            self._unweighed.update(dict.fromkeys(nodes))
        if self._untimed is not None:
            self._untimed.update(nodes)
