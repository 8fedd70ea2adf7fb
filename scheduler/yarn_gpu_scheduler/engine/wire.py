"""Converts between the core's classes and the protocol's messages."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from yarn_gpu.storage.metrics.limits import MAX_METRICS
from yarn_gpu.v1 import checkpoint_pb2, gang_pb2
from yarn_gpu.v1 import job_pb2 as pb
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model import messages, timing
from yarn_gpu_scheduler.core.model.gangs import Slot
from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Gpu, Job, Outcome, RankFailure
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.model.training import Checkpoint, Choice, KeptFiles, Progress, Training
from yarn_gpu_scheduler.state.clock import Clock

# A master runs as the job's user, so what it reports is cut to size before it is stored.
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_NAME_CHARACTERS = 255
_MAX_LAST_LINES = 20
_MAX_GPUS = 256
_MAX_WARNINGS = 5
_LATEST_S = 10**10


def job_to_proto(job: Job, task: Task, clock: Clock, settings: Settings) -> pb.Job:
    now_s = clock.now_s()
    reason, said = messages.current_cause(job)
    groups = groups_to_proto(job)
    message = pb.Job(
        id=job.id,
        owner=job.owner,
        spec=task.spec,
        state=pb.JobState.Value(f"JOB_STATE_{job.state}"),
        reason=reason,
        message=said,
        warnings=messages.warnings(job, job.workers, settings),
        workers=sum(group.workers for group in groups),
        worker_resources=groups[0].resources,
        ranks_per_worker=groups[0].ranks_per_worker,
        groups=groups,
        folder=task.folder,
        submit_time=_wall_time(clock, job.submit_s),
        end_time=_wall_time(clock, job.status.end_s),
        attempts=(_attempt_to_proto(attempt, clock) for attempt in job.attempts),
        checkpoint=checkpoint_to_proto(job.status.checkpoint) if job.status.checkpoint else None,
        unsaved=duration(timing.unsaved_s(job, now_s)) if job.attempt else None,
        save_time=duration(job.status.save_s) if job.status.save_s else None,
        grace=duration(timing.grace_s(job)) if job.request.can_save else None,
        sweep_id=job.sweep.id if job.sweep else "",
        changes=task.changes,
        time_limit=duration(job.request.time_limit_s) if job.request.time_limit_s else None,
    )
    if job.status.kept_files:
        message.kept_files.CopyFrom(checkpoint_pb2.KeptFiles(**asdict(job.status.kept_files)))
    if progress := job.status.progress:
        given = checkpoint_pb2.Progress(step=progress.step, total_steps=progress.total_steps)
        message.progress.CopyFrom(given)
        message.progress.metrics.update(_metrics_to_proto(progress.metrics))
        if progress.time_left_s is not None and job.attempt:
            message.progress.time_left.FromSeconds(progress.time_left_s)
    for allocation in job.allocations:
        outcome = allocation.outcome
        message.allocations.add(
            number=allocation.number,
            application_id=allocation.application_id,
            nodes=allocation.nodes,
            start_time=_wall_time(clock, allocation.start_s),
            end_time=_wall_time(clock, allocation.end_s),
            end_reason=reason_to_proto(outcome.reason if outcome else None),
            message=outcome.message if outcome else allocation.delay,
        )
    return message


def groups_to_proto(job: Job) -> list[pb.WorkerGroup]:
    workers = job.workers
    if job.state.ended and job.attempts and job.request.is_elastic:
        workers = len(job.attempts[-1].slots)
    return [
        pb.WorkerGroup(
            role=group.role,
            # A job's sole group may run with fewer workers than it asks for.
            workers=min(group.workers, workers),
            resources=resources_to_proto(group.size),
            ranks_per_worker=group.ranks_per_worker,
            helper=group.helper,
        )
        for group in job.request.groups
    ]


def _attempt_to_proto(attempt: Attempt, clock: Clock) -> pb.Attempt:
    until_s = clock.now_s() if attempt.end_s is None else attempt.end_s
    outcome = attempt.outcome
    message = pb.Attempt(
        number=attempt.number,
        allocation=attempt.allocation,
        workers=workers_to_proto(attempt),
        start_time=_wall_time(clock, attempt.start_s),
        end_time=_wall_time(clock, attempt.end_s),
        end_reason=reason_to_proto(outcome.reason if outcome else None),
        message=outcome.message if outcome else "",
        run_time=duration(until_s - attempt.start_s),
        resumed_from=attempt.resumed_from,
        saved=attempt.saved,
        warnings=attempt.warnings,
        ranks_per_worker=attempt.slots[0].ranks,
    )
    if outcome and (failure := outcome.failure):
        message.failure.CopyFrom(pb.RankFailure(**asdict(failure)))
    return message


def role_index(slots: Sequence[Slot], worker: int) -> int:
    """Return the worker's number among those of its role, whose slots are adjacent."""
    role = slots[worker].role
    return worker - bisect_left(slots, True, hi=worker, key=lambda slot: slot.role == role)


