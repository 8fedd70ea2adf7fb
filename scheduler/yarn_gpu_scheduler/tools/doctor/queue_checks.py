"""Checks of the YARN queues that jobs go to."""

import math
from collections.abc import Iterator
from xml.etree import ElementTree

from yarn_gpu.base.units import counted, format_duration, some
from yarn_gpu_scheduler.config.file import Queue
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.hadoop.queues import (
    application_lifetime_s,
    fair_maximum,
    is_fair,
    why_barred,
)
from yarn_gpu_scheduler.hadoop.replies import resources
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, warning
from yarn_gpu_scheduler.tools.doctor.site import (
    RESOURCE_MANAGERS,
    CannotCheckError,
    Site,
    YarnQueue,
)

_FAIR_MASTER_SHARE = "0.5"


def queues(site: Site) -> Iterator[Finding]:
    for name, queue in site.queues().items():
        if queue is None:
            yield _missing(site, name)
        else:
            yield from list(_problems(site, queue)) or [ok(f"{queue.path} takes jobs.")]


def _missing(site: Site, name: str) -> Finding:
    ours = next(key for key, queue in site.config.queues.items() if queue.yarn_queue == name)
    fix = site.own_fix(f"queues.{ours}.yarn_queue", "QUEUE")
    # The Fair Scheduler makes queues on demand, unless its placement rules say otherwise.
    key = "yarn.scheduler.fair.allow-undeclared-pools"
    if is_fair(site.scheduler) and site.conf_or_files()[0].get_bool(key, True):
        return warning(f"YARN has no queue {name}, and may make one with no limits set.", fix)
    return failed(f"YARN has no leaf queue {name}.", fix)


def _problems(site: Site, queue: YarnQueue) -> Iterator[Finding]:
    reply = queue.reply
    if reply.get("state", "RUNNING") != "RUNNING":
        yield failed(f"{queue.path} is stopped.", queue.fix("state", "", "RUNNING"))
    if (lifetime_s := application_lifetime_s(site.scheduler, queue.path)) < math.inf:
        yield warning(
            f"{queue.path} kills an application after {format_duration(lifetime_s)}, with no time "
            "to save. Lift that, or give the scheduler's queue a shorter time_slice.",
            queue.fix("maximum-application-lifetime", "", "-1"),
            queue.fix("default-application-lifetime", "", "-1"),
        )
    fair_preempts = site.conf_or_files()[0].get_bool("yarn.scheduler.fair.preemption", False)
    if reply.get("preemptionDisabled") is False or (fair_preempts and reply.get("preemptable")):
        yield warning(
            f"YARN may take containers from {queue.path}, and leaves a job no time to save.",
            queue.fix("disable_preemption", "allowPreemptionFrom", str(not queue.is_fair).lower()),
        )
    labels = sorted(_labels(site, queue))
    causes = {label: why_barred(site.scheduler, queue.path, label) for label in labels}
    barred = {label: why for label, why in causes.items() if why}
    for label, why in barred.items():
        nodes = some(node.id for node in site.nodes if node.total.gpus and node.label == label)
        report = failed if site.known_config and len(barred) == len(labels) else warning
        yield report(f"Jobs in {queue.path} cannot run on {nodes}. {why}")


def _labels(site: Site, queue: YarnQueue) -> set[str]:
    """Return the labels of the GPU nodes that the queue's jobs may use. "" means no label."""
    labels = {node.label for node in site.nodes if node.total.gpus}
    partitions = {ours.node_label for ours in _our_queues(site, queue)}
    return labels if not partitions or None in partitions else labels & partitions


def _our_queues(site: Site, queue: YarnQueue) -> list[Queue]:
    names = [name for name, one in site.queues().items() if one == queue]
    configured = site.known_config.queues.values() if site.known_config else ()
    return [ours for ours in configured if ours.yarn_queue in names]


def _gpus_within_reach(site: Site, queue: YarnQueue) -> int:
    gpus = sum(node.total.gpus for node in site.gpu_nodes)
    if queue.is_fair:
        gpus = min(gpus, fair_maximum(queue.reply).gpus)
    elif not any(_labels(site, queue)):
        gpus = math.ceil(gpus * float(queue.reply.get("absoluteMaxCapacity", 100)) / 100)
    caps = [gpus if ours.max_gpus is None else ours.max_gpus for ours in _our_queues(site, queue)]
    return min(gpus, sum(caps)) if caps else gpus


