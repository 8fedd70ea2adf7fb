"""What keeps a waiting job out of the queue: its `after`, its sweep's cap, or a restore."""

from collections.abc import Iterable

from yarn_gpu.base.units import counted
from yarn_gpu.protocol.references import is_sweep_id
from yarn_gpu_scheduler.core.model.jobs import Condition, Job, State
from yarn_gpu_scheduler.core.model.queries import Wait
from yarn_gpu_scheduler.core.model.settings import Settings

# A job that takes files from a sweep's best job waits for this, so one bad trial does not stop it.
ANY_SUCCEEDED = "any succeeded"
ENDINGS = {
    "succeeded": "succeed",
    "failed": "fail",
    ANY_SUCCEEDED: "end with a job that succeeds",
    "ended": "end",
}
# These endings need only one job of a sweep to end in this state.
_ONE_IS_ENOUGH = {"failed": State.FAILED, ANY_SUCCEEDED: State.SUCCEEDED}
_PAST = {State.SUCCEEDED: "succeeded", State.FAILED: "failed", State.CANCELLED: "was cancelled"}
_CONDITIONS_NAMED = 5
# This ending marks a condition that waits for a copy of its target's checkpoint, which `submit
# --from` asks for. No job's end meets it. `submit/checkpoint_copy.py` removes the condition once it
# has made the copy.
COPIED = "copied"
COPYING_CHECKPOINT = "COPYING_CHECKPOINT"
RESTORED = "RESTORED"


def hold_on(job: Job, settings: Settings) -> Wait | None:
    """Returns what keeps the job out of the queue, if anything does."""
    if job.status.restored:
        message = "The scheduler was restored, and is checking what the job did since the backup."
        return Wait(RESTORED, job.message if job.reason == RESTORED else message)
    if settings.limits(job.request.queue).removed:
        return Wait(
            "QUEUE_REMOVED",
            f"Queue {job.request.queue} has been removed. To move the job, run "
            f"`yarn-gpu update {job.id} --set queue=NAME`.",
        )
    return _gate_of(job) if job.status.gated else None


def awaited_ends(job: Job) -> tuple[Condition, ...]:
    """Returns the conditions of the job's `after` that have yet to be met."""
    return tuple(condition for condition in job.status.after if condition.ending != COPIED)


def awaited_copy(job: Job) -> str:
    """Returns the id of the job or sweep whose checkpoint this job still needs, or ""."""
    return next((each.target for each in job.status.after if each.ending == COPIED), "")


def _gate_of(job: Job) -> Wait:
    ends = awaited_ends(job)
    if job.status.after and not ends:
        source = awaited_copy(job)
        source = f"the best job of {source}" if is_sweep_id(source) else f"job {source}"
        message = f"It waits for its copy of the checkpoint of {source}."
        if job.reason == COPYING_CHECKPOINT:
            message += f" {job.message}"
        return Wait(COPYING_CHECKPOINT, message)
    if ends or not job.sweep:
        named = " and ".join(map(_awaited, ends[:_CONDITIONS_NAMED]))
        if len(ends) > _CONDITIONS_NAMED:
            named += f", and for {len(ends) - _CONDITIONS_NAMED} more"
        return Wait("AFTER", f"It waits for {named}.")
    max_running = counted(job.sweep.max_running or 0, "job")
    return Wait("SWEEP_CAP", f"Its sweep runs at most {max_running} at once, and others go first.")


def unmet(condition: Condition, job: Job) -> str:
    """Says why a condition can no longer be met.

    `job` is the condition's target, or the job that decided it if the target is a sweep.
    """
    cause = f"job {job.id} {_PAST[job.state]}"
    if job.id == condition.target:
        cause = f"that job {_PAST[job.state]}"
    elif state := _ONE_IS_ENOUGH.get(condition.ending):
        cause = f"all of its jobs ended and none {_PAST[state]}"
    return f"It was to wait for {_awaited(condition)}, but {cause}."


def _awaited(condition: Condition) -> str:
    kind = "" if is_sweep_id(condition.target) else "job "
    return f"{kind}{condition.target} to {ENDINGS[condition.ending]}"


def judge(condition: Condition, ended: Iterable[Job], *, all_ended: bool) -> Condition | str | None:
    """Checks a condition against the jobs of its target that have ended.

    Returns None if the condition is met, a sentence if it can no longer be met, and otherwise the
    condition that is left to wait for.
    """
    job = None
    for job in ended:
        if condition.ending == "succeeded" and job.state != State.SUCCEEDED:
            return unmet(condition, job)
        if job.state == _ONE_IS_ENOUGH.get(condition.ending):
            # Only the end is left to wait for, and this job can be forgotten.
            condition = Condition(condition.target, "ended")
    if not all_ended:
        return condition
    return unmet(condition, job) if job and condition.ending in _ONE_IS_ENOUGH else None
