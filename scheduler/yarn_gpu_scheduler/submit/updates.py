"""Changes the few keys of an unfinished job that need no restart."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from google.protobuf.field_mask_pb2 import FieldMask

from yarn_gpu.base.units import format_duration, some
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.v1.api_pb2 import UpdateJobRequest
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.config.file import Queue
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model import messages, timing
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job, State
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.submit import sizes
from yarn_gpu_scheduler.submit.eligibility import Eligibility, find_queue
from yarn_gpu_scheduler.submit.queue_times import impose_times, is_about_time
from yarn_gpu_scheduler.submit.setting_changes import record_changes

KEYS = ("time_limit", "priority", "retries", "name", "queue")


class Updates:
    """Checks a caller's right to each change, and then makes it."""

    def __init__(self, engine: Engine, eligibility: Eligibility) -> None:
        self._engine, self._eligibility = engine, eligibility

    async def update(self, request: UpdateJobRequest, caller: Caller) -> Job:
        keys, checked = list(request.update_mask.paths), None
        # The job can change while it is being checked, and then it is checked again.
        while True:
            job, stored = self._engine.job(request.job_id), self._engine.task(request.job_id).spec
            _check_keys(job, keys)
            before = JobSpec.from_proto(stored)
            if before == checked:
                break
            FieldMask(paths=keys).MergeMessage(request.spec, stored, replace_message_field=True)
            checked, spec = before, JobSpec.from_proto(stored)
            await self._eligibility.check_change(caller, job.owner, before, spec)
        queues = self._eligibility.queues
        apply_update(self._engine, queues, job, spec, keys, by_operator=caller.is_operator)
        return self._engine.job(job.id)


def apply_update(
    engine: Engine,
    queues: Mapping[str, Queue],
    job: Job,
    spec: JobSpec,
    keys: Collection[str],
    *,
    by_operator: bool,
) -> None:
    """Give an unfinished job its new `spec`, or refuse and change nothing. `keys` are those set."""
    task, changed = engine.task(job.id), job.copy()
    before = JobSpec.from_proto(task.spec)
    task.spec.CopyFrom(spec.to_proto())
    # A running attempt goes on with the new values.
    record_changes(task, before, task.snapshot_id, len(job.attempts) - bool(job.attempt))
    changed.request = replace(job.request, priority=spec.priority, retries=spec.retries)
    is_moved = spec.queue != job.request.queue
    if is_moved:
        _move(engine, changed, spec)
    if is_moved or "time_limit" in keys:
        _set_times(engine, changed, spec, find_queue(queues, spec.queue))
    if changed.request.time_limit_s != job.request.time_limit_s:
        _check_limit(engine, job, changed)
        if job.allocation and not by_operator:
            _check_others_can_wait(engine, job, changed)
    engine.handle(ev.JobUpdated(job.id, changed.request, changed.status.warnings), task)


def _check_keys(job: Job, keys: Collection[str]) -> None:
    if job.state.ended:
        raise YarnGpuError(
            f"Job {job.id} has ended: {job.state}. To run it again with other settings, give "
            f"them to `{messages.resume_command(job)}`.",
            reason="WRONG_STATE",
        )
    if not keys:
        raise BadInputError(f"Name what to change: {', '.join(KEYS)}.")
    if others := [key[:100] for key in keys if key not in KEYS]:
        raise BadInputError(
            f"An update changes only {', '.join(KEYS)}. To change {some(others)}, "
            f"{messages.stop_and_resume(job, 'KEY=VALUE')}."
        )


def _move(engine: Engine, job: Job, spec: JobSpec) -> None:
    """Size the job for another queue, which may have other nodes."""
    if job.state not in (State.PENDING, State.SUSPENDED):
        raise YarnGpuError(
            f"Job {job.id} is {job.state}, and only a waiting job can change its queue. To move "
            f"it, {messages.stop_and_resume(job, f'queue={spec.queue}')}.",
            reason="WRONG_STATE",
        )
    sized = sizes.size_job(engine, spec, sizes.kept_workers(job, spec, spec), job.request.devices)
    groups = tuple(
        replace(old, size=new.size, ranks_per_worker=new.ranks_per_worker)
        for old, new in zip(job.request.groups, sized.groups, strict=True)
    )
    if groups != job.request.groups:
        job.status.warnings = sized.warnings
    job.request = replace(job.request, queue=spec.queue, groups=groups)


def _set_times(engine: Engine, job: Job, spec: JobSpec, queue: Queue) -> None:
    job.request = replace(
        job.request, time_limit_s=spec.time_limit_s, time_slice_s=spec.time_slice_s
    )
    job.status.warnings = tuple(each for each in job.status.warnings if not is_about_time(each))
    # The job keeps its place, so the time that it has run since it queued is not given back.
    impose_times(job, queue, job.status.used_at_resume_s)
    job.status.warnings += messages.token_warnings(job, engine.settings)


def _check_limit(engine: Engine, job: Job, changed: Job) -> None:
    if job.status.stop == EndReason.TIME_LIMIT:
        raise YarnGpuError(
            f"Job {job.id} has reached its time limit, and is stopping. Once it has ended, run "
            f"`yarn-gpu resume {job.id} --set time_limit=...`.",
            reason="WRONG_STATE",
        )
    running_s = engine.clock.now_s() - job.attempt.start_s if job.attempt else 0
    limit_s, used_s = changed.request.time_limit_s, job.time_used_s + running_s
    if limit_s is not None and limit_s <= used_s:
        raise YarnGpuError(
            f"time_limit: job {job.id} has run for {format_duration(round(used_s))} already, and "
            f"a limit of {format_duration(limit_s)} counts all of that. Give it a longer one, or "
            "cancel it.",
            reason="TIME_LIMIT",
        )


def _check_others_can_wait(engine: Engine, job: Job, changed: Job) -> None:
    """Refuse more time to a job that was let onto its nodes only because it would end in time."""
    now_s = engine.clock.now_s()
    if job.attempt:
        changed.attempts[-1] = attempt = replace(job.attempt)
        timing.move_stop(changed, attempt, engine.settings.token_lifetime_s)
    ends_by_s, cause = timing.ends_by_s(changed, now_s), ""
    if earlier := engine.delayed_job(job, ends_by_s, now_s):
        cause = f"It passed job {earlier.id}, which would then have to wait longer"
    for node in () if job.request.can_save else job.allocations[-1].nodes:
        window = engine.planned_drain(node)
        if window and timing.ends_by_s(job, now_s) <= window.at_s < ends_by_s:
            left = format_duration(max(1, round(window.at_s - now_s)))
            cause = f"Its node {node} will be drained in {left}, and it cannot save and move"
    if cause:
        raise YarnGpuError(
            f"time_limit: job {job.id} cannot run for that long. {cause}. Ask for less, or ask an "
            "operator to make the change.",
            reason="TIME_LIMIT_NOT_ALLOWED",
        )
