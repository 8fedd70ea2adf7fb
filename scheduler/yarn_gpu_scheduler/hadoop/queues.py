"""YARN's queues, as `/scheduler` shows them: how much more each would grant, and on which nodes."""

import math
from collections.abc import Iterator

from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.hadoop.replies import UNLIMITED, Json, listed, resources

CAPACITY_PREFIX = "yarn.scheduler.capacity"
# A queue and then its ancestors, each with its full path.
Lineage = list[tuple[str, Json]]
_NO_LABEL = ("", "<DEFAULT_PARTITION>")


def is_fair(scheduler: Json) -> bool:
    """Whether the reply of `/scheduler` comes from the Fair Scheduler."""
    return "rootQueue" in scheduler["scheduler"]["schedulerInfo"]


def is_fifo(scheduler: Json) -> bool:
    return bool(scheduler["scheduler"]["schedulerInfo"].get("type") == "fifoScheduler")


def lineage(scheduler: Json, name: str) -> Lineage:
    """Find a queue and its ancestors in the reply of `/scheduler`, or return an empty list."""
    fair = is_fair(scheduler)
    for found in _walk(scheduler):
        path, queue = found[0]
        if fair and path == f"root.{name.removeprefix('root.')}":
            return found
        # Hadoop 3.3 gives an application's Capacity queue by its short name.
        if not fair and not _children(queue) and name in (path, queue.get("queueName")):
            return found
    return []


def leaves(scheduler: Json) -> list[tuple[str, Json]]:
    """Return the queues that can take applications, each with its full path."""
    queues = (found[0] for found in _walk(scheduler))
    return [(path, queue) for path, queue in queues if path != "root" and not _children(queue)]


def _walk(scheduler: Json) -> Iterator[Lineage]:
    """Yield the lineage of every queue, parents first."""
    info, fair = scheduler["scheduler"]["schedulerInfo"], is_fair(scheduler)

    def below(found: Lineage) -> Iterator[Lineage]:
        yield found
        path, queue = found[0]
        for child in _children(queue):
            # The Fair Scheduler names each queue by its full path.
            name = child["queueName"]
            yield from below([(name if fair else f"{path}.{name}", child), *found])

    return below([("root", info.get("rootQueue", info))])


def _children(queue: Json) -> list[Json]:
    """The Capacity Scheduler calls them `queues`, and the Fair Scheduler `childQueues`."""
    return listed(queue, "queues", "queue") or listed(queue, "childQueues", "queue")


def fair_maximum(queue: Json) -> Resources:
    """Return a Fair queue's limits. Where it has none, YARN shows the whole cluster's amount."""
    pairs = zip(resources(queue["maxResources"]), resources(queue["clusterResources"]), strict=True)
    return Resources(*(maximum if maximum < whole else UNLIMITED for maximum, whole in pairs))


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


def headroom(
    scheduler: Json, name: str, user: str, container: Resources, label: str = ""
) -> Resources | None:
    """Return how much more the queue may get, or None if it has no ceiling.

    `container` is the largest that could be asked for. The estimate errs high: a job that we hold
    back is never tried, whereas a refusal by YARN is an ordinary event.
    """
    queues = [queue for _, queue in lineage(scheduler, name)]
    if is_fair(scheduler):
        rooms = [_fair_room(queue) for queue in queues if min(fair_maximum(queue)) < UNLIMITED]
    else:
        rooms = _capacity_rooms([in_partition(queue, label) for queue in queues], user, container)
    return Resources(*map(min, zip(*rooms, strict=True))) if rooms else None


