"""The questions that the core is asked about a job, and its answers."""

from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.gangs import ANYWHERE, Constraints


@dataclass(frozen=True)
class SizeRequest:
    """What a job file asks for one group. Sizing fills in what it leaves open."""

    workers: int
    gpus: int
    min_gpus: int | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    min_workers: int | None = None
    constraints: Constraints = ANYWHERE
    queue: str = "default"
    # Only a job that can save may borrow the guarantees of other queues.
    can_save: bool = True
    role: str = ""


class Wait(NamedTuple):
    """Why a job waits: a stable reason for programs, and a message for people."""

    reason: str
    message: str


class Why(NamedTuple):
    """The answer to `yarn-gpu why`: why a job waits, and when and where it may start."""

    # The position among the waiting jobs, from 1. It is 0 for a job that is not waiting.
    position: int
    reason: str
    message: str
    start_s: float | None = None
    # This sentence says why `start_s` is None.
    no_estimate: str = ""
    # The node of each worker, where it is known.
    nodes: tuple[str, ...] = ()
    # `start_s` rests on the run times of finished jobs, because time limits give no answer.
    start_is_guess: bool = False
