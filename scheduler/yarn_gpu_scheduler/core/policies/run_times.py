"""What finished jobs say about how much longer a job will run."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import Job

# Run times are counted in bins that end here: from two minutes to half a year, two to a doubling.
_EDGES_S = tuple(round(120 * 2 ** (step / 2)) for step in range(35))
# With no evidence, a job is a little less likely to end in each bin than in the one before.
_FIRST_GUESS = tuple(0.85**step for step in range(len(_EDGES_S)))
# With each job, older ones of its kind count for this much less.
_MEMORY = 0.99
# How many jobs' worth of evidence a broader kind lends to a narrower one.
_PRIOR_JOBS = 3
_KINDS_KEPT = 20_000


class Outlook(NamedTuple):
    # The running time that has to be spent on such jobs for each one that ends.
    cost_s: float
    # The job's running time at which to ask again.
    until_ran_s: float


class RunTimes:
    def __init__(self) -> None:
        # The most recently used comes last.
        self._counts: dict[Hashable, list[float]] = {}

    def learn(self, job: Job, ran_s: float) -> None:
        found = min(bisect_left(_EDGES_S, ran_s), len(_EDGES_S) - 1)
        for kind in _kinds(job):
            counts = self._counts.pop(kind, None) or [0.0] * len(_EDGES_S)
            counts = self._counts[kind] = [count * _MEMORY for count in counts]
            counts[found] += 1
        while len(self._counts) > _KINDS_KEPT:
            del self._counts[next(iter(self._counts))]

    def outlook(self, job: Job, ran_s: float) -> Outlook:
        """The inverse of the Gittins index.

        It assumes that we give up on the job at the best moment, so one that is probably short
        goes early even if it may be very long.
        """
        first = bisect_right(_EDGES_S, ran_s + 1)
        if first == len(_EDGES_S):
            return Outlook(ran_s, math.inf)
        odds, limit_s = self._odds(job, first), job.request.time_limit_s or math.inf
        best_s, spent_s, ended, alive, from_s = math.inf, 0.0, 0.0, sum(odds), ran_s
        every = alive
        for edge_s, odd in zip(_EDGES_S[first:], odds, strict=True):
            if edge_s >= limit_s:
                spent_s += max(1.0, limit_s - from_s) * (alive - odd / 2)
                best_s = min(best_s, spent_s / every)
                break
            spent_s += (edge_s - from_s) * (alive - odd / 2)
            if spent_s >= best_s * every:
                break
            ended, alive, from_s = ended + odd, alive - odd, edge_s
            if spent_s < best_s * ended:
                best_s = spent_s / ended
        return Outlook(best_s, _EDGES_S[first])

    def _odds(self, job: Job, first: int) -> list[float]:
        """Of ending in each bin from `first` on."""
        odds = list(_FIRST_GUESS[first:])
        for kind in _kinds(job):
            if counts := self._counts.get(kind):
                weight = _PRIOR_JOBS / sum(odds)
                odds = [n + weight * odd for n, odd in zip(counts[first:], odds, strict=True)]
        return odds


def _kinds(job: Job) -> tuple[Hashable, ...]:
    """From the broadest to the narrowest."""
    return (), (job.owner,), (job.owner, job.total().gpus, job.request.time_limit_s)
