"""What a policy decides, and how the core answers for it."""

import math
from typing import NamedTuple, Protocol

from yarn_gpu_scheduler.core.model.jobs import Job


class Rank(NamedTuple):
    """A job's place among all others, running or waiting. The smallest goes first."""

    less_priority: int
    level: float
    arrival_s: float
    number: int


class Ranking(NamedTuple):
    rank: Rank
    # When to ask again, unless the job starts or stops before.
    until_s: float = math.inf


class Policy(Protocol):
    # The first job that does not fit blocks the rest, and nobody is stopped.
    strict: bool
    # How many jobs may wait at once for others to stop.
    most_promises: float

    def rank(self, job: Job, now_s: float) -> Ranking:
        """A start must not make it worse, or two jobs would stop each other for ever."""

    def learn(self, job: Job) -> None:
        """`job` has ended."""


class Wait(NamedTuple):
    reason: str
    message: str


class Why(NamedTuple):
    # Among the waiting jobs, from 1; 0 for a job that is not waiting.
    position: int
    reason: str
    message: str
    start_s: float | None = None
    # Why there is no `start_s`.
    no_estimate: str = ""
    # The node of each worker, where it is known.
    nodes: tuple[str, ...] = ()
