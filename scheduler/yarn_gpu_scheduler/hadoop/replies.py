"""The ResourceManager's JSON, whose shapes differ between Hadoop's releases."""

import json
from typing import Any

from yarn_gpu_scheduler.core.model.resources import Resources

GPU = "yarn.io/gpu"
UNLIMITED = 2**63 - 1
CAPACITY_PREFIX = "yarn.scheduler.capacity"
# What reading a reply of an unexpected shape can raise.
SHAPE_ERRORS = (AttributeError, KeyError, TypeError, ValueError)

Json = dict[str, Any]
# A leaf queue and then its ancestors, each with its full path.
Lineage = list[tuple[str, Json]]


def listed(parent: Json, wrapper: str, key: str) -> list[Json]:
    """Return `parent[wrapper][key]` as a list.

    An empty list may be null, `{}` or absent, and a list of one may be its bare element.
    """
    found = (parent.get(wrapper) or {}).get(key) or []
    return found if isinstance(found, list) else [found]


def entries(body: bytes, wrapper: str, key: str) -> list[Json]:
    """Parse a reply that is one list. msgspec would refuse Java's cut surrogate pairs."""
    return listed(json.loads(body), wrapper, key)


def resources(reply: Json | None) -> Resources:
    reply = reply or {}
    kinds = listed(reply, "resourceInformations", "resourceInformation")
    return Resources(
        gpus=sum(int(kind["value"]) for kind in kinds if kind["name"] == GPU),
        cpus=int(reply.get("vCores", 0)),
        memory_mib=int(reply.get("memory", 0)),
    )


def fair_maximum(queue: Json) -> Resources:
    """Return a Fair queue's limits. Where it has none, YARN shows the whole cluster's amount."""
    pairs = zip(resources(queue["maxResources"]), resources(queue["clusterResources"]), strict=True)
    return Resources(*(most if most < whole else UNLIMITED for most, whole in pairs))


def in_partition(queue: Json, label: str) -> Json:
    """A Capacity queue with its figures for one label in place of those for no label."""
    if not label:
        return queue

    def entry(parent: Json, wrapper: str, key: str) -> Json:
        found = listed(parent, wrapper, key)
        return next((each for each in found if each.get("partitionName") == label), {})

    def used(parent: Json) -> Json | None:
        return entry(parent, "resources", "resourceUsagesByPartition").get("used")

    shares = entry(queue, "capacities", "queueCapacitiesByPartition")
    users = [user | {"resourcesUsed": used(user)} for user in listed(queue, "users", "user")]
    return queue | {
        "maxCapacity": shares.get("maxCapacity", 100),
        "absoluteCapacity": shares.get("absoluteCapacity", 100),
        "minEffectiveCapacity": shares.get("effectiveMinResource"),
        "maxEffectiveCapacity": shares.get("effectiveMaxResource"),
        "resourcesUsed": used(queue),
        "users": {"user": users},
    }


def is_fair(scheduler: Json) -> bool:
    """Whether the reply of `/scheduler` comes from the Fair Scheduler."""
    return "rootQueue" in scheduler["scheduler"]["schedulerInfo"]


def lineage(scheduler: Json, name: str) -> Lineage:
    """Find a queue and its ancestors in the reply of `/scheduler`, or return an empty list."""
    info = scheduler["scheduler"]["schedulerInfo"]
    if is_fair(scheduler):
        path = name if name.startswith("root.") else f"root.{name}"
        return _fair_lineage(info["rootQueue"], path)
    return _lineage(info, "root", name)


def _lineage(queue: Json, path: str, wanted: str) -> Lineage:
    children = listed(queue, "queues", "queue")
    if not children:
        # Hadoop 3.3 gives an application's queue by its short name.
        return [(path, queue)] if wanted in (path, queue.get("queueName")) else []
    for child in children:
        if found := _lineage(child, f"{path}.{child['queueName']}", wanted):
            return [*found, (path, queue)]
    return []


def _fair_lineage(queue: Json, wanted: str) -> Lineage:
    """The Fair Scheduler names each queue by its full path."""
    path = queue["queueName"]
    if path == wanted:
        return [(path, queue)]
    for child in listed(queue, "childQueues", "queue"):
        if found := _fair_lineage(child, wanted):
            return [*found, (path, queue)]
    return []
