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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.placement import Offer, capacity
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.model.guesses import Guesses
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry

# These are the shares of the two rules. Larger ones tighten the bound, but leave more GPUs idle
# beside a job that turns out to be long.
_AGE_TO_MOVE = 1 / 3
_AGE_TO_LEND = 1 / 2
# Ten run times say little about the rare long job, so a running job's own age counts as two more.
_DOUBT = 2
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
            end_s = self._ends_s[holding] = now_s + self._guesses.left_s(holding.job, now_s, _DOUBT)
        end_s = min(end_s, holding.ends_by_s)
        # With no limit and nothing learnt, a job is taken to be halfway through.
        return end_s if end_s < math.inf else 2 * now_s - holding.start_s


@dataclass(slots=True)
class Reservation:
    """What is remembered of one job's reservation from one scheduling cycle to the next."""

    since_s: float
    # How many workers each reserved node is to take. It is empty until somebody needs to know.
    workers: Counter[str] = field(default_factory=Counter)
    # When each of those nodes was reserved.
    taken_s: dict[str, float] = field(default_factory=dict)
    # For each node that the job accepts, when it is likely to have room for one more worker.
    openings_s: dict[str, list[float]] = field(default_factory=dict)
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
        """It is False if earlier reservations leave the job too few nodes."""
        return bool(self.waits_for or self.needs())

    def lent_until_s(self) -> float:
        """Returns the time by which a job that borrows what is reserved has to end."""
        self.needs()
        return self._lent_until_s

    def spare(self, offers: Sequence[Offer], size: Resources) -> list[Offer]:
        """Returns the offers without what is reserved."""
        needs, spare = self.needs(), []
        for free, total, rack, names in offers:
            if others := [name for name in names if name not in needs]:
                spare.append(Offer(free, total, rack, others))
            for name in names if len(others) < len(names) else ():
                if name in needs and (left := free.minus(needs[name])).holds(size):
                    spare.append(Offer(left, total, rack, [name]))
        return spare

    def _work_out(self) -> dict[str, Resources]:
        candidates, kept, now_s = self._candidates(self.entry), self._kept, self._now_s
        self._ends.expire(now_s, len(candidates.cluster.total))
        if kept.ends_version != self._ends.version:
            kept.openings_s, kept.under_cap, kept.ends_version = {}, None, self._ends.version
        if self.waits_for:
            self._lend_behind(self._under_cap(candidates, self.waits_for), kept.since_s)
            return {}
        nodes = candidates.nodes.difference(*(rival.needs() for rival in self._rivals))
        # One event can take many cycles. In a large cluster, only the first looks for better nodes.
        is_fresh = kept.openings_s and kept.chosen_s == now_s
        is_valid = kept.workers and nodes >= kept.workers.keys()
        if not is_valid or (not is_fresh and self._may_move(candidates)):
            kept.workers, kept.chosen_s = self._choose(candidates, nodes), now_s
            kept.taken_s = {node: kept.taken_s.get(node, now_s) for node in kept.workers}
        for node, taken_s in kept.taken_s.items():
            ends = list(self._in_the_way(candidates, node))
            self._lend_behind(ends, taken_s)
            if ends and not ends[-1][1]:
                self._lend_behind_others(candidates.cluster.on_node[node])
        size, master = self.entry.request_class.size, candidates.cluster.settings.master
        return {node: size.times(count).plus(master) for node, count in kept.workers.items()}

    def _has_run_for(self, holding: Holding, share: float) -> bool:
        return self._now_s - holding.start_s >= share * (self._now_s - self._kept.since_s)

    def _may_move(self, candidates: PreemptionCandidates) -> bool:
        return any(
            not holding or self._has_run_for(holding, _AGE_TO_MOVE)
            for node in self._kept.workers
            for _, holding in self._in_the_way(candidates, node)
        )

    def _lend_behind(self, ends: Iterable[tuple[float, Holding | None]], taken_s: float) -> None:
        """Lends the room until these jobs end. One that started after `taken_s` is a borrower."""
        for end_s, holding in ends:
            if holding and (holding.start_s < taken_s or self._has_run_for(holding, _AGE_TO_LEND)):
                self._lent_until_s = max(self._lent_until_s, end_s)

    def _lend_behind_others(self, on_node: Iterable[Holding]) -> None:
        """Another YARN application is in the way. It is taken to stay as long as the job waited.

        A job of ours that has just started looks like one until YARN's next report, and lending
        behind that could go on for ever.
        """
        now_s = self._now_s
        for holding in (each for each in on_node if each.start_s < now_s):
            attempt = holding.job.attempt
            if not attempt or now_s - attempt.start_s < _UNREPORTED_S:
                return
        waited_s = now_s - self.entry.job.waiting_since_s(now_s)
        self._lent_until_s = max(self._lent_until_s, now_s + waited_s)

    def _choose(self, candidates: PreemptionCandidates, nodes: frozenset[str]) -> Counter[str]:
        """Returns the nodes that are likely to clear first, or none if there are too few."""
        kept, cluster = self._kept, candidates.cluster
        wanted = self.entry.request_class.min_workers
        for node in cluster.changed_since(kept.change_count) if kept.openings_s else ():
            kept.openings_s.pop(node, None)
        kept.change_count = cluster.change_count
        unknown = sorted(
            nodes.difference(kept.openings_s),
            key=lambda node: (node not in kept.workers, -cluster.free(node).gpus, node),
        )
        for node in unknown[: wanted + _NODES_PER_EVENT]:
            kept.openings_s[node] = self._openings_on(candidates, node)
        openings = [(at_s, node) for node in nodes for at_s in kept.openings_s.get(node, ())]
        first = heapq.nsmallest(wanted, openings) if len(openings) >= wanted else []
        return Counter(node for _, node in first)

    def _openings_on(self, candidates: PreemptionCandidates, node: str) -> list[float]:
        request_class, cluster = self.entry.request_class, candidates.cluster
        size, master = request_class.size, cluster.settings.master
        most = min(request_class.min_workers, capacity(cluster.total[node], size, master))
        openings_s: list[float] = []
        for at_s, _, count in self._clearing(candidates, node):
            openings_s += [at_s] * (min(most, count) - len(openings_s))
        # Nothing says when other YARN applications will leave.
        return openings_s + [math.inf] * (most - len(openings_s))

    def _clearing(
        self, candidates: PreemptionCandidates, node: str
    ) -> Iterator[tuple[float, Holding | None, int]]:
        """Yields when each job is likely to leave a node, and how many workers fit after that.

        The first item says how many fit now, without the jobs that would give way.
        """
        size, master = self.entry.request_class.size, candidates.cluster.settings.master
        gpus, cpus, memory_mib = candidates.cleared(node)
        yield -math.inf, None, capacity((gpus, cpus, memory_mib), size, master)
        for end_s, holding in self._by_end(candidates, candidates.cluster.on_node[node]):
            held = holding.held[node]
            gpus, cpus, memory_mib = gpus + held[0], cpus + held[1], memory_mib + held[2]
            yield end_s, holding, capacity((gpus, cpus, memory_mib), size, master)

    def _in_the_way(
        self, candidates: PreemptionCandidates, node: str
    ) -> Iterator[tuple[float, Holding | None]]:
        """Yields the jobs that have to leave a reserved node. None is another YARN application."""
        for end_s, holding, count in self._clearing(candidates, node):
            if holding:
                yield end_s, holding
            if count >= self._kept.workers[node]:
                return
        yield math.inf, None

    def _under_cap(self, candidates: PreemptionCandidates, cap: Cap) -> list[tuple[float, Holding]]:
        """Returns the jobs that have to end before the cap has room."""
        kept, cluster = self._kept, candidates.cluster
        if kept.under_cap is None:
            excess = cap.excess(self.wanted(cluster.settings.master))
            holdings, kept.under_cap = cluster.quotas.counted_by(cap), []
            for holding in filter(candidates.may_stop, holdings):
                excess = excess.minus(holding.total)
            for _, holding in self._by_end(candidates, holdings):
                if excess == NOTHING:
                    break
                if excess.minus(holding.total) != excess:
                    excess = excess.minus(holding.total)
                    kept.under_cap.append(holding)
        left = [each for each in kept.under_cap if cluster.holdings.get(each.job.id) is each]
        return self._by_end(candidates, left)

    def wanted(self, master: Resources) -> Resources:
        """Returns what the job needs under each of its caps."""
        return self.entry.job.total(self.entry.request_class.min_workers).plus(master)

    def _by_end(
        self, candidates: PreemptionCandidates, holdings: Iterable[Holding]
    ) -> list[tuple[float, Holding]]:
        """Returns the jobs that would not give way, with their likely ends, earliest first."""
        staying = [holding for holding in holdings if not candidates.may_stop(holding)]
        ends = [(self._ends.of(holding, self._now_s), holding) for holding in staying]
        return sorted(ends, key=itemgetter(0))
