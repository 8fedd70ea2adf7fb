"""What a policy decides, and how the core answers for it."""

import math
from typing import NamedTuple, Protocol

from yarn_gpu_scheduler.core.model.jobs import Job


class SortKey(NamedTuple):
    """A job's place among all others, running or waiting. The smallest goes first."""

    negated_priority: int
    level: float
    arrival_s: float
    number: int


class SortKeyResult(NamedTuple):
    sort_key: SortKey
    # When to ask again, unless the job starts or stops before.
    until_s: float = math.inf


class Policy(Protocol):
    # The first job that does not fit blocks the rest, and nobody is stopped.
    strict: bool
    # How many jobs may wait at once for others to stop.
    max_nominations: float

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        """A start must not make it worse, or two jobs would stop each other for ever."""

    def learn(self, job: Job) -> None:
        """`job` has ended."""
