"""Why YARN has not granted an application what it asked for, read from the limits of its queue."""

import re

from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources, amount
from yarn_gpu_scheduler.hadoop.queues import (
    CAPACITY_PREFIX,
    Lineage,
    fair_maximum,
    is_fair,
    lineage,
)
from yarn_gpu_scheduler.hadoop.replies import Json, listed, resources


def explain(application: Json, scheduler: Json, wanted: Resources) -> str:
    """Name the limit that holds the application back, or return "" if none is known to."""
    queues = lineage(scheduler, application["queue"])
    path = queues[0][0] if queues else application["queue"]
    if is_fair(scheduler):
        return _fair(application, queues, wanted)
    if application["state"] == "RUNNING":
        missing = wanted.minus(_usage(application, "used").minus(_usage(application, "amUsed")))
    elif sentence := _master_share(application, path):
        return sentence
    else:
        missing = _usage(application, "pending")
    if missing == NOTHING or not queues:
        return ""
    return _user_limit(application["user"], *queues[0], missing) or _maximum(queues, missing)


def _fair(application: Json, queues: Lineage, wanted: Resources) -> str:
    """Explain under the Fair Scheduler, which shows no application's GPUs or requests."""
    path, diagnostics = application["queue"], application.get("diagnostics") or ""
    fix = "in the Fair Scheduler's allocation file."
    if application["state"] != "RUNNING":
        if "maximum AM resource" in diagnostics:
            return f"The masters of YARN queue {path} hold all they may; raise its maxAMShare {fix}"
        if "maxRunningApps" in diagnostics:
            whose = "this user" if "user" in diagnostics.lower() else f"YARN queue {path}"
            return f"No more applications of {whose} may run; raise maxRunningApps {fix}"
    for path, queue in queues:
        maximum, held = fair_maximum(queue), resources(queue.get("usedResources"))
        needed = (
            resources(queue.get("demandResources"))
            if application["state"] == "RUNNING"
            else held.plus(Resources(0, 1, 1))
        )
        for resource in wanted.names():
            if (limit := maximum.of(resource)) < needed.of(resource):
                return (
                    f"YARN queue {path} may hold at most {amount(resource, limit)}, and holds "
                    f"{held.describe_one(resource)} while this job's workers need "
                    f"{wanted.describe()}; raise its maxResources {fix}"
                )
    return ""


def _master_share(application: Json, path: str) -> str:
    diagnostics = application.get("diagnostics") or ""
    if "User's AM resource limit exceeded" in diagnostics:
        label, whose = "User AM Resource Limit of the queue", f"user {application['user']}"
        settings = "maximum-am-resource-percent or user-limit-factor"
    elif "Queue's AM resource limit exceeded" in diagnostics:
        label, whose = "Queue Resource Limit for AM", "all applications"
        settings = "maximum-am-resource-percent"
    else:
        return ""
    limit, asked, held = (
        _printed(diagnostics, name)
        for name in (label, "AM Resource Request", "Queue AM Resource Usage")
    )
    resource = _first_over(held.plus(asked), limit)
    if resource is None:
        return ""
    return (
        f"YARN queue {path} lets the masters of {whose} hold {limit.describe_one(resource)}, "
        f"its masters hold {held.describe_one(resource)} and this one needs "
        f"{asked.describe_one(resource)}; wait, or raise {CAPACITY_PREFIX}.{path}.{settings}."
    )


def _user_limit(name: str, path: str, queue: Json, missing: Resources) -> str:
    factor = float(queue.get("userLimitFactor", -1))
    if factor > 0 and factor * float(queue["absoluteCapacity"]) < 100:
        setting = f"user-limit-factor (now {factor:g})"
    elif (percent := float(queue.get("userLimit", 100))) < 100:
        setting = f"minimum-user-limit-percent (now {percent:g})"
    else:
        return ""
    for user in listed(queue, "users", "user"):
        held, limit = resources(user.get("resourcesUsed")), resources(user.get("userResourceLimit"))
        # YARN lets one container cross the limit, and refuses only a user who is already over it.
        if user["username"] == name and (resource := _first_over(held, limit)) is not None:
            return (
                f"YARN queue {path} limits user {name} to {limit.describe_one(resource)}, "
                f"and {name} holds {held.describe_one(resource)} while this job still needs "
                f"{missing.describe()}; raise {CAPACITY_PREFIX}.{path}.{setting}."
            )
    return ""


def _maximum(queues: Lineage, missing: Resources) -> str:
    # A parent's maximum also lowers its children's, so name the queue on which it was set.
    for path, queue in queues:
        if float(queue.get("maxCapacity", 100)) >= 100:
            continue
        held = resources(queue.get("resourcesUsed"))
        limit = resources(queue.get("maxEffectiveCapacity"))
        if (resource := _first_over(held.plus(missing), limit)) is not None:
            return (
                f"YARN queue {path} may hold at most {limit.describe_one(resource)}, "
                f"and holds {held.describe_one(resource)} while this job still needs "
                f"{missing.describe()}; raise {CAPACITY_PREFIX}.{path}.maximum-capacity "
                f"(now {float(queue['maxCapacity']):g}%)."
            )
    return ""


def _usage(application: Json, kind: str) -> Resources:
    total = NOTHING
    for partition in listed(application, "resourceInfo", "resourceUsagesByPartition"):
        total = total.plus(resources(partition.get(kind)))
    return total


def _printed(diagnostics: str, label: str) -> Resources:
    """The CPUs and memory in text such as `LABEL = <memory:512, vCores:1>`."""
    match = re.search(rf"{label} ?= ?<memory:(\d+), vCores:(\d+)", diagnostics)
    return Resources(cpus=int(match[2]), memory_mib=int(match[1])) if match else NOTHING


def _first_over(held: Resources, limit: Resources) -> str | None:
    """Return a resource that is over its limit, if any. YARN shows 0 where it has set no limit."""
    return next(iter(held.minus(limit).only_in(limit).names()), None)