def am_share(site: Site) -> Iterator[Finding]:
    """Check that the queue has room for one master per GPU, since each GPU may run its own job."""
    for queue in filter(None, site.queues().values()):
        jobs = _gpus_within_reach(site, queue)
        limit, share = _master_limit(site, queue)
        # The Capacity Scheduler always admits at least one master.
        room = jobs if limit is None else max(limit.count_of(site.master), int(not queue.is_fair))
        if room >= jobs:
            yield ok(f"{queue.path} has room for the masters of {counted(jobs, 'one-GPU job')}.")
            continue
        needed = site.master.times(jobs)
        fraction = max(need / max(1, has) for need, has in zip(needed, share, strict=True))
        value = f"{min(1, math.ceil(fraction * 10) / 10):.1f}"
        yield (warning if room else failed)(
            f"{queue.path} has room for the masters of {counted(room, 'job')}, though it reaches "
            f"{counted(jobs, 'GPU')}. Further jobs wait beside idle GPUs.",
            queue.fix("maximum-am-resource-percent", "maxAMShare", value),
        )


def _master_limit(site: Site, queue: YarnQueue) -> tuple[Resources | None, Resources]:
    """Return what the queue's masters may hold together, and what that is a fraction of."""
    if not queue.is_fair:
        limit = resources(queue.reply.get("AMResourceLimit"))
        if limit == NOTHING:
            raise CannotCheckError(
                f"YARN has not yet worked out the masters' share of {queue.path}."
            )
        # The calculator that counts only memory shows one CPU.
        if not site.yarn_counts_gpus:
            limit = limit._replace(cpus=max(limit.cpus, limit.memory_mib))
        return limit, resources(queue.reply.get("minEffectiveCapacity"))
    # The reply's own figure moves with the other queues' load, and is 0 until a job has run.
    allocations = site.fair_allocations()
    text = _fair_setting(allocations, queue.path, "maxAMShare")
    fraction = float(text or allocations.findtext("queueMaxAMShareDefault") or _FAIR_MASTER_SHARE)
    share, cluster = (
        resources(queue.reply[f"{key}Resources"]) for key in ("steadyFair", "cluster")
    )
    share = Resources(*(part or whole for part, whole in zip(share, cluster, strict=True)))
    limit = Resources(*(math.ceil(part * fraction) for part in share))
    return (None if fraction < 0 else limit), share


def _fair_setting(allocations: ElementTree.Element, path: str, key: str) -> str | None:
    def child(parent: ElementTree.Element | None, name: str) -> ElementTree.Element | None:
        entries = [] if parent is None else [*parent.findall("queue"), *parent.findall("pool")]
        return next((entry for entry in entries if entry.get("name") == name), None)

    root = child(allocations, "root")
    queue: ElementTree.Element | None = allocations if root is None else root
    for name in path.split(".")[1:]:
        queue = child(queue, name)
    return None if queue is None else queue.findtext(key)


def user_limit(site: Site) -> Iterator[Finding]:
    for queue in filter(None, site.queues().values()):
        problems = list((_fair_caps if queue.is_fair else _capacity_caps)(site, queue))
        yield from problems or [ok(f"One user may fill {queue.path}.")]


def _capacity_caps(site: Site, queue: YarnQueue) -> Iterator[Finding]:
    factor = float(queue.reply.get("userLimitFactor", -1))
    share, maximum = (float(queue.reply[f"absolute{key}Capacity"]) for key in ("", "Max"))
    if factor > 0 and share > 0 and factor * share < maximum - 0.01:
        yield warning(
            f"{queue.path} holds each user to {factor * share:.3g}% of the cluster, even when that "
            f"is idle, though the queue may use {maximum:.3g}%. A larger gang may never start.",
            queue.fix("user-limit-factor", "", str(math.ceil(maximum / share - 0.001))),
        )


def _fair_caps(site: Site, queue: YarnQueue) -> Iterator[Finding]:
    jobs = _gpus_within_reach(site, queue)
    lead = f"though {queue.path} reaches {counted(jobs, 'GPU')}"
    if (maximum := int(queue.reply.get("maxApps", jobs))) < jobs:
        yield warning(
            f"The queue runs {counted(maximum, 'application')} at once, {lead}.",
            queue.fix("", "maxRunningApps", str(jobs)),
        )
    key = "userMaxAppsDefault"
    if (maximum := int(site.fair_allocations().findtext(key) or jobs)) < jobs:
        yield warning(
            f"Each user runs {counted(maximum, 'application')} at once, {lead}.",
            Fix("fair-scheduler.xml", RESOURCE_MANAGERS, key, str(jobs)),
        )
