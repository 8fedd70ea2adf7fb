"""The sentences that tell users how a start or a stop is going, or why it went wrong."""

import math
from collections.abc import Sequence

from yarn_gpu.base.units import counted, format_duration, format_size
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Gpu, Job, Outcome, State
from yarn_gpu_scheduler.core.model.queries import Wait
from yarn_gpu_scheduler.core.model.settings import Settings

# The journal stores warnings as text, so an update finds the token warning by these words.
TOKENS_END = "Hadoop's delegation tokens end after"


def start_progress(job: Job, allocation: Allocation) -> Wait:
    granted = len(allocation.granted_s)
    if allocation.claim_s is None:
        reason, message = "AWAITING_MASTER", "Its master is starting."
    elif granted < job.workers:
        reason = "AWAITING_CONTAINERS"
        message = f"It has {granted} of {counted(job.workers, 'container')}."
    else:
        return Wait("AWAITING_WORKERS", "Its workers are getting ready.")
    return Wait(reason, f"{message} {allocation.delay}".strip())


def current_cause(job: Job) -> Wait:
    """Returns the job's reason and message, and adds any copy or any wait for the store."""
    allocation = job.allocation
    is_starting = allocation and job.state == State.STARTING and not allocation.outcome
    if allocation and is_starting and allocation.fetching and not allocation.storage_wait:
        return Wait(job.reason, f"{job.message} {allocation.fetching}".strip())
    if not allocation or not allocation.storage_wait or allocation.outcome:
        return Wait(job.reason, job.message)
    waiting = f"It is waiting for storage: {allocation.storage_wait}."
    if job.attempt:
        waiting += " Its files stay on its nodes until they are stored."
    reason = job.reason if job.state == State.STOPPING else "AWAITING_STORAGE"
    return Wait(reason, f"{job.message} {waiting}".strip())


def stopping(job: Job, reason: EndReason, grace_s: float | None) -> str:
    cause = {
        EndReason.PREEMPTED: job.status.stop_message,
        EndReason.DRAINED: job.status.stop_message,
        EndReason.RESIZED: job.status.stop_message,
        EndReason.TOKENS_EXPIRING: "Its Hadoop tokens are near their end, so it moves to new ones.",
        EndReason.CANCELLED: "It was cancelled.",
        EndReason.SUSPENDED: "It is being suspended.",
        EndReason.TIME_LIMIT: "It reached its time limit.",
        EndReason.TIME_SLICE: "Its time slice is over.",
    }[reason]
    return f"{cause} It has {format_duration(round(grace_s))} to save." if grace_s else cause


def start_timed_out(job: Job, allocation: Allocation) -> Outcome:
    timeout = format_duration(round(allocation.deadline_s - allocation.start_s))
    if allocation.claim_s is None:
        return Outcome(EndReason.NOT_GRANTED, f"Its master did not start within {timeout}.")
    whole = len(allocation.granted_s) == job.workers
    return Outcome(
        EndReason.START_FAILED if whole else EndReason.NOT_GRANTED,
        f"Its master on {allocation.master_node} had no whole gang after {timeout}.",
    )


def application_gone(allocation: Allocation, diagnostics: str) -> Outcome:
    if allocation.claim_s is None:
        reason, message = EndReason.START_FAILED, "Its master ended before its first contact."
    else:
        reason = EndReason.MASTER_LOST
        message = f"Its master on {allocation.master_node} ended without a result."
    return Outcome(reason, f"{message} {diagnostics}".strip())


def other_users(resource: str, settings: Settings) -> str:
    """Names who else uses a resource. Our own masters look like others as they start or exit."""
    if settings.master.of(resource):
        return "YARN applications, or masters that are starting or exiting,"
    return "YARN applications"


def smaller_gang(workers: int, asked: int) -> str:
    return (
        f"It starts with {counted(workers, 'worker')}, not the {asked} asked for: no more had "
        "room, and min_workers allows it. It keeps this size unless `resume` sets another."
    )


def warnings(job: Job, workers: int, settings: Settings) -> tuple[str, ...]:
    """Returns the job's own warnings, and those about a gang of `workers`."""
    request, own = job.request, job.status.warnings
    if not request.is_elastic:
        return (*own, smaller_gang(workers, request.workers)) if workers < request.workers else own
    if len(job.worker_counts) == 1 or timing.saves_within(job, settings.max_grace_s):
        return own
    return (
        *own,
        f"It starts with only {counted(job.worker_counts[0], 'worker')}, because it could not give "
        f"more back within the scheduler's max_grace of {format_duration(settings.max_grace_s)}. "
        "Lower checkpoint.grace, or make its saves faster.",
    )


def wrong_gpus(node: str, seen: Sequence[Gpu]) -> str:
    kinds = {
        (gpu.model or "an unknown model")
        + (f" with {format_size(gpu.memory_mib)}" if gpu.memory_mib else "")
        for gpu in seen
    }
    return f"{_wrong_gpus_on(node)}: {', '.join(sorted(kinds))}."


def names_wrong_gpus(message: str, node: str) -> bool:
    """Whether an allocation's message is that of `wrong_gpus` for this node."""
    return _wrong_gpus_on(node) in message


def _wrong_gpus_on(node: str) -> str:
    return f"Node {node} has GPUs that it does not accept"


def missing_gpus(node: str, needed: int, short: int, seen: int, problems: Sequence[str]) -> str:
    return (
        f"A worker on {node} needs {counted(needed, 'GPU')}, but NVML shows {seen} there, "
        f"{needed - short} of them free and fit."
        + "".join(f" {problem}." for problem in problems[:3])
        + " Check the node with nvidia-smi."
    )


def token_warnings(job: Job, settings: Settings) -> tuple[str, ...]:
    lifetime_s = settings.token_lifetime_s
    if job.request.can_save or lifetime_s is None or (job.time_left_s or math.inf) < lifetime_s:
        return ()
    return (
        f"{TOKENS_END} {format_duration(lifetime_s)}, and if this job "
        "runs longer it loses HDFS. Give it a shorter `time_limit`, or a `checkpoint`, with which "
        "it saves and goes on with new ones.",
    )


def resume_command(job: Job) -> str:
    """Returns a command that a suspended or ended job accepts."""
    command = f"yarn-gpu resume {job.id}"
    if job.state == State.SUCCEEDED and not job.status.checkpoint:
        command += " --from-start"
    if job.reason == EndReason.TIME_LIMIT and job.state.ended:
        command += " --set time_limit=..."
    return command


def stop_and_resume(job: Job, setting: str) -> str:
    """Says how to give an unfinished job a `setting` that takes a restart."""
    resume = f"run `{resume_command(job)} --set {setting}`"
    if job.state == State.SUSPENDED:
        return resume
    if job.allocation and not job.request.can_save:
        return f"cancel it, which loses its work, and then {resume}"
    return f"suspend it, and then {resume}"
