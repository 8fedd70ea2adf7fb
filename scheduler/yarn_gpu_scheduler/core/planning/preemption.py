"""Chooses the jobs to preempt or to shrink for a waiting job."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.placement import place_groups
from yarn_gpu_scheduler.core.cluster.surplus import Surplus
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.gangs import group_of_each_worker
from yarn_gpu_scheduler.core.model.jobs import EndReason
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates

# The jobs that must stop for another. One that only shrinks has its surplus as it will then be.
Victims = dict[Holding, Surplus | None]
_Cost = tuple[float, ...]
# Any other cost begins with a priority, and so is higher than these.
_ONLY_A_WAIT = -1e18
_ONLY_A_RESIZE = -1e17


def make_room(
    candidates: PreemptionCandidates,
    workers: int,
    choices: Sequence[Collection[str]],
    forced: Victims,
    now_s: float,
) -> tuple[tuple[str, ...], Victims] | None:
    """Returns the nodes and the cheapest victims for a gang, given each group's choice of nodes."""
    groups, plans = candidates.request_class.groups, list[_PreemptionPlan]()

    def place(index: int, used: Mapping[str, Resources]) -> list[str] | None:
        if not used:
            plans.append(_PreemptionPlan(candidates, now_s, forced))
        return plans[-1].add(
            groups[index].size, min(groups[index].workers, workers), choices[index]
        )

    nodes = place_groups(groups, candidates.hosts.by_group, place)
    return (nodes, plans[-1].victims) if nodes else None


def clear_nodes(
    candidates: PreemptionCandidates, nodes: Sequence[str], forced: Victims, now_s: float
) -> Victims | None:
    """Returns the cheapest victims for a gang on these very nodes, or None if it cannot fit."""
    plan = _PreemptionPlan(candidates, now_s, forced)
    groups = group_of_each_worker(candidates.request_class.groups, len(nodes))
    fits = all(plan.add(group.size, 1, [node]) for group, node in zip(groups, nodes, strict=True))
    return plan.victims if fits else None


class _Option(NamedTuple):
    """A way to put one more worker on a node."""

    cost: _Cost
    # These two make workers share nodes, and prefer the fullest node.
    negated_workers: int
    spare_gpus: int
    node: str
    victims: Victims


