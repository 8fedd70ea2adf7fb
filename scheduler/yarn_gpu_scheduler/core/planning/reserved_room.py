"""Chooses the nodes of one reservation, and says for how long later jobs may borrow them.

A later job that cannot give way may use what is reserved only if it is likely to end before the
reserved job could start. Such guesses can be wrong, and a stream of wrong ones could hold the nodes
for ever. Two rules bound that, if no job runs for longer than a time T:

1. The reservation moves to better nodes only while a job in its way has run for a third of the
   reservation's life. So it stays where it is after 3T, and the jobs that it found there are gone
   after 4T.
2. A job that borrowed reserved room lets others borrow behind it only once it has run for half of
   the reservation's life. So nobody borrows after 4T, and the nodes are clear after 5T.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.placement import demand, place_groups
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.model.guesses import Guesses
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, capacity
from yarn_gpu_scheduler.core.planning.candidates import GroupSearch, PreemptionCandidates
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry

# These are the shares of the two rules. Larger ones tighten the bound, but leave more GPUs idle
# beside a job that turns out to be long.
_AGE_TO_MOVE = 1 / 3
_AGE_TO_LEND = 1 / 2
# Ten run times say little about the rare long job, so a running job's own age counts as two more.
_AGE_WEIGHT = 2
# Guessing is too slow to repeat for a large cluster at every event. So one event looks at only this
# many nodes more than the job needs, and a guess is kept a little longer for each further node.
_NODES_PER_EVENT = 150
_KEPT_S_PER_NODE = 0.05
# After this long, YARN's reports surely tell a job's containers from those of other applications.
_UNREPORTED_S = 30


class LikelyEnds:
    """Guesses when running jobs will end, for all reservations."""

    def __init__(self, guesses: Guesses) -> None:
        self._guesses = guesses
        self._ends_s: dict[Holding, float] = {}
        self._guessed_s = -math.inf
        # The version grows whenever the guesses are dropped.
        self.version = 0

    def expire(self, now_s: float, nodes: int) -> None:
        if now_s >= self._guessed_s + _KEPT_S_PER_NODE * max(0, nodes - _NODES_PER_EVENT):
            self._ends_s, self._guessed_s, self.version = {}, now_s, self.version + 1

    def of(self, holding: Holding, now_s: float) -> float:
        if (end_s := self._ends_s.get(holding)) is None:
            end_s = self._ends_s[holding] = now_s + self._guesses.left_s(
                holding.job, now_s, _AGE_WEIGHT
            )
        end_s = min(end_s, holding.ends_by_s)
        # With no limit and nothing learnt, a job is taken to be halfway through.
        return end_s if end_s < math.inf else 2 * now_s - holding.start_s


@dataclass(slots=True)
class Reservation:
    """What is remembered of one job's reservation from one scheduling cycle to the next."""

    since_s: float
    # The node of each worker, and what they need on each. Both are empty until somebody asks.
    nodes: tuple[str, ...] = ()
    needs: dict[str, Resources] = field(default_factory=dict)
    # When each of those nodes was reserved.
    taken_s: dict[str, float] = field(default_factory=dict)
    # For each group and each node that it accepts, when that is likely to have room for one more.
    openings_s: dict[int, dict[str, list[float]]] = field(default_factory=dict)
    # When the nodes were last chosen.
    chosen_s: float = -math.inf
    # If the job waits for a cap, the jobs that are likely to make room under it.
    under_cap: list[Holding] | None = None
    # The version of the likely ends and the cluster's change count that those two rest on.
    ends_version: int = 0
    change_count: int = 0


