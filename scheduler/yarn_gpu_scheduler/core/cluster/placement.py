"""Chooses the nodes for a gang. It reads offers of free resources, and changes nothing."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.resources import Resources

# A free GPU is stranded when less than this much of its share of CPUs or memory is left for it.
_USABLE_SHARE = 0.25


class Offer(NamedTuple):
    """A group of nodes that placement cannot tell apart."""

    free: Resources
    total: Resources
    rack: str
    names: list[str]


class Offers:
    """The free resources of all nodes, grouped so that a search need not visit every node."""

    def __init__(self) -> None:
        self._of_node: dict[str, Offer] = {}
        self._by_gpus: dict[int, dict[tuple[Resources, Resources, str], Offer]] = {}

    def set(self, name: str, free: Resources, total: Resources, rack: str) -> None:
        if old := self._of_node.get(name):
            del old.names[bisect_left(old.names, name)]
            if not old.names:
                del self._by_gpus[old.free.gpus][old[:3]]
        alike = self._by_gpus.setdefault(free.gpus, {})
        if not (offer := alike.get((free, total, rack))):
            offer = alike[free, total, rack] = Offer(free, total, rack, [])
        insort(offer.names, name)
        self._of_node[name] = offer

    def free(self, name: str) -> Resources:
        return self._of_node[name].free

    def fitting(self, size: Resources, among: Set[str]) -> list[Offer]:
        gpus, cpus, memory_mib = size
        offers = [
            offer
            for free_gpus, alike in self._by_gpus.items()
            if free_gpus >= gpus
            for offer in alike.values()
            if offer[0][1] >= cpus and offer[0][2] >= memory_mib
        ]
        return offers if len(among) == len(self._of_node) else only(offers, among)


def only(offers: Sequence[Offer], among: Set[str]) -> list[Offer]:
    return [
        Offer(*offer[:3], names)
        for offer in offers
        if (names := [name for name in offer.names if name in among])
    ]


def capacity(free: Sequence[int], size: Resources, master: Resources) -> int:
    """Returns how many workers fit on a node.

    Room is left for a master, which may land anywhere.
    """
    gpus, cpus, memory_mib = free[0] - master[0], free[1] - master[1], free[2] - master[2]
    if gpus < size[0] or cpus < size[1] or memory_mib < size[2]:
        return 0
    plenty = gpus + cpus + memory_mib
    return min(
        gpus // size[0] if size[0] else plenty,
        cpus // size[1] if size[1] else plenty,
        memory_mib // size[2] if size[2] else plenty,
    )


def room(offers: Sequence[Offer], size: Resources, master: Resources) -> int:
    return sum([capacity(offer.free, size, master) * len(offer.names) for offer in offers])


def place_gang(
    size: Resources, workers: int, offers: Sequence[Offer], master: Resources
) -> tuple[str, ...] | None:
    """Returns the node of each worker, or None if the whole gang does not fit.

    The preferences, strongest first, are: no GPU node for a job that needs no GPU, one rack, no
    stranded GPU, few nodes, and the fullest nodes, which keeps other nodes wholly free.
    """
    if room(offers, size, master) < workers:
        return None
    if not size.gpus:
        plain = [offer for offer in offers if not offer.total.gpus]
        if room(plain, size, master) >= workers:
            offers = plain
    racks = defaultdict(list)
    if workers > 1:
        for offer in offers:
            racks[offer.rack].append(offer)
    choices = [
        (_fill(size, workers, alike, master), count)
        for alike in racks.values()
        if (count := room(alike, size, master)) >= workers
    ]
    if not choices:
        return _fill(size, workers, offers, master).nodes
    return min(choices, key=lambda choice: (choice[0][:3], choice[1], choice[0].nodes))[0].nodes


class _Filling(NamedTuple):
    """A possible placement, with the figures by which placements are compared."""

    stranded_gpus: int
    node_count: int
    free_gpus: int
    nodes: tuple[str, ...]


def _fill(size: Resources, workers: int, offers: Sequence[Offer], master: Resources) -> _Filling:
    rooms = {index: capacity(offer.free, size, master) for index, offer in enumerate(offers)}
    used = [0] * len(offers)
    nodes: list[str] = []
    stranded = free_gpus = 0
    while missing := workers - len(nodes):
        choices = []
        for index, holds in rooms.items():
            free, total, _, names = offers[index]
            if holds and used[index] < len(names):
                count = min(holds, missing)
                newly_stranded = _stranded(free, total, size, count) - _stranded(
                    free, total, size, 0
                )
                wastes = not size.gpus and total.gpus > 0
                choices.append(
                    (wastes, max(0, newly_stranded), -count, free, names[used[index]], index)
                )
        # The order of the choices stays valid until fewer workers are missing than a node holds.
        per_node = -min(choice[2] for choice in choices)
        for _, newly_stranded, negated_count, free, _, index in sorted(choices):
            names = offers[index].names
            while used[index] < len(names) and workers - len(nodes) >= per_node:
                nodes += [names[used[index]]] * -negated_count
                used[index] += 1
                stranded, free_gpus = stranded + newly_stranded, free_gpus + free.gpus
    return _Filling(stranded, sum(used), free_gpus, tuple(nodes))


def _stranded(free: Resources, total: Resources, size: Resources, count: int) -> int:
    gpus = usable = free[0] - count * size[0]
    for position in (1, 2):
        if gpus and total[position]:
            shares = (free[position] - count * size[position]) * total[0] / total[position]
            usable = min(usable, int(shares / _USABLE_SHARE))
    return gpus - usable


def demand(
    sizes: Sequence[Resources], nodes: Sequence[str], master: Resources, master_node: str = ""
) -> dict[str, Resources]:
    """Returns what a placed gang holds on each node.

    Until the master has landed, it is counted on the gang's first node.
    """
    held = {master_node or nodes[0]: master}
    for name, size in zip(nodes, sizes, strict=True):
        held[name] = held[name].plus(size) if name in held else size
    return held