def workers_to_proto(attempt: Attempt) -> list[pb.Worker]:
    return [
        pb.Worker(
            index=index,
            node=slot.node,
            role=slot.role,
            role_index=role_index(attempt.slots, index),
            helper=slot.helper,
            first_rank=slot.first_rank,
            ranks=slot.ranks,
            gpus=[
                pb.Gpu(uuid=g.uuid, model=g.model, simulated=g.simulated, memory_mib=g.memory_mib)
                for g in gpus
            ],
        )
        for index, (slot, gpus) in enumerate(zip(attempt.slots, attempt.gpus, strict=True))
    ]


def slots_to_proto(slots: Iterable[Slot]) -> list[gang_pb2.Slot]:
    role_starts: dict[str, int] = {}
    return [
        gang_pb2.Slot(
            role=slot.role,
            node=slot.node,
            resources=resources_to_proto(slot.size),
            ranks=slot.ranks,
            first_rank=slot.first_rank,
            helper=slot.helper,
            first_role_rank=slot.first_rank - role_starts.setdefault(slot.role, slot.first_rank),
        )
        for slot in slots
    ]


def checkpoint_to_proto(checkpoint: Checkpoint) -> checkpoint_pb2.Checkpoint:
    return checkpoint_pb2.Checkpoint(
        name=checkpoint.name,
        step=checkpoint.step,
        attempt=checkpoint.attempt,
        place=checkpoint.place,
        size_bytes=checkpoint.size_bytes,
        create_time=timestamp(checkpoint.create_s),
        metrics=_metrics_to_proto(checkpoint.metrics),
        sha256=checkpoint.sha256,
    )


def _metrics_to_proto(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def reason_to_proto(reason: EndReason | None) -> pb.EndReason.ValueType:
    return pb.EndReason.Value(f"END_REASON_{reason or 'UNSPECIFIED'}")


def _wall_time(clock: Clock, at_s: float | None) -> Timestamp | None:
    return None if at_s is None else timestamp(clock.to_wall_s(at_s))


def timestamp(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    return Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1e6) * 1000)


def duration(seconds: float) -> Duration:
    seconds = max(0.0, seconds)
    return Duration(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))


def seconds(reported: Duration) -> float:
    """Convert a duration from a master, which may be negative or too long for a timedelta."""
    return max(0, reported.seconds + reported.nanos / 1e9)


def bounded_use(reported: pb.GpuUse) -> pb.GpuUse:
    """Cut a master's GPU reading to size. It appears in lists of all jobs, and must fit JSON."""
    use = pb.GpuUse()
    use.CopyFrom(reported)
    use.DiscardUnknownFields()
    if use.HasField("idle_for"):
        use.idle_for.CopyFrom(duration(min(use.idle_for.seconds, _LATEST_S)))
    return use


