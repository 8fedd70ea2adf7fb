"""The queues of the Capacity and of the Fair Scheduler, in one shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.hadoop.replies import GPU, Json, listed, resources
from yarn_gpu_scheduler.tools.doctor.findings import Fix
from yarn_gpu_scheduler.tools.doctor.site import RESOURCE_MANAGERS, CannotCheckError, Site


@dataclass(frozen=True)
class YarnQueue:
    path: str
    is_fair: bool
    reply: Json

    @property
    def largest(self) -> Resources:
        """Return the queue's own limit on a container, in which 0 means no limit."""
        key = "maxContainerAllocation" if self.is_fair else "maximumAllocation"
        return resources(self.reply.get(key))

    def fix(self, capacity_key: str, fair_key: str, value: str) -> Fix:
        if self.is_fair:
            setting = f"{fair_key} of queue {self.path}"
            return Fix("fair-scheduler.xml", RESOURCE_MANAGERS, setting, value)
        setting = f"yarn.scheduler.capacity.{self.path}.{capacity_key}"
        return Fix("capacity-scheduler.xml", RESOURCE_MANAGERS, setting, value)

    def fix_largest(self, size: Resources) -> Fix:
        value = f"memory-mb={size.memory_mib},vcores={size.cpus},{GPU}={size.gpus}"
        return self.fix("maximum-allocation", "maxContainerAllocation", value)


def used(site: Site) -> dict[str, YarnQueue | None]:
    """Return the YARN queues that the scheduler uses, by name. Without its configuration, all."""
    info = site.scheduler
    if info.get("type") == "fifoScheduler":
        raise CannotCheckError("The FifoScheduler has no queues.")
    leaves = list(_leaves(info.get("rootQueue", info), "root", "rootQueue" in info))
    if site.known_config is None:
        return {leaf.path: leaf for leaf in leaves}
    names = dict.fromkeys(queue.yarn_queue for queue in site.known_config.queues.values())
    return {name: next((leaf for leaf in leaves if _is_named(leaf, name)), None) for name in names}


def _is_named(queue: YarnQueue, name: str) -> bool:
    short = queue.path.removeprefix("root.") if queue.is_fair else queue.path.rpartition(".")[2]
    return name in (queue.path, short)


def _leaves(reply: Json, path: str, is_fair: bool) -> Iterator[YarnQueue]:
    children = listed(reply, "childQueues" if is_fair else "queues", "queue")
    if not children and path != "root":
        yield YarnQueue(path, is_fair, reply)
    for child in children:
        name = child["queueName"]
        yield from _leaves(child, name if is_fair else f"{path}.{name}", is_fair)


def fair_allocations(site: Site) -> ElementTree.Element:
    """Read this host's copy of the allocation file, since no daemon shows that file."""
    name = site.conf.get("yarn.scheduler.fair.allocation.file", "fair-scheduler.xml")
    path = site.files.folder / name.removeprefix("file://")
    try:
        return ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError) as error:
        raise CannotCheckError(f"The Fair Scheduler's file cannot be read here: {error}.") from None


def fair_setting(allocations: ElementTree.Element, path: str, key: str) -> str | None:
    def child(parent: ElementTree.Element | None, name: str) -> ElementTree.Element | None:
        entries = [] if parent is None else [*parent.findall("queue"), *parent.findall("pool")]
        return next((entry for entry in entries if entry.get("name") == name), None)

    root = child(allocations, "root")
    queue: ElementTree.Element | None = allocations if root is None else root
    for name in path.split(".")[1:]:
        queue = child(queue, name)
    return None if queue is None else queue.findtext(key)
