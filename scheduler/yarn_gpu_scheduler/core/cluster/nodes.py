"""What each node is, and so which nodes a job could ever use."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from yarn_gpu.gpu.device_lists import is_mig_instance
from yarn_gpu.gpu.memory_sizes import nominal_mib
from yarn_gpu_scheduler.core.cluster.health import Health
from yarn_gpu_scheduler.core.cluster.placement import Hosts, Offers, place_gang
from yarn_gpu_scheduler.core.model.gangs import Constraints, Group
from yarn_gpu_scheduler.core.model.jobs import Gpu
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, capacity
from yarn_gpu_scheduler.core.model.settings import Settings

_ANSWERS_KEPT = 20_000


class Node(NamedTuple):
    """What planning needs to know of a node, apart from its current use."""

    total: Resources
    rack: str
    label: str
    gpu_model: str
    gpu_memory_mib: int
    # These GPUs are unusable for now, and are left out of `total`.
    lost_gpus: int
    # The node takes no workers for now.
    closed: bool


@dataclass(frozen=True, eq=False)
class GangHosts:
    """The nodes that could take a worker of a gang if they were idle."""

    names: frozenset[str]
    by_group: tuple[Hosts, ...]
    # The gang would fit if all of these nodes were idle.
    fits: bool
    # Where each worker would then be, if the gang has several groups.
    idle_nodes: tuple[str, ...] = ()

    def accept(self, groups: Sequence[Group], nodes: Sequence[str]) -> bool:
        """Whether each worker's node suits its group."""
        hosts = (
            its for its, g in zip(self.by_group, groups, strict=True) for _ in range(g.workers)
        )
        return all(node in its.names for node, its in zip(nodes, hosts, strict=False))


