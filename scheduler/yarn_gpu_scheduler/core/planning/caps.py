"""Makes room for a waiting job under the caps of its queue and its owner."""

from collections.abc import Callable

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, total_of
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.preemption import Victims


def surplus_under(cluster: Cluster, cap: Cap) -> Resources:
    """Returns how much room elastic jobs could make under the cap."""
    elastic = cluster.shrinkable.values() if cap.counts_reclaimable else ()
    return total_of(each.surplus.total for each in elastic if each.surplus and cap.covers(each.job))


def shrink_under(cluster: Cluster, cap: Cap, wanted: Resources, victims: Victims) -> None:
    """Adds to `victims` the elastic jobs whose surplus makes room under the cap, smallest first."""
    excess = excess_after(victims, cap, wanted)
    elastic = [each for each in cluster.shrinkable.values() if cap.covers(each.job)]
    for holding in sorted(elastic, key=lambda each: (not each.job.status.stop, each.total.gpus)):
        if not (surplus := victims.get(holding, holding.surplus)):
            continue
        if holding.terminating:
            if excess.minus(holding.total) != excess:
                victims[holding], excess = None, excess.minus(holding.total)
            continue
        left = excess if holding in victims else excess.minus(surplus.freed_in_all)
        count = 0
        while count < surplus.workers and left.minus(surplus.size) != left:
            count, left = count + 1, left.minus(surplus.size)
        if left != excess:
            victims[holding], excess = surplus.after_giving(surplus.last(count)), left


def stop_under(
    cluster: Cluster,
    cap: Cap,
    wanted: Resources,
    victims: Victims,
    sort_key: SortKey,
    candidates: Callable[[], PreemptionCandidates],
) -> None:
    """Adds to `victims` the later jobs whose stop makes room under the cap, the latest first."""
    excess = excess_after(victims, cap, wanted)
    if excess == NOTHING or not (later := cluster.preemptible.after(sort_key, cap.scope)):
        return
    for holding in filter(candidates().may_stop, later):
        gain = holding.total.less(_freed(holding, victims))
        if excess.minus(gain) != excess:
            victims[holding], excess = None, excess.minus(gain)
        if excess == NOTHING:
            break


def spare_unneeded(caps: list[Cap], wanted: Resources, victims: Victims) -> None:
    for spared in reversed(list(victims)):
        rest = {holding: shrunk for holding, shrunk in victims.items() if holding is not spared}
        if all(excess_after(rest, cap, wanted) == NOTHING for cap in caps):
            del victims[spared]


def excess_after(victims: Victims, cap: Cap, wanted: Resources) -> Resources:
    """Returns how far `wanted` would go over the cap once the victims have stopped."""
    excess = cap.excess(wanted)
    for holding in victims if cap.counts_reclaimable else ():
        if cap.covers(holding.job):
            excess = excess.minus(_freed(holding, victims))
    return excess


def _freed(holding: Holding, victims: Victims) -> Resources:
    if holding not in victims:
        return NOTHING
    shrunk = victims[holding]
    return shrunk.freed_in_all if shrunk else holding.total
