"""Reads from a job's folder what the job did since a backup, and adds that to the restored job."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.records import SupersededError
from yarn_gpu.v1 import gang_pb2
from yarn_gpu_scheduler.core.model.gangs import slots_on
from yarn_gpu_scheduler.core.model.jobs import (
    UNKNOWN_OUTCOME,
    Allocation,
    Attempt,
    EndReason,
    Job,
    Outcome,
    State,
)
from yarn_gpu_scheduler.core.model.transitions import transition
from yarn_gpu_scheduler.core.policies import retry_policy
from yarn_gpu_scheduler.engine import wire

# The job's user can write any number into its folder.
_MAX_MISSED = 3000
_STOPS = (
    EndReason.CANCELLED,
    EndReason.SUSPENDED,
    EndReason.PREEMPTED,
    EndReason.DRAINED,
    EndReason.RESIZED,
)


@dataclass(frozen=True)
class FolderEvidence:
    """The highest allocation, attempt and revision that a job folder shows, and its outcomes."""

    allocation: int
    attempt: int
    revision: int
    # The outcomes by allocation, starting with the last allocation that the journal has.
    outcomes: dict[int, gang_pb2.Outcome]


def read_evidence(folder: JobFolder, known_allocation: int, known_attempt: int) -> FolderEvidence:
    """Read a job's folder, given the last numbers that the journal has. This blocks."""
    store = folder.store
    ended = _highest(r"allocation-(\d+)\.json", store.names("outcomes"), known_allocation)
    for allocation in range(ended, known_allocation + _MAX_MISSED + 1):
        try:
            folder.records.check_claim(allocation)
            break
        except SupersededError:
            continue
    outcomes = {
        number: outcome
        for number in range(max(1, known_allocation), ended + 1)
        if (outcome := folder.read_outcome(number))
    }
    named = [f"attempt-{outcome.attempt}" for outcome in outcomes.values()]
    attempt = _highest(r"attempt-(\d+)", [*store.names("logs"), *named], known_attempt)
    return FolderEvidence(
        allocation, attempt, _highest(r"job-v(\d+)\.json", store.names(""), 0), outcomes
    )


def _highest(pattern: str, names: Iterable[str], known: int) -> int:
    found = (int(match[1]) for name in names if (match := re.fullmatch(pattern, name)))
    return max([known, *(number for number in found if number <= known + _MAX_MISSED)])


def surely_over(job: Job, evidence: FolderEvidence) -> bool:
    """Whether no rank can be running, given that YARN lists no application of the job's."""
    outcome = evidence.outcomes.get(evidence.allocation)
    if evidence.allocation == 0 or (outcome and outcome.exits_confirmed):
        return True
    # The core has waited for the leases of every attempt that it knows of.
    return bool(job.attempts) and job.attempts[-1].allocation == evidence.allocation


def replay(job: Job, evidence: FolderEvidence, now_s: float) -> None:
    """Add the allocations and attempts that the backup lacks, so that no number is used twice."""
    before, known = replace(job.status), job.last_allocation_number
    if known:
        # The journal may have its last allocation, yet lack attempts that were made in it.
        attempt = _add_attempts(job, known, evidence, now_s)
        recorded = job.allocations[-1].outcome
        outcome = (attempt and attempt.outcome) or UNKNOWN_OUTCOME
        if recorded and outcome.reason not in (UNKNOWN_OUTCOME.reason, recorded.reason):
            _apply_outcome(job, outcome, attempt, now_s)
    for number in range(known + 1, evidence.allocation + 1):
        stored = evidence.outcomes.get(number)
        outcome = wire.outcome_from_proto(stored) if stored else UNKNOWN_OUTCOME
        job.allocations.append(Allocation(number, (), now_s, now_s, outcome=outcome, end_s=now_s))
        attempt = _add_attempts(job, number, evidence, now_s)
        if stored:
            _apply_outcome(job, outcome, attempt, now_s)
        elif attempt and job.state != State.PENDING:
            retry_policy.requeue(job, now_s)
    if before.state != State.PENDING and not job.state.ended:
        # Its owner may have asked for that since the restore.
        transition(job, before.state, before.reason, before.message, before.end_s)


def _apply_outcome(job: Job, outcome: Outcome, attempt: Attempt | None, now_s: float) -> None:
    if job.state != State.PENDING:
        retry_policy.requeue(job, now_s)
    job.status.stop = outcome.reason if outcome.reason in _STOPS else None
    retry_policy.on_attempt_end(job, outcome, attempt, now_s)


def _add_attempts(
    job: Job, allocation: int, evidence: FolderEvidence, now_s: float
) -> Attempt | None:
    """Add an allocation's missed attempts, and return the last of them.

    The folder says how long they ran, but not when or where.
    """
    stored = evidence.outcomes.get(allocation, gang_pb2.Outcome())
    by_attempt = {stored.earlier.attempt: stored.earlier, stored.attempt: stored}
    last = evidence.attempt
    if allocation != evidence.allocation:
        last = min(stored.attempt, last)
    attempt = None
    for number in range(len(job.attempts) + 1, last + 1):
        slots = slots_on(job.request.groups, ("",) * job.workers)
        attempt = job.unrecorded_attempt(allocation, slots, now_s)
        if outcome := by_attempt.get(number):
            attempt.outcome = wire.outcome_from_proto(outcome)
            attempt.start_s -= min(wire.seconds(outcome.run_time), max(0, now_s - job.submit_s))
            training = wire.training_from_proto(outcome.training)
            attempt.resumed_from = training.resumed_from
            job.status.progress = training.progress or job.status.progress
            job.status.checkpoint = training.checkpoint or job.status.checkpoint
            if job.status.checkpoint and job.status.checkpoint.attempt == number:
                attempt.saved, attempt.saved_s = job.status.checkpoint.name, now_s
        job.attempts.append(attempt)
        # The missed attempt may have saved, and a return to the skipped checkpoint would undo that.
        job.status.fallback = None
    return attempt
