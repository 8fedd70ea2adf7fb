"""Keeps the distribution of run times, from which `fair` computes the cost of a job."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.guesses import KINDS_KEPT, kinds_of
from yarn_gpu_scheduler.core.model.jobs import Job

# Run times are counted in bins that end at these times. They go from two minutes to half a year,
# with two bins for each doubling.
_EDGES_S = tuple(round(120 * 2 ** (step / 2)) for step in range(35))
# With no evidence, a job is a little less likely to end in each bin than in the one before.
_FIRST_GUESS = tuple(0.85**step for step in range(len(_EDGES_S)))
# Each new job multiplies the weight of the older jobs of its kind by this factor. A few hundred
# jobs then count, which is enough to see the rare long ones.
_MEMORY = 0.997
# How many jobs' worth of evidence a broader kind lends to a narrower one.
_PRIOR_JOBS = 3


class Outlook(NamedTuple):
    """What the run times of finished jobs predict for one job."""

    # The running time that is spent on such jobs for each one that ends.
    cost_s: float
    # The prediction holds until the job has run for this long.
    until_ran_s: float


class RunTimes:
    """Keeps histograms of run times for all jobs, for each user, and for each user's job sizes."""

    def __init__(self) -> None:
        # The most recently updated histogram comes last.
        self._counts: dict[Hashable, list[float]] = {}

    def learn(self, job: Job, ran_s: float) -> None:
        found = min(bisect_left(_EDGES_S, ran_s), len(_EDGES_S) - 1)
        for kind in kinds_of(job):
            counts = self._counts.pop(kind, None) or [0.0] * len(_EDGES_S)
            counts = self._counts[kind] = [count * _MEMORY for count in counts]
            counts[found] += 1
        while len(self._counts) > KINDS_KEPT:
            del self._counts[next(iter(self._counts))]

    def outlook(self, job: Job, ran_s: float) -> Outlook:
        """Predicts the job's cost, which is the inverse of its Gittins index.

        The index assumes that the job is given up at the best moment, so a job that is probably
        short goes early even if it may be very long.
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

    def upper_quartile_s(self, job: Job) -> float:
        """Returns the time within which three of four such jobs end."""
        odds = self._odds(job, 0)
        missing, from_s = 0.75 * sum(odds), 0
        for edge_s, odd in zip(_EDGES_S, odds, strict=True):
            if odd >= missing:
                break
            missing, from_s = missing - odd, edge_s
        return min(from_s + (edge_s - from_s) * missing / odd, job.request.time_limit_s or math.inf)

    def _odds(self, job: Job, first: int) -> list[float]:
        """Returns the odds that the job ends in each bin from `first` on."""
        odds = list(_FIRST_GUESS[first:])
        for kind in reversed(kinds_of(job)):
            if counts := self._counts.get(kind):
                weight = _PRIOR_JOBS / sum(odds)
                odds = [n + weight * odd for n, odd in zip(counts[first:], odds, strict=True)]
        return odds