class Nodes:
    """Finds the nodes that suit a job's size and constraints, and caches the answers."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.facts: dict[str, Node] = {}
        self._unhealthy: list[str] = []
        # The version grows whenever an answer of `hosts` may have changed.
        self.version = 0
        # The models and memory sizes that workers have found on each node.
        self._found: dict[str, set[tuple[str, int]]] = defaultdict(set)
        # The nodes whose last worker found MIG instances among the GPUs that jobs may be given.
        self._with_mig: set[str] = set()
        self._accepted: dict[tuple[Constraints, str | None], dict[Resources, frozenset[str]]] = {}
        self._hosts: dict[tuple[Resources, Constraints, str | None], Hosts] = {}
        self._gang_hosts: dict[tuple[tuple[Group, ...], int, str | None], GangHosts] = {}
        # Equal sets are one object, so that comparing them is cheap.
        self._sets: dict[frozenset[str], frozenset[str]] = {}
        self._when_healthy: tuple[int, Nodes] | None = None

    def share_findings_of(self, other: "Nodes") -> None:
        """Makes a new instance know the GPUs that workers have found on the nodes."""
        self._found, self._with_mig = other._found, other._with_mig

    def see(self, health: Health) -> bool:
        """Takes in the nodes' reports and health. Returns True if anything changed."""
        facts = {}
        for name, node in health.reports.items():
            lost = min(node.total.gpus, health.lost_gpus(name))
            facts[name] = Node(
                node.total.minus(Resources(lost)) if lost else node.total,
                node.rack,
                node.label,
                node.gpu_model,
                node.gpu_memory_mib,
                lost,
                health.condition(name).closed,
            )
        if facts == self.facts:
            return False
        self.facts = facts
        self._unhealthy = sorted(
            name for name, node in facts.items() if node.closed or node.lost_gpus
        )
        self._drop_answers()
        return True

    def learn(self, name: str, gpus: Sequence[Gpu]) -> None:
        """Records the GPUs that a worker found on the node."""
        found = {(gpu.model, gpu.memory_mib) for gpu in gpus}
        if any(is_mig_instance(gpu.uuid) for gpu in gpus) != (name in self._with_mig):
            self._with_mig ^= {name}
            self._drop_answers()
        elif found <= self._found[name]:
            return
        self._found[name] |= found
        self.version += 1
        self._accepted = {k: v for k, v in self._accepted.items() if not k[0].names_gpus}
        self._hosts = {k: v for k, v in self._hosts.items() if not k[1].names_gpus}
        self._gang_hosts = {
            key: hosts
            for key, hosts in self._gang_hosts.items()
            if not any(group.constraints.names_gpus for group in key[0])
        }

    def gpus_suit(self, name: str, constraints: Constraints) -> bool | None:
        """Whether every GPU of the node meets the constraints, or None if that is unknown.

        Every GPU must meet them, because YARN may grant any of them.
        """
        if constraints.whole_gpus and name in self._with_mig:
            return False
        if not constraints.names_gpus:
            return True
        node = self.facts.get(name)
        model, memory_mib = (node.gpu_model, node.gpu_memory_mib) if node else ("", 0)
        wanted, least_mib = constraints.gpu_model.casefold(), constraints.min_gpu_memory_mib
        if found := self._found.get(name):
            return all(
                constraints.accepts(its_model or model, its_mib or memory_mib)
                for its_model, its_mib in found
            )
        if (model and wanted not in model.casefold()) or 0 < nominal_mib(memory_mib) < least_mib:
            return False
        return None if (wanted and not model) or (least_mib and not memory_mib) else True

    def worth_naming(self, constraints: Constraints) -> Constraints:
        """Returns the constraints for a message, which mentions MIG only if some node has it."""
        return constraints if self._with_mig else replace(constraints, whole_gpus=False)

    def accepted(self, constraints: Constraints, queue: str) -> dict[Resources, frozenset[str]]:
        """Returns the nodes that a job may be tried on, grouped by their total resources."""
        partition = self._settings.limits(queue).partition
        if (constraints, partition) not in self._accepted:
            by_total = defaultdict(list)
            for name, node in self.facts.items():
                if not node.closed and self._suits(name, constraints, partition):
                    by_total[node.total].append(name)
            self._accepted[constraints, partition] = {
                total: frozenset(names) for total, names in by_total.items()
            }
        return self._accepted[constraints, partition]

    def totals(self, constraints: Constraints, queue: str) -> list[Resources]:
        return [total for total, names in self.accepted(constraints, queue).items() for _ in names]

    def unhealthy(self, constraints: Constraints, queue: str) -> list[str]:
        """Returns the nodes that would suit a job, but are closed or short of GPUs for now."""
        partition = self._settings.limits(queue).partition
        return [name for name in self._unhealthy if self._suits(name, constraints, partition)]

    def _suits(self, name: str, constraints: Constraints, partition: str | None) -> bool:
        label = self.facts[name].label
        return (
            partition in (None, label)
            and constraints.label in ("", label)
            and name not in constraints.avoid
            and name.partition(":")[0] not in constraints.avoid
            and self.gpus_suit(name, constraints) is not False
        )

    def hosts(self, size: Resources, constraints: Constraints, queue: str) -> Hosts:
        key = (size, constraints, self._settings.limits(queue).partition)
        if key not in self._hosts:
            if len(self._hosts) + len(self._gang_hosts) + len(self._sets) > _ANSWERS_KEPT:
                self._drop_answers()
            self._hosts[key] = self._find_hosts(size, constraints, queue)
        return self._hosts[key]

    def gang_hosts(self, groups: tuple[Group, ...], workers: int, queue: str) -> GangHosts:
        """Returns the hosts of a gang of `workers`."""
        key = (groups, workers, self._settings.limits(queue).partition)
        if key not in self._gang_hosts:
            by_group = tuple(self.hosts(group.size, group.constraints, queue) for group in groups)
            names, fits = by_group[0].names, by_group[0].room >= workers
            nodes: tuple[str, ...] = ()
            if len(groups) > 1:
                names = names.union(*(hosts.names for hosts in by_group))
                names = self._sets.setdefault(names, names)
                idle = Offers()
                for name in sorted(names):
                    node = self.facts[name]
                    idle.set(name, node.total, node.total, node.rack)
                offers, master = idle.fitting(NOTHING, names), self._settings.master
                nodes = place_gang(groups, by_group, workers, offers, master) or ()
                fits = bool(nodes)
            self._gang_hosts[key] = GangHosts(names, by_group, fits, nodes)
        return self._gang_hosts[key]

    def when_healthy(self) -> "Nodes":
        """Returns the nodes as they would be with none closed, and with all of their GPUs."""
        if not self._when_healthy or self._when_healthy[0] != self.version:
            healthy = Nodes(self._settings)
            healthy.share_findings_of(self)
            healthy.facts = dict(self.facts)
            for name in self._unhealthy:
                node = self.facts[name]
                total = node.total.plus(Resources(node.lost_gpus))
                healthy.facts[name] = node._replace(total=total, lost_gpus=0, closed=False)
            self._when_healthy = (self.version, healthy)
        return self._when_healthy[1]

    def _find_hosts(self, size: Resources, constraints: Constraints, queue: str) -> Hosts:
        names: set[str] = set()
        unknown: set[str] = set()
        room = known_room = 0
        for total, alike in self.accepted(constraints, queue).items():
            count = capacity(total, size, self._settings.master)
            if count and self._settings.maximum.holds(size):
                to_check = alike if constraints.names_gpus else ()
                unverified = {n for n in to_check if not self.gpus_suit(n, constraints)}
                names |= alike
                unknown |= unverified
                room += count * len(alike)
                known_room += count * (len(alike) - len(unverified))
        every, known = frozenset(names), frozenset(names - unknown)
        shared = self._sets.setdefault
        return Hosts(shared(every, every), shared(known, known), room, known_room)

    def _drop_answers(self) -> None:
        self.version += 1
        self._accepted, self._hosts, self._gang_hosts, self._sets = {}, {}, {}, {}
