"""Which nodes a YARN queue can reach."""

from yarn_gpu_scheduler.hadoop.replies import CAPACITY_PREFIX, Json, is_fair, lineage

_NO_LABEL = ("", "<DEFAULT_PARTITION>")


def why_barred(scheduler: Json, name: str, label: str) -> str:
    """Why YARN would not grant this queue a node with this label, or with none; or ""."""
    if scheduler["scheduler"]["schedulerInfo"].get("type") == "fifoScheduler":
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
