"""Decides what becomes of a job when an attempt or an allocation has ended."""

import math
from dataclasses import replace

from yarn_gpu.base.units import format_duration
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Job, Outcome, RetryState, State
from yarn_gpu_scheduler.core.model.training import Checkpoint
from yarn_gpu_scheduler.core.model.transitions import finish, transition
from yarn_gpu_scheduler.core.policies import fallback

# These failures are the job's own. Every other is the cluster's, and spends no retry.
OWN_FAULTS = (
    EndReason.RANK_FAILED,
    EndReason.LAUNCH_FAILED,
    EndReason.OUT_OF_MEMORY,
    EndReason.CHECKPOINT_FAILED,
    EndReason.FILES_NOT_STORED,
)
MAX_IDLE_SLICES = 3
MAX_INFRA_FAILURES = 5
_MAX_BACKOFF_S = 600
# This limit lets a job start within about a minute of its store having room again.
_MAX_STORAGE_DOUBLINGS = 5
# A run that saves, or lasts this long, shows that earlier failures were not a crash loop.
_HEALTHY_RUN_S = 3600
# A master times an attempt by its own clock.
_CLOCK_SLACK_S = 1


def on_attempt_end(job: Job, outcome: Outcome, attempt: Attempt | None, now_s: float) -> None:
    """Moves the job to its next state: it ends, is suspended, or queues again.

    `attempt` is the attempt that has just ended, or None if the ranks never started.
    """
    stop = job.status.stop
    job.status.stop = job.status.stop_grace_s = job.status.stop_deadline_s = None
    if stop not in (EndReason.PREEMPTED, EndReason.DRAINED, EndReason.RESIZED):
        job.status.stop_message, job.status.displaced_s = "", None
    slice_stop_s = job.status.slice_stop_s if timing.slice_has_room(job, now_s) else now_s
    job.status.slice_stop_s = None
    older = _fallback_target(job, attempt, outcome.reason, now_s) if attempt else None
    advanced = _record_progress(job, attempt, outcome, now_s)
    stopped_early = bool(attempt and _missed_new_limit(attempt, outcome))
    if outcome.reason == EndReason.COMPLETED:
        finish(job, State.SUCCEEDED, outcome.reason, outcome.message, now_s)
    elif stop == EndReason.CANCELLED:
        finish(job, State.CANCELLED, stop, "It was cancelled.", now_s)
    elif (outcome.reason == EndReason.TIME_LIMIT and not stopped_early) or job.time_left_s == 0:
        message = f"It reached its time limit of {format_duration(job.request.time_limit_s or 0)}."
        finish(job, State.FAILED, EndReason.TIME_LIMIT, message + _resume_point(job), now_s)
    elif stop == EndReason.SUSPENDED:
        message = f"It is suspended until `yarn-gpu resume {job.id}`.{_resume_point(job)}"
        transition(job, State.SUSPENDED, stop, message)
    elif stopped_early:
        message = "Its master stopped it at the old time limit, so it goes on in a new attempt."
        transition(job, State.PENDING, outcome.reason, message)
    elif outcome.reason == EndReason.TIME_SLICE:
        _end_slice(job, attempt, advanced, now_s)
    elif stop in (EndReason.PREEMPTED, EndReason.DRAINED):
        transition(job, State.PENDING, stop, job.status.stop_message)
    elif stop == EndReason.RESIZED and slice_stop_s == now_s:
        _end_slice(job, attempt, advanced, now_s)
    elif stop == EndReason.RESIZED or _met_unusable_size(job, attempt, outcome):
        transition(
            job, State.PENDING, EndReason.RESIZED, job.status.stop_message or outcome.message
        )
        # The time slice goes on, or a job that changes its size often would never end one.
        job.status.slice_stop_s = slice_stop_s
    elif outcome.reason == EndReason.TOKENS_EXPIRING:
        requeue_s = job.status.requeue_s
        _end_slice(job, attempt, advanced, now_s)
        if job.state == State.PENDING and slice_stop_s != now_s:
            # The job's time slice is not over, so the job keeps its position and its slice.
            transition(job, State.PENDING, outcome.reason, "It moves to new Hadoop tokens.")
            job.status.requeue_s, job.status.slice_stop_s = requeue_s, slice_stop_s
    elif job.allocations and job.allocations[-1].misplaced:
        transition(job, State.PENDING, outcome.reason, outcome.message)
    elif outcome.reason == EndReason.NOT_GRANTED:
        job.retry.ungranted_placements += 1
        doublings = min(job.retry.ungranted_placements - 1, 6)
        job.retry.no_preemption_until_s = now_s + _MAX_BACKOFF_S * 2**doublings
        _back_off(job, outcome, "It keeps its place", 5, job.retry.ungranted_placements, now_s)
    elif attempt is None and _met_outage(job, outcome, now_s):
        _wait_for_storage(job, outcome, now_s)
    elif attempt and older:
        message = f"{outcome.message} {fallback.begin(job, attempt, older)}"
        transition(job, State.PENDING, outcome.reason, message)
    elif outcome.reason in OWN_FAULTS:
        _retry_or_fail(job, outcome, now_s)
    elif job.retry.infra_failures >= MAX_INFRA_FAILURES:
        count = MAX_INFRA_FAILURES + 1
        message = f"{outcome.message} That makes {count} such faults with no progress."
        finish(job, State.FAILED, outcome.reason, message, now_s)
    elif not job.retry.infra_failures:
        # A backoff would hand the job's GPUs to later jobs, for a fault that was not its own.
        message = f"{outcome.message} {_charge(job, outcome)} and tries again."
        transition(job, State.PENDING, outcome.reason, message)
    else:
        plan = _charge(job, outcome)
        _back_off(job, outcome, plan, 2, job.retry.infra_failures, now_s)


