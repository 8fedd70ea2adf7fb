"""Replays a trace on a simulated cluster."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu.base.units import counted
from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.core.model.policy import ReserveAfter
from yarn_gpu_scheduler.core.model.settings import QueueLimits, Settings
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.tools.simulator.pool import Pool, Run, ScheduleRow

_SMALL_JOB_GPUS = 8
_SMALL_STOP_COST_S = 40.0
_LARGE_STOP_COST_S = 60.0
# With this, twice as many workers are 1.87 times as fast.
DEFAULT_SCALING = 0.9


@dataclass(frozen=True, slots=True)
class TraceJob:
    """One job of a trace."""

    name: str
    submit_s: float
    # How long the job runs if it is never stopped.
    duration_s: float
    gpus: int
    user: str = ""
    queue: str = ""
    time_limit_s: float | None = None


class JobResult(NamedTuple):
    """What became of one job in a replay."""

    name: str
    gpus: int
    submit_s: float
    # The job's duration, or its time limit if that is shorter.
    duration_s: float
    end_s: float
    stops: int
    can_save: bool
    is_elastic: bool
    # How long the job held GPUs, at any size.
    placed_s: float


@dataclass(frozen=True)
class Result:
    """The outcome of a replay: each job's result, and what ran on which node."""

    # The jobs are in the order of the trace.
    jobs: list[JobResult]
    schedule: list[ScheduleRow]


def simulate(
    jobs: Sequence[TraceJob],
    *,
    partitions: Mapping[str, int],
    policy: str,
    reserve_after: ReserveAfter | None = None,
    gpus_per_node: int = 8,
    lend: bool = False,
    launch_delay_s: float = 0,
    checkpoint_share: float = 1.0,
    seed: int = 0,
    stop_cost_s: float | None = None,
    elastic_share: float = 0,
    scaling: float = DEFAULT_SCALING,
) -> Result:
    """Replays the jobs under a policy.

    `partitions` gives each queue's number of nodes, and {"": N} is one shared pool. With `lend`,
    all queues share the nodes, and each partition becomes its queue's guarantee. Without
    `reserve_after`, the policy's default applies. `elastic_share` is a share of the jobs that can
    save and take several whole nodes. `Run` explains `scaling`.
    """
    pooled = set(partitions) == {""}
    lend = lend and not pooled
    # Each choice has its own generator, so `elastic_share` does not change which jobs can save.
    chance, elastic_chance = random.Random(seed), random.Random(f"elastic {seed}")
    runs, by_pool = [], defaultdict(list)
    for number, job in enumerate(jobs):
        queue = "" if pooled else job.queue
        can_save = chance.random() < checkpoint_share
        _check(job, queue, partitions, gpus_per_node, borrows=lend and can_save)
        cost_s = _SMALL_STOP_COST_S if job.gpus <= _SMALL_JOB_GPUS else _LARGE_STOP_COST_S
        has_whole_nodes = job.gpus > gpus_per_node and not job.gpus % gpus_per_node
        is_elastic = elastic_chance.random() < elastic_share and can_save and has_whole_nodes
        limit_s = job.time_limit_s or None
        if limit_s and is_elastic:
            # Its owner would allow for the time that it takes at its smallest size.
            limit_s *= 2**scaling
        run = Run(
            job.name,
            min(job.duration_s, job.time_limit_s or job.duration_s),
            cost_s if stop_cost_s is None else stop_cost_s,
            Pool.job(
                number,
                job.submit_s,
                job.gpus,
                gpus_per_node,
                owner=job.user,
                queue=queue,
                time_limit_s=limit_s,
                can_save=can_save,
                is_elastic=is_elastic,
            ),
            scaling,
        )
        runs.append(run)
        by_pool["" if lend else queue].append(run)
    nodes = {
        name: [f"{name}-{index + 1}" if name else f"n{index + 1}" for index in range(count)]
        for name, count in partitions.items()
    }
    queues = {}
    if lend:
        nodes = {"": [node for names in nodes.values() for node in names]}
        queues = {name: QueueLimits(count * gpus_per_node) for name, count in partitions.items()}
    settings = Settings(start_timeout_s=launch_delay_s + Settings.start_timeout_s, queues=queues)
    schedule = []
    # Partitions that do not lend are independent, so each has its own scheduler and policy.
    for name, its_runs in by_pool.items():
        ordering = POLICIES[policy]()
        if reserve_after is not None:
            ordering.reserve_after = reserve_after
        pool = Pool(settings, ordering, nodes[name], gpus_per_node, launch_delay_s)
        schedule += pool.replay(its_runs)
    schedule.sort(key=lambda row: row.start_s)
    return Result(
        [
            JobResult(
                job.name,
                job.gpus,
                job.submit_s,
                run.duration_s,
                run.end_s,
                run.stops,
                run.job.request.can_save,
                run.job.request.is_elastic,
                run.placed_s,
            )
            for job, run in zip(jobs, runs, strict=True)
        ],
        schedule,
    )


def _check(
    job: TraceJob, queue: str, partitions: Mapping[str, int], gpus_per_node: int, *, borrows: bool
) -> None:
    if queue not in partitions:
        raise BadInputError(
            f"Job {job.name} is in queue {queue!r}, which is not among the partitions: "
            f"{', '.join(partitions)}."
        )
    gpus = gpus_per_node * (sum(partitions.values()) if borrows else partitions[queue])
    if job.gpus > gpus or not gpus:
        where = f"partition {queue}" if queue and not borrows else "the cluster"
        raise BadInputError(
            f"Job {job.name} can never fit: it needs {counted(job.gpus, 'GPU')}, "
            f"and {where} has {gpus}."
        )
