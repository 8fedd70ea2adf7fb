"""The waiting jobs, in lines of jobs that ask for the same.

If the first of a line cannot start, the rest cannot either. So planning costs as much as there
are lines, however long each is.
"""

import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.nodes import Hosts, Nodes
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Constraints, Job
from yarn_gpu_scheduler.core.model.policy import Rank
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings

_RANK = attrgetter("rank")


class Shape(NamedTuple):
    """All that decides whether a job can start, but for its rank and its time limit."""

    size: Resources
    workers: int
    fewest: int
    last_gpus: int | None
    constraints: Constraints
    queue: str
    # Only where users have caps.
    owner: str
    priority: int
    yields_to_earlier: bool
    gives_back: bool
    stops_others: bool
    # It leaves alone the jobs of its own priority that started by then.
    spares_until_s: float


def shunning(job: Job) -> Constraints:
    return replace(
        job.request.constraints, avoid=job.request.constraints.avoid + job.retry.failed_on
    )


def shape_of(job: Job, settings: Settings, now_s: float) -> Shape:
    limits = settings.limits(job.request.queue)
    yields_to_earlier = timing.saves_within(job, settings.max_grace_s)
    return Shape(
        job.request.size,
        job.workers,
        min(job.workers, job.min_workers or job.workers),
        job.request.last_gpus,
        shunning(job) if now_s < job.retry.avoid_nodes_until_s else job.request.constraints,
        job.request.queue,
        "" if limits.max_gpus_per_user is None else job.owner,
        job.request.priority,
        yields_to_earlier,
        yields_to_earlier or limits.stop_any,
        now_s >= job.retry.no_preemption_until_s,
        -math.inf if job.status.displaced_s is None else job.status.displaced_s,
    )


@dataclass(slots=True, eq=False)
class Line:
    shape: Shape
    places: list["Place"] = field(default_factory=list)
    # Of every place, shortest first.
    spans_s: list[float] = field(default_factory=list)
    _hosts: tuple[int, Hosts] | None = None

    def hosts(self, nodes: Nodes) -> Hosts:
        if not self._hosts or self._hosts[0] != nodes.version:
            hosts = nodes.hosts(self.shape.size, self.shape.constraints, self.shape.queue)
            self._hosts = (nodes.version, hosts)
        return self._hosts[1]

    def next_after(self, rank: Rank, longest_s: float = math.inf) -> "Place | None":
        if self.places and self.spans_s[0] <= longest_s:
            for index in range(bisect_right(self.places, rank, key=_RANK), len(self.places)):
                if self.places[index].span_s <= longest_s:
                    return self.places[index]
        return None


class Place(NamedTuple):
    """A job's place in its line."""

    rank: Rank
    # How long it could hold its nodes.
    span_s: float
    job: Job
    line: Line


class Waiting:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.lines: dict[Shape, Line] = {}
        # By job id.
        self.places: dict[str, Place] = {}

    def place_for(self, job: Job, rank: Rank, now_s: float) -> Place:
        """Where it would stand. Nothing changes."""
        shape = shape_of(job, self._settings, now_s)
        return Place(rank, timing.ends_by_s(job, 0), job, self.lines.get(shape) or Line(shape))

    def add(self, job: Job, rank: Rank, now_s: float) -> None:
        place = self.places[job.id] = self.place_for(job, rank, now_s)
        line = place.line
        if not line.places:
            self.lines[line.shape] = line
        insort(line.places, place, key=_RANK)
        insort(line.spans_s, place.span_s)

    def remove(self, job: Job) -> Place | None:
        if place := self.places.pop(job.id, None):
            line = place.line
            del line.places[bisect_left(line.places, place.rank, key=_RANK)]
            del line.spans_s[bisect_right(line.spans_s, place.span_s) - 1]
            if not line.places:
                del self.lines[line.shape]
        return place

    def ahead_of(self, rank: Rank) -> list[Place]:
        """In no order."""
        return [
            place
            for line in self.lines.values()
            for place in line.places[: bisect_left(line.places, rank, key=_RANK)]
        ]