def _missed_new_limit(attempt: Attempt, outcome: Outcome) -> bool:
    """Whether the master stopped the attempt at a time limit that had been raised."""
    is_early = (attempt.end_s or 0) < (attempt.stop_at_s or math.inf) - _CLOCK_SLACK_S
    return outcome.reason == EndReason.TIME_LIMIT and attempt.stop_postponed and is_early


def _met_unusable_size(job: Job, attempt: Attempt | None, outcome: Outcome) -> bool:
    """Whether the script ended because it cannot keep its global batch at this size."""
    if outcome.reason != EndReason.RESIZED or not attempt:
        return False
    return len(attempt.slots) not in job.worker_counts


def _met_outage(job: Job, outcome: Outcome, now_s: float) -> bool:
    """Whether the start failed because the store was unavailable, which costs the job nothing.

    A gang that held its containers for the whole storage timeout counts as a fault instead.
    """
    if outcome.reason != EndReason.STORAGE_LOST:
        return False
    last = job.allocations[-1]
    return not 0 < last.storage_allowance_s <= now_s - last.start_s


def _wait_for_storage(job: Job, outcome: Outcome, now_s: float) -> None:
    """Backs off without counting a failure. No rank has run, so no work is lost."""
    recent = [each.outcome.reason for each in job.allocations if each.outcome]
    count = min(recent.count(EndReason.STORAGE_LOST), _MAX_STORAGE_DOUBLINGS + 1)
    _back_off(job, outcome, "It keeps its place", 2, count, now_s)


def _retry_or_fail(job: Job, outcome: Outcome, now_s: float) -> None:
    if returns := fallback.give_up(job):
        outcome = replace(outcome, message=f"{outcome.message} {returns}")
    if job.retry.retries_spent >= job.request.retries:
        finish(job, State.FAILED, outcome.reason, outcome.message, now_s)
    else:
        plan = _charge(job, outcome)
        _back_off(job, outcome, plan, 1, job.retry.retries_spent, now_s)


