"""Chooses the nodes for a gang. It reads offers of free resources, and changes nothing."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.gangs import Group, group_of_each_worker
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, capacity, stranded_gpus


@dataclass(frozen=True, eq=False)
class Hosts:
    """The nodes that could take one worker of a group if they were idle."""

    names: frozenset[str]
    # The nodes among `names` whose GPUs are known to suit the group.
    known: frozenset[str]
    # How many workers fit on all of these nodes, and how many fit on the known ones.
    room: int
    known_room: int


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
        offers = [
            offer
            for free_gpus, alike in self._by_gpus.items()
            if free_gpus >= size.gpus
            for offer in alike.values()
            if offer.free.holds(size)
        ]
        return offers if len(among) == len(self._of_node) else only(offers, among)


def only(offers: Sequence[Offer], among: Set[str]) -> list[Offer]:
    return [
        Offer(*offer[:3], names)
        for offer in offers
        if (names := [name for name in offer.names if name in among])
    ]


def without(offers: Sequence[Offer], used: Mapping[str, Resources], size: Resources) -> list[Offer]:
    """Returns the offers less what is `used` on each node, if they still hold `size`."""
    left = []
    for free, total, rack, names in offers:
        if others := [name for name in names if name not in used]:
            left.append(Offer(free, total, rack, others))
        for name in names if len(others) < len(names) else ():
            if name in used and (rest := free.minus(used[name])).holds(size):
                left.append(Offer(rest, total, rack, [name]))
    return left


def room(offers: Sequence[Offer], size: Resources, master: Resources) -> int:
    return sum([capacity(offer.free, size, master) * len(offer.names) for offer in offers])


def place_groups(
    groups: Sequence[Group],
    hosts: Sequence[Hosts],
    place: Callable[[int, Mapping[str, Resources]], Sequence[str] | None],
) -> tuple[str, ...] | None:
    """Places one group after the other, and returns the node of each worker if all fit.

    `place` gets a group's position and what the groups before it use, which is empty whenever a new
    try begins. Groups with the fewest choices go first. One group can take the only place of
    another, so each then gets a try at the front.
    """
    usual = sorted(range(len(groups)), key=lambda index: hosts[index].room / groups[index].workers)
    for front in usual:
        placed: dict[int, Sequence[str]] = {}
        used: dict[str, Resources] = {}
        for index in (front, *(other for other in usual if other != front)):
            if not (nodes := place(index, used)):
                break
            placed[index] = nodes
            for node in nodes:
                used[node] = used.get(node, NOTHING).plus(groups[index].size)
        else:
            return tuple(node for index in sorted(placed) for node in placed[index])
    return None


def place_gang(
    groups: Sequence[Group],
    hosts: Sequence[Hosts],
    workers: int,
    offers: Sequence[Offer],
    master: Resources,
) -> tuple[str, ...] | None:
    """Returns the node of each worker, or None if the whole gang does not fit.

    The `offers` are on nodes that suit at least one of the groups.
    """
    if len(groups) == 1:
        return _place_on_hosts(groups[0].size, workers, hosts[0], offers, master)
    suiting = [only(offers, its.names) for its in hosts]
    if any(room(its, g.size, master) < g.workers for g, its in zip(groups, suiting, strict=True)):
        return None

    def place(index: int, used: Mapping[str, Resources]) -> Sequence[str] | None:
        size, left = groups[index].size, without(suiting[index], used, groups[index].size)
        return _place_on_hosts(size, groups[index].workers, hosts[index], left, master)

    return place_groups(groups, hosts, place)


def _place_on_hosts(
    size: Resources, workers: int, hosts: Hosts, offers: Sequence[Offer], master: Resources
) -> tuple[str, ...] | None:
    """Prefers the nodes whose GPUs are known to suit."""
    if hosts.known is not hosts.names and (
        nodes := _place_workers(size, workers, only(offers, hosts.known), master)
    ):
        return nodes
    return _place_workers(size, workers, offers, master)


def _place_workers(
    size: Resources, workers: int, offers: Sequence[Offer], master: Resources
) -> tuple[str, ...] | None:
    """Returns a node for each of these equal workers, or None if not all of them fit.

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
                left = free.less(size.times(count))
                newly_stranded = stranded_gpus(left, total) - stranded_gpus(free, total)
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


def demand(
    groups: Sequence[Group], nodes: Sequence[str], master: Resources, master_node: str = ""
) -> dict[str, Resources]:
    """Returns what a placed gang holds on each node.

    Until the master has landed, it is counted on the gang's first node.
    """
    held = {master_node or nodes[0]: master}
    for name, group in zip(nodes, group_of_each_worker(groups, len(nodes)), strict=True):
        held[name] = held[name].plus(group.size) if name in held else group.size
    return held
