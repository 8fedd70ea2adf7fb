"""Guesses how much longer a job will run, from the last jobs like it that have ended."""

import math
from collections.abc import Hashable
from statistics import fmean

from yarn_gpu_scheduler.core.model.jobs import Job

# People change what they run, so only a few jobs of each kind count.
_RUNS_KEPT = 10
KINDS_KEPT = 20_000

Kinds = tuple[Hashable, ...]


def kinds_of(job: Job) -> Kinds:
    """Returns the groups of similar jobs that a job belongs to, from the narrowest to all jobs."""
    return (job.owner, job.request.gpus, job.request.time_limit_s), (job.owner,), ()


class Guesses:
    """Remembers the latest run times of each kind of job. A guess is infinite until a job ends."""

    def __init__(self) -> None:
        # The kind that was updated last comes last.
        self._runs_s: dict[Hashable, list[float]] = {}
        self._means_s: dict[Hashable, float] = {}

    def learn(self, job: Job) -> None:
        if not job.attempts or job.status.end_s is None:
            return
        ran_s = _progress_s(job, job.status.end_s)
        for kind in kinds_of(job):
            runs_s = self._runs_s[kind] = [*self._runs_s.pop(kind, ()), ran_s][-_RUNS_KEPT:]
            self._means_s[kind] = fmean(runs_s)
        while len(self._runs_s) > KINDS_KEPT:
            oldest = next(iter(self._runs_s))
            del self._runs_s[oldest], self._means_s[oldest]

    def run_s(self, kinds: Kinds) -> float:
        """Returns the likely run time of a job that has yet to run, whatever its limit is."""
        for kind in kinds:
            if (mean_s := self._means_s.get(kind)) is not None:
                return mean_s
        return math.inf

    def left_s(self, job: Job, now_s: float, age_weight: int = 0) -> float:
        """Returns how much longer the job is likely to run, whatever its limit is.

        Only jobs that ran longer than this one say anything about it. With none of those, it is
        taken to be halfway through. That assumption also counts as `age_weight` such jobs.
        """
        ran_s = _progress_s(job, now_s)
        for kind in kinds_of(job):
            if runs_s := self._runs_s.get(kind):
                if not ran_s:
                    return self._means_s[kind]
                lefts_s = [run_s - ran_s for run_s in runs_s if run_s > ran_s]
                if not lefts_s:
                    return ran_s
                return (sum(lefts_s) + age_weight * ran_s) / (len(lefts_s) + age_weight)
        return math.inf


def _progress_s(job: Job, now_s: float) -> float:
    """Returns the running time that the job need not repeat. Without saves, it starts over."""
    if job.request.can_save:
        return job.ran_s(now_s)
    if not job.attempts or not (job.attempt or job.state.ended):
        return 0
    return job.ran_s(now_s, since_s=job.attempts[-1].start_s)