class ReservedRoom:
    """One reservation as a scheduling cycle sees it. Each answer is computed when it is asked for.

    It keeps room under the job's caps. It keeps nodes too, unless the job waits for a cap.
    """

    def __init__(
        self,
        entry: QueueEntry,
        kept: Reservation,
        ends: LikelyEnds,
        now_s: float,
        candidates: Callable[[QueueEntry], PreemptionCandidates],
        *,
        waits_for: Cap | None,
        rivals: Sequence["ReservedRoom"],
    ) -> None:
        """`rivals` are the reservations of earlier jobs, which have the first choice of nodes."""
        self.entry, self.waits_for, self._rivals = entry, waits_for, rivals
        self._ends, self._now_s, self._candidates = ends, now_s, candidates
        self._kept = kept
        self._needs: dict[str, Resources] | None = None
        self._lent_until_s = -math.inf

    def needs(self) -> dict[str, Resources]:
        """Returns what the job needs on each reserved node."""
        if self._needs is None:
            self._needs = self._work_out()
        return self._needs

    def keeps_anything(self) -> bool:
        """Whether anything is reserved. Earlier reservations may leave the job too few nodes."""
        return bool(self.waits_for or self.needs())

    def lent_until_s(self) -> float:
        """Returns the time by which a job that borrows what is reserved has to end."""
        self.needs()
        return self._lent_until_s

    def _work_out(self) -> dict[str, Resources]:
        candidates, kept, now_s = self._candidates(self.entry), self._kept, self._now_s
        self._ends.expire(now_s, len(candidates.cluster.total))
        if kept.ends_version != self._ends.version:
            kept.openings_s, kept.under_cap, kept.ends_version = {}, None, self._ends.version
        if self.waits_for:
            self._lend_behind(self._under_cap(candidates, self.waits_for), kept.since_s)
            return {}
        rivals = [rival.needs() for rival in self._rivals]
        choices = [group.nodes.difference(*rivals) for group in candidates.groups]
        # One event can take many cycles. In a large cluster, only the first looks for better nodes.
        is_fresh = kept.openings_s and kept.chosen_s == now_s
        if not self._is_among(candidates, choices) or (not is_fresh and self._may_move(candidates)):
            kept.nodes, kept.chosen_s = self._choose(candidates, choices), now_s
            groups = self.entry.request_class.groups
            kept.needs = demand(groups, kept.nodes, NOTHING) if kept.nodes else {}
            kept.taken_s = {node: kept.taken_s.get(node, now_s) for node in kept.needs}
        for node, taken_s in kept.taken_s.items():
            ends = list(self._in_the_way(candidates, node))
            self._lend_behind(ends, taken_s)
            if ends and not ends[-1][1]:
                self._lend_behind_others(candidates.cluster.on_node[node])
        master = candidates.cluster.settings.master
        return {node: needed.plus(master) for node, needed in kept.needs.items()}

    def _is_among(self, candidates: PreemptionCandidates, choices: list[frozenset[str]]) -> bool:
        """Whether every worker has a reserved node, which its group may still choose."""
        nodes, first = self._kept.nodes, 0
        for group, its in zip(candidates.groups, choices, strict=True):
            if not its.issuperset(nodes[first : first + group.min_workers]):
                return False
            first += group.min_workers
        return first == len(nodes)

    def _has_run_for(self, holding: Holding, share: float) -> bool:
        return self._now_s - holding.start_s >= share * (self._now_s - self._kept.since_s)

    def _may_move(self, candidates: PreemptionCandidates) -> bool:
        return any(
            not holding or self._has_run_for(holding, _AGE_TO_MOVE)
            for node in self._kept.needs
            for _, holding in self._in_the_way(candidates, node)
        )

    def _lend_behind(self, ends: Iterable[tuple[float, Holding | None]], taken_s: float) -> None:
        """Lends the room until these jobs end. One that started after `taken_s` is a borrower."""
        for end_s, holding in ends:
            if holding and (holding.start_s < taken_s or self._has_run_for(holding, _AGE_TO_LEND)):
                self._lent_until_s = max(self._lent_until_s, end_s)

    def _lend_behind_others(self, on_node: Iterable[Holding]) -> None:
        """Lends a node that another YARN application is on, for as long as the job has waited.

        A job of ours that has just started looks like such an application until YARN's next report,
        and lending behind that could go on for ever.
        """
        now_s = self._now_s
        for holding in (each for each in on_node if each.start_s < now_s):
            attempt = holding.job.attempt
            if not attempt or now_s - attempt.start_s < _UNREPORTED_S:
                return
        waited_s = now_s - self.entry.job.waiting_since_s(now_s)
        self._lent_until_s = max(self._lent_until_s, now_s + waited_s)

    def _choose(
        self, candidates: PreemptionCandidates, choices: list[frozenset[str]]
    ) -> tuple[str, ...]:
        """Returns the nodes that are likely to clear first, or none if there are too few."""
        kept, cluster = self._kept, candidates.cluster
        for openings_s in kept.openings_s.values():
            for node in cluster.changed_since(kept.change_count):
                openings_s.pop(node, None)
        kept.change_count = cluster.change_count
        if nodes := place_groups(
            self.entry.request_class.groups,
            candidates.hosts.by_group,
            lambda index, used: self._choose_for(candidates, index, choices[index], used),
        ):
            return nodes
        # Taking the earliest nodes can leave a later group none, although the gang fits.
        idle = candidates.hosts.idle_nodes
        return idle if frozenset[str]().union(*choices).issuperset(idle) else ()

    def _choose_for(
        self,
        candidates: PreemptionCandidates,
        index: int,
        nodes: frozenset[str],
        used: Mapping[str, Resources],
    ) -> list[str]:
        """Chooses the nodes of one group, beside what the groups before it have `used`."""
        kept, cluster, group = self._kept, candidates.cluster, candidates.groups[index]
        known, wanted = kept.openings_s.setdefault(index, {}), group.min_workers
        unknown = sorted(
            nodes.difference(known),
            key=lambda node: (node not in kept.needs, -cluster.free(node).gpus, node),
        )
        for node in unknown[: wanted + _NODES_PER_EVENT]:
            known[node] = self._openings_on(candidates, group, node, NOTHING)
        if used:
            shared = nodes.intersection(used)
            known = known | {n: self._openings_on(candidates, group, n, used[n]) for n in shared}
        openings = [(at_s, node) for node in nodes for at_s in known.get(node, ())]
        first = heapq.nsmallest(wanted, openings) if len(openings) >= wanted else []
        return [node for _, node in first]

    def _openings_on(
        self, candidates: PreemptionCandidates, group: GroupSearch, node: str, used: Resources
    ) -> list[float]:
        cluster = candidates.cluster
        beside = used.plus(cluster.settings.master)
        most = min(group.min_workers, capacity(cluster.total[node], group.size, beside))
        openings_s: list[float] = []
        for at_s, _, free in self._clearing(candidates, node):
            openings_s += [at_s] * (min(most, capacity(free, group.size, beside)) - len(openings_s))
        # Nothing says when other YARN applications will leave.
        return openings_s + [math.inf] * (most - len(openings_s))

    def _clearing(
        self, candidates: PreemptionCandidates, node: str
    ) -> Iterator[tuple[float, Holding | None, Resources]]:
        """Yields when each job is likely to leave a node, and what is free after that.

        The first item says what is free now, without the jobs that would give way.
        """
        free = candidates.cleared(node, surely=True)
        yield -math.inf, None, free
        for end_s, holding in self._by_end(candidates, candidates.cluster.on_node[node]):
            free = free.plus(holding.lasting(node))
            yield end_s, holding, free

    def _in_the_way(
        self, candidates: PreemptionCandidates, node: str
    ) -> Iterator[tuple[float, Holding | None]]:
        """Yields the jobs that have to leave a reserved node. None is another YARN application."""
        needed = self._kept.needs[node].plus(candidates.cluster.settings.master)
        for end_s, holding, free in self._clearing(candidates, node):
            if holding:
                yield end_s, holding
            if free.holds(needed):
                return
        yield math.inf, None

    def _under_cap(self, candidates: PreemptionCandidates, cap: Cap) -> list[tuple[float, Holding]]:
        """Returns the jobs that have to end before the cap has room."""
        kept, cluster = self._kept, candidates.cluster
        if kept.under_cap is None:
            excess = cap.excess(self.wanted(cluster.settings.master))
            holdings, kept.under_cap = cluster.quotas.counted_by(cap), []
            for holding in holdings:
                staying = NOTHING if candidates.may_stop(holding) else holding.lasting_total
                excess = excess.minus(holding.total.less(staying))
            for _, holding in self._by_end(candidates, holdings):
                if excess == NOTHING:
                    break
                if excess.minus(holding.lasting_total) != excess:
                    excess = excess.minus(holding.lasting_total)
                    kept.under_cap.append(holding)
        left = [each for each in kept.under_cap if cluster.holdings.get(each.job.id) is each]
        return self._by_end(candidates, left)

    def wanted(self, master: Resources) -> Resources:
        """Returns what the job needs under each of its caps."""
        return self.entry.request_class.least.plus(master)

    def _by_end(
        self, candidates: PreemptionCandidates, holdings: Iterable[Holding]
    ) -> list[tuple[float, Holding]]:
        """Returns the jobs that would not give way, with their likely ends, earliest first."""
        staying = [holding for holding in holdings if not candidates.may_stop(holding)]
        ends = [(self._ends.of(holding, self._now_s), holding) for holding in staying]
        return sorted(ends, key=itemgetter(0))
