"""Which jobs are likely to start next, and where. These are guesses, and decide nothing."""

import heapq
import itertools
import math
from collections.abc import Iterator

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job
from yarn_gpu_scheduler.core.planning.planner import Planner

# So long before its slice ends, a running job counts as about to start again.
_SLICE_LEAD_S = 30


def jobs(planner: Planner, now_s: float) -> Iterator[Job]:
    """The likeliest first. Taking a few costs as much as there are lines, however long each is."""
    promised = sorted(planner.promises.values(), key=lambda start: start.place.rank)
    lines = [
        line.places
        for line in planner.waiting.lines.values()
        if line.hosts(planner.cluster.nodes).room >= line.shape.fewest
    ]
    waiting = heapq.merge(*lines, key=lambda place: place.rank)
    for place in itertools.chain((start.place for start in promised), waiting):
        yield place.job
    # With nobody waiting, a job keeps its master from one slice to the next.
    for holder in planner.cluster.holders.values() if planner.anyone_waits else ():
        job, attempt = holder.job, holder.job.attempt
        if (
            attempt
            and attempt.stop_reason == EndReason.TIME_SLICE
            and job.status.stop in (None, EndReason.TIME_SLICE)
            and now_s >= (attempt.stop_at_s or 0) - _SLICE_LEAD_S
        ):
            yield job


def nodes(planner: Planner, job: Job, most: int, now_s: float) -> tuple[str, ...]:
    """Those that it has or is promised, however many, and then others up to `most`."""
    cluster = planner.cluster
    own: tuple[str, ...] = ()
    if start := planner.promises.get(job.id):
        own = start.nodes
    elif job.allocation:
        own = job.allocation.nodes
    own = tuple(dict.fromkeys(own))
    place = planner.waiting.place_for(job, planner.policy.rank(job, now_s).rank, now_s)
    others = place.line.hosts(cluster.nodes).names.difference(own)
    best = heapq.nsmallest(most - len(own), others, key=lambda node: _odds(cluster, job, node))
    return (*own, *best)


def _odds(cluster: Cluster, job: Job, node: str) -> tuple[bool, float, int, str]:
    """Smaller is likelier."""
    free = cluster.free(node)
    ends_s = min((holder.ends_by_s for holder in cluster.on_node.get(node, ())), default=math.inf)
    return not free.holds(job.request.size), ends_s, -free.gpus, node
