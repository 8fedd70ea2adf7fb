"""What the planner decides and the lifecycle carries out."""

from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import Job


class Admit(NamedTuple):
    """Gives a waiting job an allocation on these nodes."""

    job: Job
    nodes: tuple[str, ...]
    yields_to_earlier: bool
    # Under `fair-share`, the jobs that get their turn by this start, in order.
    turns: tuple[Job, ...] = ()


class Preempt(NamedTuple):
    """Stops a job to make room for another."""

    job: Job
    message: str
    max_grace_s: float
    # The job stops for a priority or a guarantee. Otherwise it gives way to an earlier job.
    displaced: bool


# The decision about one waiting job: either it starts, or some jobs stop for it.
Plan = Admit | list[Preempt]