def has_room_for_masters(scheduler: Json, name: str, count: int, size: Resources) -> bool:
    """Whether `count` more masters fit the limits that YARN shows for a queue and its users."""
    if not (queues := lineage(scheduler, name)):
        return False
    queue = queues[0][1]
    if is_fair(scheduler):
        shares = [(queue.get("amMaxResources"), queue.get("amUsedResources"))]
        counts = [(each.get("maxApps"), _fair_applications(each)) for _, each in queues]
    else:
        users = listed(queue, "users", "user")
        shares = [(queue.get("AMResourceLimit"), queue.get("usedAMResource"))]
        shares += ((queue.get("userAMResourceLimit"), each.get("AMResourceUsed")) for each in users)
        limits = ("maxApplications", "maxApplicationsPerUser", "maxParallelApps")
        counts = [(queue.get(limit), queue.get("numApplications", 0)) for limit in limits]
    rooms = (_room(resources(limit), resources(used)) for limit, used in shares)
    fits_counts = all(int(used) + count <= int(limit or UNLIMITED) for limit, used in counts)
    return fits_counts and all(room.holds(size.times(count)) for room in rooms)


def _fair_room(queue: Json) -> Resources:
    pairs = zip(fair_maximum(queue), resources(queue.get("usedResources")), strict=True)
    return Resources(*(a if a == UNLIMITED else max(0, a - b) for a, b in pairs))


def _fair_applications(queue: Json) -> int:
    own = int(queue.get("numActiveApps", 0)) + int(queue.get("numPendingApps", 0))
    return own + sum(map(_fair_applications, _children(queue)))


def application_lifetime_s(scheduler: Json, name: str) -> float:
    """Return the age at which the queue kills an application, or infinity."""
    keys = ("defaultApplicationLifetime", "maxApplicationLifetime")
    found = (int(queue.get(key, -1)) for _, queue in lineage(scheduler, name)[:1] for key in keys)
    return min((seconds for seconds in found if seconds > 0), default=math.inf)


def _capacity_rooms(queues: list[Json], user: str, container: Resources) -> list[Resources]:
    rooms = [
        _room(resources(queue.get("maxEffectiveCapacity")), resources(queue.get("resourcesUsed")))
        for queue in queues
        if float(queue.get("maxCapacity", 100)) < 100
    ]
    factor = float(queues[0].get("userLimitFactor", -1)) if queues else -1
    if factor > 0 and factor * float(queues[0]["absoluteCapacity"]) < 100:
        rooms.append(_room_of_user(queues[0], factor, user, container))
    return rooms


def _room_of_user(queue: Json, factor: float, user: str, container: Resources) -> Resources:
    share = resources(queue.get("minEffectiveCapacity"))
    limit = Resources(*(round(value * factor) for value in share))
    mine = (entry for entry in listed(queue, "users", "user") if entry["username"] == user)
    held = next((resources(entry.get("resourcesUsed")) for entry in mine), NOTHING)
    # YARN lets one container cross the limit.
    return _room(Resources(*(a and a + b for a, b in zip(limit, container, strict=True))), held)


def _room(limit: Resources, held: Resources) -> Resources:
    """Return what is left of a limit. YARN shows 0 where it has set none."""
    return Resources(*(max(0, a - b) if a else UNLIMITED for a, b in zip(limit, held, strict=True)))


def why_barred(scheduler: Json, name: str, label: str) -> str:
    """Say why this queue cannot use nodes with `label`, or return "". No label is `label=""`."""
    if is_fifo(scheduler):
        return (
            "YARN runs the FifoScheduler, which ignores GPUs and the nodes that are asked for. "
            "Set yarn.resourcemanager.scheduler.class to the Capacity or the Fair Scheduler."
        )
    if is_fair(scheduler) or not (queues := lineage(scheduler, name)):
        return ""
    path, queue = queues[0]
    if not label:
        # skein cannot ask for "no label": it leaves the label out, and YARN fills in the default.
        if (default := queue.get("defaultNodeLabelExpression") or "") in _NO_LABEL:
            return ""
        return (
            f"It has no label, and YARN queue {path} sends all requests to the label {default} "
            f"({CAPACITY_PREFIX}.{path}.default-node-label-expression)."
        )
    allowed = queue.get("nodeLabels") or []
    if {label, "*"} & ({allowed} if isinstance(allowed, str) else set(allowed)):
        return ""
    return (
        f"YARN queue {path} may not use its label, {label}. To let it, add that to "
        f"{CAPACITY_PREFIX}.{path}.accessible-node-labels."
    )
