"""The table of a job's state changes. No other module assigns a job's state."""

from yarn_gpu_scheduler.core.model.jobs import EndReason, Job, State

_ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)
# The states that can follow each state. A job may also stay in its state with a new reason.
TRANSITIONS = {
    # A job that is not running succeeds only when a restore finds that it had already finished.
    State.PENDING: {State.STARTING, State.SUSPENDED, *_ENDED},
    State.STARTING: {State.RUNNING, State.STOPPING, State.PENDING, State.SUSPENDED, *_ENDED},
    # A running job is STARTING again when it restarts in the same containers.
    State.RUNNING: {State.STARTING, State.STOPPING, State.PENDING, State.SUCCEEDED, State.FAILED},
    State.STOPPING: {State.PENDING, State.SUSPENDED, *_ENDED},
    State.SUSPENDED: {State.PENDING, *_ENDED},
    # An ended job can be resumed.
    State.SUCCEEDED: {State.PENDING},
    State.FAILED: {State.PENDING},
    State.CANCELLED: {State.PENDING},
}


class InvalidTransitionError(Exception):
    """A bug tried to change a job's state in a way that the table does not allow."""


def transition(
    job: Job, state: State, reason: str = "", message: str = "", end_s: float | None = None
) -> None:
    """Moves the job to `state`. The caller gives `end_s` if that state ends the job."""
    status = job.status
    if state != status.state and state not in TRANSITIONS[status.state]:
        raise InvalidTransitionError(f"Job {job.id} cannot go from {status.state} to {state}.")
    status.state, status.reason, status.message, status.end_s = state, str(reason), message, end_s


def finish(job: Job, state: State, reason: EndReason, message: str, now_s: float) -> None:
    transition(job, state, reason, message, now_s)
