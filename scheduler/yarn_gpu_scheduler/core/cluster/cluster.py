"""What each node has, what our jobs hold on it, and what other applications use."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from yarn_gpu_scheduler.core.cluster.confirmed_usage import ConfirmedUsage
from yarn_gpu_scheduler.core.cluster.health import Health
from yarn_gpu_scheduler.core.cluster.holdings import Holding, PreemptibleIndex
from yarn_gpu_scheduler.core.cluster.nodes import Nodes
from yarn_gpu_scheduler.core.cluster.pinned_devices import PinnedDevices
from yarn_gpu_scheduler.core.cluster.placement import Offers
from yarn_gpu_scheduler.core.cluster.quotas import Quotas
from yarn_gpu_scheduler.core.cluster.surplus import Surplus
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.model.settings import Settings

_CHANGES_KEPT = 4096


class Cluster:
    """The core's view of the cluster: its nodes, and what jobs hold on them.

    It keeps the indexes that planning reads up to date with every change.
    """

    def __init__(self, settings: Settings, health: Health) -> None:
        self.settings = settings
        self.health = health
        self.nodes = Nodes(settings)
        self.total: dict[str, Resources] = {}
        self.other_use: dict[str, Resources] = {}
        self.confirmed_usage = ConfirmedUsage()
        self.pinned_devices = PinnedDevices()
        self.offers = Offers()
        self.quotas = Quotas(settings, self.nodes, lambda holding: self._mark_changed(holding.held))
        # Each holding is kept under its job's id.
        self.holdings: dict[str, Holding] = {}
        self.on_node: dict[str, list[Holding]] = defaultdict(list)
        self.terminating: dict[str, Holding] = {}
        # The holdings of elastic jobs that have workers to give up, or are giving some up.
        self.shrinkable: dict[str, Holding] = {}
        self.shrinkable_nodes = 0
        self.preemptible = PreemptibleIndex()
        # How many holdings have each priority.
        self.priorities: Counter[int] = Counter()
        self._held: dict[str, Resources] = defaultdict(Resources)
        self._balances: dict[str, Resources] = {}
        # The nodes that changed, oldest first. A cached search repeats its work only for those.
        self._changes: list[str] = []
        self.change_count = 0

    def allocated(self, node: str) -> Resources:
        """Returns what allocations hold on the node, without what is held for nominated jobs."""
        allocated = self._held.get(node, NOTHING)
        for holding in self.on_node.get(node, ()):
            if holding.nominated:
                allocated = allocated.minus(holding.held[node])
        return allocated

    def free(self, node: str) -> Resources:
        return self.offers.free(node)

    def balance(self, node: str) -> Resources:
        """Returns what is free on the node. It is negative where the node is overbooked."""
        return self._balances[node]

    def hold(self, holding: Holding) -> None:
        self.holdings[holding.job.id] = holding
        self.priorities[holding.job.request.priority] += 1
        self.preemptible.add(holding)
        if holding.terminating:
            self.terminating[holding.job.id] = holding
        for node, held in holding.held.items():
            self._held[node] = self._held[node].plus(held)
            self.on_node[node].append(holding)
            self._update_offer(node)
        self._mark_changed(holding.held)
        self.quotas.add(holding)

    def release(self, holding: Holding) -> None:
        del self.holdings[holding.job.id]
        self.priorities -= Counter([holding.job.request.priority])
        self.preemptible.remove(holding)
        self.terminating.pop(holding.job.id, None)
        self._set_shrinkable(holding, False)
        for node, held in holding.held.items():
            self._held[node] = self._held[node].minus(held)
            self.on_node[node].remove(holding)
            self._update_offer(node)
        self._mark_changed(holding.held)
        self.quotas.remove(holding)

    def update(
        self, holding: Holding, sort_key: SortKey, ends_by_s: float, terminating: bool
    ) -> None:
        before = (holding.sort_key, holding.ends_by_s, holding.terminating)
        if (sort_key, ends_by_s, terminating) == before:
            return
        if sort_key != holding.sort_key:
            self.preemptible.remove(holding)
            holding.sort_key = sort_key
            self.preemptible.add(holding)
        holding.ends_by_s, holding.terminating = ends_by_s, terminating
        if terminating:
            self.terminating[holding.job.id] = holding
        else:
            self.terminating.pop(holding.job.id, None)
        self._mark_changed(holding.held)

    def set_surplus(self, holding: Holding, surplus: Surplus) -> None:
        if surplus != holding.surplus:
            holding.surplus = surplus
            self._set_shrinkable(holding, bool(surplus.workers or surplus.given))
            self._mark_changed(holding.held)

    def _set_shrinkable(self, holding: Holding, shrinkable: bool) -> None:
        if self.shrinkable.pop(holding.job.id, None):
            self.shrinkable_nodes -= len(holding.held)
        if shrinkable:
            self.shrinkable[holding.job.id] = holding
            self.shrinkable_nodes += len(holding.held)

    def change_priority(self, holding: Holding, priority: int) -> None:
        """Call it just before the holding's job gets this priority."""
        self.priorities[priority] += 1
        self.priorities -= Counter([holding.job.request.priority])

    def changed_since(self, change_count: int) -> Iterable[str]:
        missed = self.change_count - change_count
        if missed > len(self._changes):
            return self.total
        return self._changes[len(self._changes) - missed :]

    def see(self) -> bool:
        """Takes in the latest report and the nodes' health. Returns True if anything changed.

        Use that is not surely ours counts as other applications' use. So a container of ours that
        has not been reported yet counts twice for a moment, which is the safe error.
        """
        nodes_changed = self.health.changed and self.nodes.see(self.health)
        self.health.changed = False
        if nodes_changed:
            self.total = {name: node.total for name, node in self.nodes.facts.items()}
            self.other_use, self._balances, self.offers = {}, {}, Offers()
        changed = []
        for node in self.health.reports.values():
            ours = self.confirmed_usage.by_node.get(node.name, NOTHING)
            others = NOTHING if node.used == ours else node.used.minus(ours)
            if self.other_use.get(node.name) != others:
                self.other_use[node.name] = others
                self._update_offer(node.name)
                changed.append(node.name)
        self._mark_changed(changed)
        return nodes_changed or bool(changed)

    def _update_offer(self, name: str) -> None:
        if node := self.nodes.facts.get(name):
            balance = node.total.less(self.other_use[name]).less(self._held[name])
            self._balances[name] = balance
            free = NOTHING if node.closed else balance.minus(NOTHING)
            self.offers.set(name, free, node.total, node.rack)

    def _mark_changed(self, nodes: Iterable[str]) -> None:
        before = len(self._changes)
        self._changes += nodes
        self.change_count += len(self._changes) - before
        if len(self._changes) > 2 * _CHANGES_KEPT:
            del self._changes[:-_CHANGES_KEPT]