class _PreemptionPlan:
    """Places a gang on paper, and collects the cheapest victims that make room for it.

    It changes nothing, so no job is stopped unless the whole gang then fits.
    """

    def __init__(self, candidates: PreemptionCandidates, now_s: float, victims: Victims) -> None:
        self._candidates, self._now_s = candidates, now_s
        self._cluster = candidates.cluster
        self.victims = dict(victims)
        # What the workers that have been placed so far take on each node, and how many they are.
        self._used: dict[str, Resources] = {}
        self._workers: Counter[str] = Counter()

    def add(self, size: Resources, workers: int, nodes: Collection[str]) -> list[str] | None:
        """Places more workers, each where it costs least. Returns their nodes if all fit."""
        options = {node: o for node in nodes if (o := self._option(node, size, workers))}
        heap = [(option[:4], node) for node, option in options.items()]
        heapq.heapify(heap)
        placed = []
        while workers and heap:
            key, node = heapq.heappop(heap)
            option = options.get(node)
            if not option or option[:4] != key:
                continue
            workers -= 1
            placed.append(node)
            self._used[node] = self._used.get(node, NOTHING).plus(size)
            self._workers[node] += 1
            self.victims.update(option.victims)
            touched = {node, *(name for victim in option.victims for name in victim.held)}
            for name in touched & options.keys() if workers else ():
                if again := self._option(name, size, workers):
                    options[name] = again
                    heapq.heappush(heap, (again[:4], name))
                else:
                    del options[name]
        return None if workers else placed

    def _option(self, node: str, size: Resources, missing: int) -> _Option | None:
        cluster, count = self._cluster, self._workers[node] + 1
        needed = self._used.get(node, NOTHING).plus(size).plus(cluster.settings.master)
        spare = cluster.balance(node).less(needed)
        # What the node would gain from each job that may be stopped whole.
        gains: dict[Holding, Resources] = {}
        elastic = []
        for holding in cluster.on_node[node]:
            held = holding.held[node]
            if holding in self.victims:
                shrunk = self.victims[holding]
                given = shrunk.freed(node) if shrunk else held
                spare, held = spare.plus(given), held.less(given)
                if not shrunk:
                    continue
            if self._candidates.may_stop(holding):
                gains[holding] = held
            if holding.surplus and not holding.terminating:
                elastic.append(holding)
        if spare.holds(NOTHING):
            return _Option((), -count, spare.gpus, node, {})
        best = self._stopping(spare, gains, missing)
        if elastic and not (best and best[0][0] == _ONLY_A_WAIT):
            shrinking = self._shrinking(node, size, spare, gains, elastic, missing)
            if shrinking and not (best and best[0] <= shrinking[0]):
                best = shrinking
        if not best:
            return None
        spare_gpus = spare.gpus + sum([gain.gpus for gain in gains.values()])
        return _Option(best[0], -count, spare_gpus, node, best[1])

    def _stopping(
        self, spare: Resources, gains: Mapping[Holding, Resources], missing: int
    ) -> tuple[_Cost, Victims] | None:
        """Returns the cheapest jobs whose stop would make up for a negative `spare`."""
        choices = [[victim] for victim, gain in gains.items() if spare.plus(gain).holds(NOTHING)]
        for gain in gains.values():
            spare = spare.plus(gain)
        if not spare.holds(NOTHING):
            return None
        if len(choices) < len(gains):
            # The jobs that cost most to stop are spared first. The second order spares the smallest
            # first, which can leave fewer victims.
            possible = sorted(gains, key=lambda holding: self._cost([holding], 1), reverse=True)
            choices.append(_needed_victims(possible, gains, spare))
            if len(choices[-1]) > 1:
                possible.sort(key=lambda victim: (_is_going(victim), gains[victim].gpus))
                choices.append(_needed_victims(possible, gains, spare))
        cost, index = min((self._cost(c, missing), index) for index, c in enumerate(choices))
        return cost, dict.fromkeys(choices[index])

    def _shrinking(
        self,
        node: str,
        size: Resources,
        spare: Resources,
        gains: Mapping[Holding, Resources],
        elastic: list[Holding],
        missing: int,
    ) -> tuple[_Cost, Victims] | None:
        """Takes all surplus on the node, stops jobs if that is too little, and returns the rest."""
        gains, taken = dict(gains), dict[Holding, tuple[Surplus, Resources]]()
        for holding in sorted(elastic, key=self._resize_cost, reverse=True):
            shrunk = self.victims.get(holding)
            surplus = shrunk or holding.surplus
            assert surplus
            gain = surplus.at_most(node).less(shrunk.freed(node) if shrunk else NOTHING)
            taken[holding], spare = (surplus, gain), spare.plus(gain)
            if holding in gains:
                gains[holding] = gains[holding].less(gain)
        stopping = ((), {}) if spare.holds(NOTHING) else self._stopping(spare, gains, missing)
        if not stopping:
            return None
        cost, victims = stopping
        for victim in victims:
            spare = spare.plus(gains[victim])
            taken.pop(victim, None)
        shrunk_now, given = [], 0
        for holding, (surplus, gain) in taken.items():
            if spare.holds(gain):
                spare = spare.less(gain)
                continue
            most = min(surplus.kept[node], surplus.workers)
            unneeded = min(most, spare.count_of(surplus.size))
            spare = spare.less(surplus.size.times(unneeded))
            victims[holding] = surplus.after_giving({node: most - unneeded})
            shrunk_now.append(holding)
            given += most - unneeded
        if not cost or cost[0] == _ONLY_A_WAIT:
            # A job's surplus is limited, so it is spent where it makes room for the most workers.
            gained = min(missing, 1 + spare.count_of(size))
            cost = (_ONLY_A_RESIZE, sum(map(self._resize_cost, shrunk_now)), given / gained)
        return cost, victims

    def _resize_cost(self, holding: Holding) -> int:
        """Returns the GPUs that a resize would leave idle. One more change costs nothing."""
        is_running = holding.job.attempt and not holding.job.status.stop
        return 1 + holding.total.gpus if is_running and holding not in self.victims else 0

    def _cost(self, victims: Sequence[Holding], missing: int) -> _Cost:
        real = [victim for victim in victims if not _is_going(victim)]
        if not real:
            return (_ONLY_A_WAIT, sum(victim.nominated for victim in victims))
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


def _is_going(holding: Holding) -> bool:
    return holding.nominated or holding.job.status.stop not in (None, EndReason.RESIZED)


def _needed_victims(
    possible: Sequence[Holding], gains: Mapping[Holding, Resources], spare: Resources
) -> list[Holding]:
    """Spares each possible victim in turn if the gang still fits, and returns the others.

    `spare` is what the node would have left over if all of them were gone.
    """
    victims = []
    for holding in possible:
        if spare.holds(gains[holding]):
            spare = spare.less(gains[holding])
        else:
            victims.append(holding)
    return victims
