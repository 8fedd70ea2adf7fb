"""What the planner decides and the lifecycle carries out."""

from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import EndReason, Job


class Admit(NamedTuple):
    """Gives a waiting job an allocation on these nodes."""

    job: Job
    # The node of each worker.
    nodes: tuple[str, ...]
    yields_to_earlier: bool
    # Under `fair-share`, the jobs that get their turn by this start, in order.
    turns: tuple[Job, ...] = ()


class Stop(NamedTuple):
    """Stops a job to make room for another, or so that it goes on at another size."""

    job: Job
    message: str
    max_grace_s: float
    # The job stops for a priority or a guarantee. Otherwise it gives way to an earlier job.
    displaced: bool = False
    reason: EndReason = EndReason.PREEMPTED


# The decision about one job: it starts, some jobs stop for it, or it stops in order to grow.
Plan = Admit | list[Stop]
