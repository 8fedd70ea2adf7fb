"""The metrics that count what has happened since the scheduler started."""

from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Job, State

_WAITS_S = (5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600)


class _Seen(NamedTuple):
    """How many of a job's attempts and allocations have been counted."""

    started: int
    ended: int
    released: int

    @classmethod
    def of(cls, job: Job) -> "_Seen":
        attempts, allocations = len(job.attempts), job.last_allocation_number
        return cls(attempts, attempts - bool(job.attempt), allocations - bool(job.allocation))


class Counters:
    """Updates Prometheus counters by comparing each saved job with what was counted before."""

    def __init__(self, registry: CollectorRegistry, jobs: Iterable[Job]) -> None:
        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(f"yarn_gpu_{name}", meaning, ["queue", label], registry=registry)

        self._stops = counter("attempts_ended", "Attempts that have ended.", "reason")
        self._failed_starts = counter(
            "failed_starts", "Allocations that ended before any rank started.", "reason"
        )
        self._lost = counter("lost_gpu_seconds", "GPU time that no checkpoint kept.", "reason")
        self._ended = counter("jobs_ended", "Jobs that have ended.", "state")
        self._waits = Histogram(
            "yarn_gpu_wait_seconds",
            "From queueing until the ranks start.",
            ["queue"],
            buckets=_WAITS_S,
            registry=registry,
        )
        self._seen = {job.id: _Seen.of(job) for job in jobs}

    def expect(self, queue: str) -> None:
        """Create a queue's series at zero, or Prometheus would miss their first increase."""
        self._waits.labels(queue)
        for reason in EndReason:
            for counter in (self._stops, self._failed_starts, self._lost):
                counter.labels(queue, reason.value)
        for state in State:
            if state.ended:
                self._ended.labels(queue, state.value)

    def on_instruction(self, instruction: ev.Instruction) -> None:
        if not isinstance(instruction, ev.SaveJob):
            return
        job = instruction.job
        now = _Seen.of(job)
        # A resumed job has no entry here, and its earlier attempts have already been counted.
        before = self._seen.pop(job.id, None)
        if not job.state.ended:
            self._seen[job.id] = now
        # A job whose `after` can never be met ends as it is submitted.
        if job.state.ended and (before or job.status.end_s == job.submit_s):
            self._ended.labels(job.request.queue, job.state.value).inc()
        if before is None:
            return
        if now.started > before.started and (attempt := job.attempt):
            earlier = job.attempts[-2] if attempt.number > 1 else None
            if not earlier or earlier.allocation != attempt.allocation:
                waited_s = attempt.start_s - waiting_since_s(job)
                self._waits.labels(job.request.queue).observe(max(0, waited_s))
        for attempt in job.attempts[before.ended : now.ended]:
            if attempt.outcome:
                reason = attempt.outcome.reason.value
                self._stops.labels(job.request.queue, reason).inc()
                self._lost.labels(job.request.queue, reason).inc(
                    job.total().gpus * _lost_s(job, attempt)
                )
        for allocation in job.allocations:
            if (
                before.released < allocation.number <= now.released
                and allocation.outcome
                and all(attempt.allocation != allocation.number for attempt in job.attempts)
            ):
                self._failed_starts.labels(job.request.queue, allocation.outcome.reason.value).inc()


def waiting_since_s(job: Job) -> float:
    """Return when the job began to wait. A preempted job did not wait while it ran."""
    return max([job.arrival[0], *(attempt.end_s or 0 for attempt in job.attempts[-2:])])


def _lost_s(job: Job, attempt: Attempt) -> float:
    if attempt.end_s is None or (attempt.outcome and attempt.outcome.reason == EndReason.COMPLETED):
        return 0
    step = job.status.checkpoint.step if job.status.checkpoint and attempt.saved else None
    if step is not None and job.status.progress and job.status.progress.step <= step:
        return 0
    return max(0, attempt.end_s - (attempt.saved_s or attempt.start_s))
