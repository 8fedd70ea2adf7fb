"""The interface of a scheduling policy."""

import math
from typing import Literal, NamedTuple, Protocol

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.shares import Shares

# How long a blocked job waits until nodes are reserved for it, in seconds. Infinity means never.
# With "strict", no job passes a blocked one unless time limits prove that it delays nobody.
ReserveAfter = float | Literal["strict"]
# Most jobs that wait at all start within the hour, so few nodes stand idle for a reservation.
DEFAULT_RESERVE_AFTER_S = 3600


class SortKey(NamedTuple):
    """A job's position among all jobs, running or waiting. The smallest key goes first."""

    negated_priority: int
    # The policy's own measure within a priority, such as a cost or a user's recent GPU time.
    level: float
    arrival_s: float
    number: int


class SortKeyResult(NamedTuple):
    """A job's sort key, and how long that key is valid."""

    sort_key: SortKey
    # The planner asks again at this time, or earlier if the job starts or stops.
    until_s: float = math.inf


class Policy(Protocol):
    """Orders the jobs. The planner decides from that order which jobs start and which stop."""

    # In a strict policy, the first job that does not fit blocks the rest, and no job is preempted.
    strict: bool
    # Each policy has its default, which the operator's setting replaces.
    reserve_after: ReserveAfter
    # How many jobs may wait at once for their victims to stop.
    max_nominations: float

    @property
    def shares(self) -> Shares | None:
        """The users' shares, if the policy orders the waiting jobs by them."""

    def sort_key(self, job: Job, now_s: float) -> SortKeyResult:
        """Returns the job's sort key.

        A start must not make the key worse, or two jobs would preempt each other for ever.
        """

    def learn(self, job: Job) -> None:
        """Takes note of a job that has ended."""
