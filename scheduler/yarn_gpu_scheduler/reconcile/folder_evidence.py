"""What a job did after the backup that was restored, as its folder tells it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.records import SupersededError
from yarn_gpu.v1 import gang_pb2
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
_STOPS = (EndReason.CANCELLED, EndReason.SUSPENDED, EndReason.PREEMPTED, EndReason.DRAINED)


@dataclass(frozen=True)
class FolderEvidence:
    """The highest allocation, attempt and revision that a job folder shows, and its outcomes."""

    allocation: int
    attempt: int
    revision: int
    # The outcomes by allocation, starting with the last allocation that the journal has.
    outcomes: dict[int, gang_pb2.Outcome]


def read_evidence(folder: JobFolder, allocation: int, attempt: int) -> FolderEvidence:
    """Read a job's folder, given the last numbers that the journal has. This blocks."""
    known, store = allocation, folder.store
    ended = _highest(r"allocation-(\d+)\.json", store.names("outcomes"), known)
    for allocation in range(ended, known + _MAX_MISSED + 1):
        try:
            folder.records.check_claim(allocation)
            break
        except SupersededError:
            continue
    outcomes = {
        number: outcome
        for number in range(max(1, known), ended + 1)
        if (outcome := folder.read_outcome(number))
    }
    named = [f"attempt-{outcome.attempt}" for outcome in outcomes.values()]
    attempt = _highest(r"attempt-(\d+)", [*store.names("logs"), *named], attempt)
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
    """Takes the job through what it missed, so that no number is used twice."""
    before, known = replace(job.status), job.last_allocation_number
    if known:
        # The journal may have its last allocation, yet lack attempts that were made in it.
        attempt, told = _add_attempts(job, known, evidence, now_s), job.allocations[-1].outcome
        outcome = (attempt and attempt.outcome) or UNKNOWN_OUTCOME
        if told and outcome.reason not in (UNKNOWN_OUTCOME.reason, told.reason):
            _settle(job, outcome, attempt, now_s)
    for number in range(known + 1, evidence.allocation + 1):
        given = evidence.outcomes.get(number)
        outcome = wire.outcome_from_proto(given) if given else UNKNOWN_OUTCOME
        job.allocations.append(Allocation(number, (), now_s, now_s, outcome=outcome, end_s=now_s))
        attempt = _add_attempts(job, number, evidence, now_s)
        if given:
            _settle(job, outcome, attempt, now_s)
        elif attempt and job.state != State.PENDING:
            retry_policy.requeue(job, now_s)
    if before.state != State.PENDING and not job.state.ended:
        # Its owner may have asked for that since the restore.
        transition(job, before.state, before.reason, before.message, before.end_s)


def _settle(job: Job, outcome: Outcome, attempt: Attempt | None, now_s: float) -> None:
    if job.state != State.PENDING:
        retry_policy.requeue(job, now_s)
    job.status.stop = outcome.reason if outcome.reason in _STOPS else None
    retry_policy.on_attempt_end(job, outcome, attempt, now_s)


def _add_attempts(
    job: Job, allocation: int, evidence: FolderEvidence, now_s: float
) -> Attempt | None:
    """Returns the last that it added. The folder says how long they ran, but not when or where."""
    given = evidence.outcomes.get(allocation, gang_pb2.Outcome())
    told = {given.earlier.attempt: given.earlier, given.attempt: given}
    last = (
        evidence.attempt
        if allocation == evidence.allocation
        else min(given.attempt, evidence.attempt)
    )
    attempt = None
    for number in range(len(job.attempts) + 1, last + 1):
        attempt = job.unrecorded_attempt(allocation, ("",) * job.workers, now_s)
        if outcome := told.get(number):
            attempt.outcome = wire.outcome_from_proto(outcome)
            run_s = outcome.run_time.seconds + outcome.run_time.nanos / 1e9
            attempt.start_s -= max(0, min(run_s, now_s - job.submit_s))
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
