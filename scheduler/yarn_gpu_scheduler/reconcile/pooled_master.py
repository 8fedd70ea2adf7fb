"""What the scheduler knows of a master that it has launched, and which jobs that master suits."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from yarn_gpu.v1.spec_pb2 import Runtime
from yarn_gpu_scheduler.backends.backend import Launch, Place
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.engine.engine import Engine


class Match(NamedTuple):
    """What skein fixes when an application is submitted. Jobs that share one must agree on it."""

    owner: str
    queue: str
    # A reload may have moved the queue to another of YARN's.
    queue_changes: int
    sizes: frozenset[Resources]
    runtime: Runtime
    environment_url: str
    # The application has delegation tokens only for these.
    file_systems: frozenset[str]


def match_of(engine: Engine, job: Job) -> Match:
    task = engine.task(job.id)
    urls = (task.folder, task.spec.checkpoint.dir, *task.spec.file_systems)
    return Match(
        job.owner,
        job.request.queue,
        engine.queue_changes,
        frozenset(group.size for group in job.request.groups),
        task.spec.runtime,
        task.environment_url,
        frozenset("/".join(url.split("/")[:3]) for url in urls if "://" in url),
    )


def node_labels_of(engine: Engine, places: Iterable[Place]) -> dict[Place, str]:
    """Return the label that the node of each place has now. A request has to name it."""
    facts = engine.nodes
    return {place: facts[place.node].label if place.node in facts else "" for place in places}


@dataclass(eq=False)
class PooledMaster:
    """One application's master, from its launch until it is given up or ends with a job."""

    launch: Launch
    match: Match
    # The places that were declared, each with its node's label at the time.
    node_labels: dict[Place, str]
    launch_s: float
    # The versions that the files which YARN fetches for its workers had at the launch.
    file_versions: object = None
    application_id: str = ""
    launched: asyncio.Event = field(default_factory=asyncio.Event)

    # The master's node, and when it last asked for an allocation. It tells both in its first call.
    node: str = ""
    heard_s: float | None = None
    called: asyncio.Event = field(default_factory=asyncio.Event)
    # Setting this ends the call that is being held.
    answer: asyncio.Event = field(default_factory=asyncio.Event)

    # The allocation that it serves, or is being given.
    allocation: AllocationId | None = None
    # The waiting job for which it was launched or is kept.
    wanted_by: str = ""
    # The job of its last allocation, and when that ended, if it has had one.
    last_job_id: str = ""
    finished_s: float | None = None
    # It is still storing the outcome of that allocation, and has not asked for another yet.
    is_finishing: bool = False
    # The containers of that allocation, for as long as it may still have them.
    containers: Counter[Place] = field(default_factory=Counter)
    # Once it has been given up: when to kill it, unless it has exited.
    kill_s: float = math.inf

    def has_declared(self, node_labels: dict[Place, str]) -> bool:
        return node_labels.items() <= self.node_labels.items()