def changes_checkpoint(job: Job, attempt: Attempt, reason: EndReason, now_s: float) -> bool:
    """Whether this end makes the job fall back, or return to its newest checkpoint.

    That takes a new allocation, because a master learns of the choice only when it claims one.
    """
    if fallback.is_trying(job):
        return reason in OWN_FAULTS and not _passed_trial(attempt, reason, now_s)
    return _fallback_target(job, attempt, reason, now_s) is not None


def _fallback_target(
    job: Job, attempt: Attempt, reason: EndReason, now_s: float
) -> Checkpoint | None:
    return None if _ran_long(attempt, now_s) else fallback.target(job, attempt, reason)


def _passed_trial(attempt: Attempt, reason: EndReason, now_s: float) -> bool:
    """Whether an attempt has saved work that a return to the skipped checkpoint would lose.

    A failing script leaves new logs too, but a healthy one may keep all its progress in a log.
    """
    healthy = reason not in OWN_FAULTS or _ran_long(attempt, now_s)
    return attempt.wrote_state or (bool(attempt.saved) and healthy)


def _ran_long(attempt: Attempt, now_s: float) -> bool:
    """Whether the attempt ran long enough to count as healthy, up to its real end."""
    return (attempt.end_s or now_s) - attempt.start_s >= _HEALTHY_RUN_S


def went_well(job: Job, attempt: Attempt, now_s: float) -> bool:
    """Whether the attempt saved something new, or ran long enough to count as healthy."""
    return saved_anew(job, attempt) or now_s - attempt.start_s >= _HEALTHY_RUN_S


def may_restart(job: Job, reason: EndReason, now_s: float) -> bool:
    """Whether the job would restart in the same containers if its attempt ended for `reason`."""
    attempt, allocation = job.attempt, job.allocation
    if not attempt or not allocation or job.status.stop or not timing.slice_has_room(job, now_s):
        return False
    if attempt.stop_at_s is not None and now_s >= attempt.stop_at_s:
        return False
    # A job in a crash loop backs off, and holds no GPUs meanwhile.
    if allocation.ended_attempt and not went_well(job, attempt, now_s):
        return False
    if reason == EndReason.STALLED:
        return saved_anew(job, attempt) or job.retry.infra_failures < MAX_INFRA_FAILURES
    return reason == EndReason.RANK_FAILED and job.retry.retries_spent < job.request.retries


def restart(job: Job, outcome: Outcome, attempt: Attempt, now_s: float) -> None:
    _record_progress(job, attempt, outcome, now_s)
    message = f"{outcome.message} {_charge(job, outcome)} and starts again in the same containers."
    transition(job, State.STARTING, outcome.reason, message)


def _charge(job: Job, outcome: Outcome) -> str:
    """Counts the failure against the job or the cluster, and returns a clause that says so."""
    if outcome.reason in OWN_FAULTS:
        job.retry.retries_spent += 1
        return f"It spends retry {job.retry.retries_spent} of {job.request.retries}"
    job.retry.infra_failures += 1
    return "It spends no retry"


def saved_anew(job: Job, attempt: Attempt) -> bool:
    """Whether the attempt saved progress that no earlier attempt had saved."""
    step = job.status.checkpoint.step if job.status.checkpoint else None
    if step is None:
        return bool(attempt.saved) and not attempt.repeats_steps
    return bool(attempt.saved) and step > job.retry.highest_step


def _record_progress(job: Job, attempt: Attempt | None, outcome: Outcome, now_s: float) -> bool:
    """Resets the counters that the attempt's progress clears. Returns True if it saved anew."""
    if attempt is None:
        return False
    attempt.fallback = None
    if attempt.saved:
        job.status.choice = None
    if _passed_trial(attempt, outcome.reason, now_s):
        fallback.conclude(job)
    # A script can cause these at the same point of every attempt, however late that is.
    may_recur = outcome.reason == EndReason.STALLED or (
        outcome.reason == EndReason.NODE_LOST and outcome.failure is not None
    )
    if saved_anew(job, attempt) if may_recur else went_well(job, attempt, now_s):
        job.retry.infra_failures = 0
    if not saved_anew(job, attempt):
        return False
    job.retry.idle_slices = 0
    if job.status.checkpoint and job.status.checkpoint.step is not None:
        job.retry.highest_step = job.status.checkpoint.step
    return True


