"""Falling back: a job that fails right after a resume tries the previous checkpoint once."""

from dataclasses import replace

from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Job
from yarn_gpu_scheduler.core.model.training import Checkpoint, Choice, Fallback

# CHECKPOINT_FAILED is left out: ranks that ran to their end have loaded their checkpoint.
_FAILURES = (EndReason.RANK_FAILED, EndReason.LAUNCH_FAILED, EndReason.OUT_OF_MEMORY)


def is_trying(job: Job) -> bool:
    return job.status.fallback is not None and job.status.fallback.skipped is not None


def target(job: Job, attempt: Attempt, reason: EndReason) -> Checkpoint | None:
    """Returns the checkpoint to try after this end, or None if the job should not fall back."""
    older = attempt.fallback
    if older is None or reason not in _FAILURES or is_trying(job):
        return None
    choice = job.status.choice
    if choice and choice.by_owner and choice.checkpoint == attempt.resumed_from:
        return None
    # Without this check, a job that spoils every save would fall back for ever at no cost.
    if job.status.fallback and job.status.fallback.tried == older.name:
        return None
    return older


def begin(job: Job, attempt: Attempt, older: Checkpoint) -> str:
    """Makes the job fall back to `older`, and returns a sentence for its message."""
    failed = f"Attempt {attempt.number} failed right after it resumed from {attempt.resumed_from}"
    job.status.fallback = Fallback(older.name, job.status.checkpoint)
    _choose(job, older, f"{failed}, so the job falls back to {older.name}. That spends no retry.")
    return (
        f"It failed right after it resumed from {attempt.resumed_from}, so it falls back to "
        f"{older.name} and spends no retry."
    )


def give_up(job: Job) -> str:
    """Returns the job to its newest checkpoint, because it failed from the older one too.

    Returns a sentence for its message, or "" if the job was not trying an older checkpoint.
    """
    if not (job.status.fallback and (newest := job.status.fallback.skipped)):
        return ""
    said = f"It failed from the older checkpoint {job.status.fallback.tried} too, so it returns to "
    said += f"{newest.name}."
    conclude(job)
    _choose(job, newest, said)
    return said


def conclude(job: Job) -> None:
    """Ends the trial of the older checkpoint."""
    if job.status.fallback:
        job.status.fallback = replace(job.status.fallback, skipped=None)


def _choose(job: Job, checkpoint: Checkpoint, note: str) -> None:
    job.status.choice = Choice(checkpoint.name, len(job.attempts), note=note)
    # The highest step is reset, so that the steps that the job repeats count as progress.
    job.status.checkpoint, job.retry.highest_step = checkpoint, -1
