"""Guesses which jobs start next, and where, so that their masters can be started early."""

import heapq
import itertools
import math
from collections.abc import Iterator

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job
from yarn_gpu_scheduler.core.planning.planner import Planner

# This long before its slice ends, a running job counts as about to start again.
_SLICE_LEAD_S = 30


def jobs(planner: Planner, now_s: float) -> Iterator[Job]:
    """Yields the jobs that may start soon, the likeliest first.

    Taking a few costs one step for each class queue, however long those are.
    """
    yield from planner.resizing.values()
    nominated = sorted(planner.nominations.values(), key=lambda start: start.entry.sort_key)
    class_queues = [
        class_queue.entries
        for class_queue in planner.waiting.class_queues.values()
        if class_queue.hosts(planner.cluster.nodes).fits
    ]
    waiting = heapq.merge(*class_queues, key=lambda entry: entry.sort_key)
    for entry in itertools.chain((start.entry for start in nominated), waiting):
        yield entry.job
    # If no job waits, a job keeps its master from one slice to the next.
    for holding in planner.cluster.holdings.values() if planner.anyone_waits else ():
        job, attempt = holding.job, holding.job.attempt
        if (
            attempt
            and attempt.stop_reason == EndReason.TIME_SLICE
            and job.status.stop in (None, EndReason.TIME_SLICE)
            and now_s >= (attempt.stop_at_s or 0) - _SLICE_LEAD_S
        ):
            yield job


def nodes(planner: Planner, job: Job, limit: int, now_s: float) -> tuple[str, ...]:
    """Returns all the nodes that the job holds, and then likely others up to `limit`."""
    cluster = planner.cluster
    own: tuple[str, ...] = ()
    if start := planner.nominations.get(job.id):
        own = start.nodes
    elif job.allocation:
        own = job.allocation.nodes
    own = tuple(dict.fromkeys(own))
    entry = planner.entry_of(job, now_s)
    others = entry.class_queue.hosts(cluster.nodes).names.difference(own)
    best = heapq.nsmallest(limit - len(own), others, key=lambda node: _node_key(cluster, job, node))
    return (*own, *best)


def _node_key(cluster: Cluster, job: Job, node: str) -> tuple[bool, float, int, str]:
    """Returns a key by which the nodes that the job is likeliest to get sort first."""
    free = cluster.free(node)
    ends_s = min((each.ends_by_s for each in cluster.on_node.get(node, ())), default=math.inf)
    return not free.holds(job.request.groups[0].size), ends_s, -free.gpus, node