def resources_to_proto(resources: Resources) -> pb.Resources:
    return pb.Resources(**resources._asdict())


def gpus_from_proto(visible: Iterable[gang_pb2.VisibleGpu]) -> tuple[Gpu, ...]:
    cut = _MAX_NAME_CHARACTERS
    return tuple(
        Gpu(
            each.gpu.uuid[:cut],
            each.gpu.model[:cut],
            each.gpu.simulated,
            each.gpu.memory_mib,
            tuple(each.distances[:_MAX_GPUS]),
            each.defect[:cut],
            each.occupied[:cut],
        )
        for each in visible
    )[:_MAX_GPUS]


def reason_from_proto(number: int) -> EndReason | None:
    if not number:
        return None
    return next((reason for reason in EndReason if reason_to_proto(reason) == number), None)


def training_from_proto(message: gang_pb2.Training) -> Training:
    progress = None
    kept = message.kept_files
    if message.HasField("progress"):
        total = message.progress.total_steps if message.progress.HasField("total_steps") else None
        left_s = min(max(0, message.progress.time_left.seconds), _LATEST_S) or None
        metrics = _metrics(message.progress.metrics)
        progress = Progress(message.progress.step, total, metrics, left_s)
    return Training(
        progress,
        checkpoint_from_proto(message.checkpoint),
        message.resumed_from[:_MAX_NAME_CHARACTERS],
        min(seconds(message.save_time), _LATEST_S) or None,
        tuple(text[:_MAX_MESSAGE_CHARACTERS] for text in message.warnings[-_MAX_WARNINGS:]),
        message.save_answered,
        message.save_error[:_MAX_MESSAGE_CHARACTERS],
        checkpoint_from_proto(message.fallback),
        message.wrote_state,
        message.first_step,
        message.repeats_steps,
        KeptFiles(kept.count, kept.size_bytes, kept.unstored_bytes) if kept.count else None,
        tuple(message.usable_workers),
    )


def checkpoint_from_proto(saved: checkpoint_pb2.Checkpoint) -> Checkpoint | None:
    if not saved.name:
        return None
    return Checkpoint(
        saved.name[:_MAX_NAME_CHARACTERS],
        saved.place[:_MAX_MESSAGE_CHARACTERS],
        saved.step if saved.HasField("step") else None,
        saved.attempt,
        saved.size_bytes,
        saved.sha256[:64],
        min(max(0, saved.create_time.seconds), _LATEST_S),
        _metrics(saved.metrics),
    )


def choice_to_proto(choice: Choice) -> gang_pb2.CheckpointChoice:
    return gang_pb2.CheckpointChoice(
        checkpoint=choice.checkpoint, after_attempt=choice.after_attempt, note=choice.note
    )


def _metrics(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {
        name[:_MAX_NAME_CHARACTERS]: metrics[name] if math.isfinite(metrics[name]) else None
        for name in sorted(metrics)[:MAX_METRICS]
    }


def outcome_from_proto(message: gang_pb2.Outcome) -> Outcome:
    failure = None
    if message.HasField("failure"):
        given = message.failure
        failure = RankFailure(
            given.rank,
            given.host[:_MAX_NAME_CHARACTERS],
            given.exit_code if given.HasField("exit_code") else None,
            given.signal[:_MAX_NAME_CHARACTERS] or None,
            tuple(line[:_MAX_MESSAGE_CHARACTERS] for line in given.last_lines[-_MAX_LAST_LINES:]),
        )
    return Outcome(
        reason_from_proto(message.reason) or EndReason.MASTER_LOST,
        message.message[:_MAX_MESSAGE_CHARACTERS],
        failure,
        message.exits_confirmed,
        attempt=message.attempt,
        worker=message.worker if message.HasField("worker") else None,
        storage_wait_s=min(message.storage_wait_s, _LATEST_S) if message.storage_wait_s > 0 else 0,
    )