def starts_over(job: Job, attempt: Attempt) -> bool:
    """Whether a full time slice began at the same step as the last, and did the same work again."""
    return attempt.repeats_steps and attempt.first_step == job.retry.slice_first_step


def slice_ended_well(job: Job, attempt: Attempt, outcome: Outcome, now_s: float) -> bool:
    """Whether the attempt ran for its whole time slice, and saved something new."""
    over = outcome.reason == EndReason.TIME_SLICE and now_s >= (attempt.stop_at_s or 0)
    return over and saved_anew(job, attempt) and not starts_over(job, attempt)


def begin_next_slice(job: Job, outcome: Outcome, attempt: Attempt, now_s: float) -> None:
    """Ends the time slice as usual, and starts the next in the same containers."""
    on_attempt_end(job, outcome, attempt, now_s)
    message = "Its time slice is over and no job waits, so it goes on in the same containers."
    transition(job, State.STARTING, job.reason, message)


def _end_slice(job: Job, attempt: Attempt | None, advanced: bool, now_s: float) -> None:
    if not advanced:
        job.retry.idle_slices += 1
    is_stuck = job.retry.idle_slices >= MAX_IDLE_SLICES
    if attempt and (starts_over(job, attempt) or (is_stuck and attempt.repeats_steps)):
        message = (
            f"It starts over in every time slice: attempt {attempt.number} was given checkpoint "
            f"{attempt.resumed_from}, but took the same steps again from step "
            f"{attempt.first_step} on. Have the script load what it saved, and save at least once "
            "in a slice. Its furthest checkpoint is kept: `yarn-gpu checkpoints "
            f"{job.id}` lists it, and `yarn-gpu resume {job.id}:CHECKPOINT --update-code` goes on."
        )
        finish(job, State.FAILED, EndReason.NO_PROGRESS, message, now_s)
    elif is_stuck:
        message = (
            f"It saved nothing new in {MAX_IDLE_SLICES} time slices in a row. Check that it saves "
            "and resumes, and that a slice is longer than its start-up."
        )
        finish(job, State.FAILED, EndReason.NO_PROGRESS, message, now_s)
    else:
        transition(job, State.PENDING, EndReason.TIME_SLICE, "Its time slice is over.")
        job.status.requeue_s = now_s
        job.retry.slice_first_step = attempt.first_step if attempt else 0


def _resume_point(job: Job) -> str:
    return f" Its last checkpoint is {job.status.checkpoint.name}." if job.status.checkpoint else ""


def requeue(job: Job, now_s: float) -> None:
    """Puts a resumed job at the back of the queue, with its counters reset."""
    transition(job, State.PENDING)
    job.status.requeue_s, job.status.stop_message, job.status.displaced_s = now_s, "", None
    job.retry, job.status.used_at_resume_s = RetryState(), job.time_used_s
    if not fallback.is_trying(job):
        job.status.fallback = None


def _back_off(
    job: Job, outcome: Outcome, plan: str, first_s: float, count: int, now_s: float
) -> None:
    wait_s = min(_MAX_BACKOFF_S, first_s * 2 ** min(count - 1, 16))
    if count > 1:
        # A job that keeps failing would otherwise stop the same victims at every try.
        until_s = now_s + _MAX_BACKOFF_S
        job.retry.no_preemption_until_s = max(job.retry.no_preemption_until_s, until_s)
    job.retry.not_before_s = now_s + wait_s
    message = f"{outcome.message} {plan} and tries again after {format_duration(wait_s)}."
    transition(job, State.PENDING, outcome.reason, message)
