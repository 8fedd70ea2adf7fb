"""Copies what a master reports of its training into the job and its running attempt."""

from dataclasses import replace

from yarn_gpu_scheduler.core.model.jobs import Attempt, Job
from yarn_gpu_scheduler.core.model.training import Training


def record_training(job: Job, attempt: Attempt, training: Training, now_s: float) -> bool:
    """Returns whether the job has to be saved.

    Progress alone is not worth a write, because the master reports it every second.
    """
    before, usable_before = replace(attempt), job.status.usable_workers
    attempt.resumed_from, attempt.warnings = training.resumed_from, training.warnings
    attempt.save_answered, attempt.save_error = training.save_answered, training.save_error
    attempt.fallback, attempt.wrote_state = training.fallback, training.wrote_state
    attempt.first_step, attempt.repeats_steps = training.first_step, training.repeats_steps
    if training.progress:
        job.status.progress = training.progress.after(job.status.progress)
    if training.usable_workers and job.request.is_elastic:
        # Reports only narrow the sizes, or a script could restart for ever at no cost.
        usable = tuple(sorted(n for n in {*training.usable_workers} if n in job.worker_counts))
        job.status.usable_workers = usable or usable_before
    job.status.kept_files = training.kept_files or job.status.kept_files
    job.status.save_s = training.save_s or job.status.save_s
    job.status.checkpoint = checkpoint = training.checkpoint or job.status.checkpoint
    if checkpoint and checkpoint.attempt == attempt.number and checkpoint.name != attempt.saved:
        attempt.saved, attempt.saved_s = checkpoint.name, now_s
    return attempt != before or job.status.usable_workers != usable_before
