"""Chooses the jobs to preempt for a waiting job."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.placement import capacity
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates

_Cost = tuple[float, ...]


class _Option(NamedTuple):
    """A way to put one more worker on a node."""

    cost: _Cost
    # These two make workers share nodes, and prefer the fullest node.
    negated_workers: int
    spare_gpus: int
    node: str
    victims: list[Holding]


class PreemptionPlan:
    """Places a gang on paper, and collects the cheapest victims that make room for it.

    It changes nothing, so no job is stopped unless the whole gang then fits.
    """

    def __init__(
        self, candidates: PreemptionCandidates, now_s: float, victims: Iterable[Holding] = ()
    ) -> None:
        self._candidates, self._now_s = candidates, now_s
        self._cluster = candidates.cluster
        self.victims = dict.fromkeys(victims)
        # The node of each worker that has been placed so far.
        self.nodes: list[str] = []
        self._workers: Counter[str] = Counter()

    def add(self, size: Resources, workers: int, nodes: Collection[str]) -> bool:
        """Places more workers, each where it costs least. Returns False if not all of them fit."""
        options = {node: o for node in nodes if (o := self._option(node, size, workers))}
        heap = [(option[:4], node) for node, option in options.items()]
        heapq.heapify(heap)
        while workers and heap:
            key, node = heapq.heappop(heap)
            option = options.get(node)
            if not option or option[:4] != key:
                continue
            workers -= 1
            self.nodes.append(node)
            self._workers[node] += 1
            self.victims.update(dict.fromkeys(option.victims))
            touched = {node, *(name for victim in option.victims for name in victim.held)}
            for name in touched & options.keys() if workers else ():
                if again := self._option(name, size, workers):
                    options[name] = again
                    heapq.heappush(heap, (again[:4], name))
                else:
                    del options[name]
        return not workers

    def _option(self, node: str, size: Resources, missing: int) -> _Option | None:
        cluster, count = self._cluster, self._workers[node] + 1
        free, needed = cluster.balance(node), size.times(count).plus(cluster.settings.master)
        spare = [free[0] - needed[0], free[1] - needed[1], free[2] - needed[2]]
        possible = []
        for holding in cluster.on_node[node]:
            if holding in self.victims:
                _give(spare, holding.held[node])
            elif self._candidates.may_stop(holding):
                possible.append(holding)
        if min(spare) >= 0:
            return _Option((), -count, spare[0], node, [])
        choices = [[victim] for victim in possible if _covers(spare, victim.held[node])]
        for holding in possible:
            _give(spare, holding.held[node])
        if min(spare) < 0:
            return None
        if len(choices) < len(possible):
            # The jobs that cost most to stop are spared first. The second order spares the smallest
            # first, which can leave fewer victims.
            possible.sort(key=lambda holding: self._cost([holding], 1), reverse=True)
            choices.append(_needed_victims(node, possible, spare))
            if len(choices[-1]) > 1:
                possible.sort(key=lambda victim: (_is_going(victim), victim.held[node].gpus))
                choices.append(_needed_victims(node, possible, spare))
        cost, index = min((self._cost(c, missing), index) for index, c in enumerate(choices))
        return _Option(cost, -count, spare[0], node, choices[index])

    def _cost(self, victims: Sequence[Holding], missing: int) -> _Cost:
        real = [victim for victim in victims if not _is_going(victim)]
        if not real:
            return (-1e18, sum(victim.nominated for victim in victims))
        first = min([victim.sort_key for victim in real])
        # A victim with several nodes makes room for several workers.
        count = sum([1 / min(len(victim.held), missing) for victim in real])
        if -first.negated_priority == self._candidates.request_class.priority:
            # A job that gives way makes later jobs give way in turn, so the latest job is cheapest.
            return (-first.negated_priority, -first.level, -first.arrival_s, -first.number, count)
        lost_gpu_s = sum(
            victim.total.gpus
            * (timing.unsaved_s(victim.job, self._now_s) + (victim.job.status.save_s or 0))
            for victim in real
        )
        unsaving = sum(not victim.job.request.can_save for victim in real)
        return (
            -first.negated_priority,
            unsaving,
            count,
            lost_gpu_s,
            -first.arrival_s,
            -first.number,
        )


def room_if_cleared(
    candidates: PreemptionCandidates, size: Resources, nodes: Iterable[str]
) -> list[str]:
    master = candidates.cluster.settings.master
    return [node for node in sorted(nodes) if capacity(candidates.cleared(node), size, master)]


def _is_going(holding: Holding) -> bool:
    return holding.nominated or holding.job.status.stop is not None


def _give(spare: list[int], held: Resources) -> None:
    spare[0] += held[0]
    spare[1] += held[1]
    spare[2] += held[2]


def _covers(spare: list[int], held: Resources) -> bool:
    return spare[0] + held[0] >= 0 and spare[1] + held[1] >= 0 and spare[2] + held[2] >= 0


def _needed_victims(node: str, possible: Sequence[Holding], spare: Sequence[int]) -> list[Holding]:
    """Spares each possible victim in turn if the gang still fits, and returns the others.

    `spare` is what the node would have left over if all of them were gone.
    """
    gpus, cpus, memory_mib = spare
    victims = []
    for holding in possible:
        held = holding.held[node]
        if held[0] <= gpus and held[1] <= cpus and held[2] <= memory_mib:
            gpus, cpus, memory_mib = gpus - held[0], cpus - held[1], memory_mib - held[2]
        else:
            victims.append(holding)
    return victims
