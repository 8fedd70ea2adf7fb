"""Backfill under `reserve_after: strict`: what a job that cannot give way may use.

It must not delay any earlier, blocked job, and only time limits count as proof.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.placement import Offer
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, capacity
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry


class BlockedJobs:
    """The jobs that a scheduling cycle has found blocked, and what they leave for later jobs.

    Each answer is computed only when it is asked for.
    """

    def __init__(
        self, cluster: Cluster, now_s: float, due_s: Callable[[QueueEntry], float]
    ) -> None:
        self._cluster, self._now_s, self._due_s = cluster, now_s, due_s
        self.first: QueueEntry | None = None
        # The blocked jobs that `window_s` has yet to take into account. The flag says whether the
        # job could start as soon as there is room.
        self._untimed: list[tuple[QueueEntry, bool]] = []
        self._window_s = math.inf
        self._unchecked: list[QueueEntry] = []
        # What the blocked jobs might need on one node, keyed by the set of nodes that they could
        # use and then by a node's total resources.
        self._needs: dict[frozenset[str], dict[Resources, Resources]] = defaultdict(dict)
        # The sets of nodes whose GPUs the blocked jobs could use.
        self._gpu_hosts: dict[frozenset[str], None] = {}

    def add(self, entry: QueueEntry, *, ready: bool) -> None:
        self.first = self.first or entry
        self._untimed.append((entry, ready))
        self._unchecked.append(entry)
        if entry.request_class.needs_gpus:
            self._gpu_hosts[entry.class_queue.hosts(self._cluster.nodes).names] = None

    def window_s(self, wanted_s: float) -> float:
        """Returns for how long idle resources may be borrowed.

        A result below `wanted_s` is only an upper bound, because the search stops there.
        """
        grace_s = self._cluster.settings.max_grace_s
        while self._untimed and self._window_s >= wanted_s:
            entry, ready = self._untimed.pop(0)
            if ready or entry.max_run_s <= self._window_s:
                # If no time limit says when the blocked job can start, it could start at any
                # moment.
                wait_s = self._due_s(entry) - self._now_s
                wait_s = wait_s if math.isfinite(wait_s) else grace_s
                self._window_s = min(self._window_s, wait_s)
        return self._window_s

    def unwanted(self, nodes: frozenset[str]) -> frozenset[str]:
        """Returns those of `nodes` on which no blocked job could use a GPU."""
        if nodes in self._gpu_hosts:
            return frozenset()
        return nodes.difference(*self._gpu_hosts)

    def spare(self, offers: Sequence[Offer], size: Resources) -> Sequence[Offer]:
        """Returns the offers without what blocked jobs might need on any node that suits them."""
        if offers:
            self._add_up_needs()
        for hosts, needs in self._needs.items():
            spare = []
            for free, total, rack, names in offers:
                left = free.minus(needs.get(total, NOTHING))
                if others := [name for name in names if name not in hosts]:
                    spare.append(Offer(free, total, rack, others))
                if len(others) < len(names) and left.holds(size):
                    spare.append(Offer(left, total, rack, [n for n in names if n in hosts]))
            offers = spare
        return offers

    def _add_up_needs(self) -> None:
        nodes, master = self._cluster.nodes, self._cluster.settings.master
        for entry in self._unchecked:
            groups, queue = entry.request_class.groups, entry.request_class.queue
            for group, hosts in zip(groups, entry.class_queue.hosts(nodes).by_group, strict=True):
                needs, workers = self._needs[hosts.names], entry.request_class.workers
                for total in nodes.accepted(group.constraints, queue):
                    if count := min(group.workers, workers, capacity(total, group.size, master)):
                        needed = group.size.times(count).plus(master)
                        # Any GPU of this node could be the one that the blocked job waits for.
                        needed = needed._replace(gpus=total.gpus if needed.gpus else 0)
                        needs[total] = needs.get(total, NOTHING).plus(needed)
        self._unchecked.clear()
