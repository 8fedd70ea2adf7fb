"""Turns a master's reports into the core's events, and the core's state into the master's order."""

import math
from collections.abc import Iterator
from dataclasses import replace

from yarn_gpu.v1 import gang_pb2
from yarn_gpu.v1.master_pb2 import AllocationOrder, AllocationReport
from yarn_gpu_scheduler.backends.described import with_described_model
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, Outcome
from yarn_gpu_scheduler.core.policies import retry_policy
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Engine

_MAX_CAUSE_CHARACTERS = 500


def events_of_report(
    engine: Engine, name: ev.AllocationId, report: AllocationReport
) -> Iterator[ev.Event]:
    """Yield a report's events. Handle each before taking the next, which depends on the result."""
    if (live := engine.live(name)) and len(live[1].granted_s) < live[0].workers:
        yield ev.WorkersGranted(name, tuple(report.granted))
    if report.HasField("outcome"):
        attempt = live[0].attempt if live else None
        late = bool(attempt and attempt.unproven_s)
        yield from events_of_outcome(name, report.outcome, late=late)
        return
    if (
        (live := engine.live(name))
        and live[0].status.restored
        and report.attempt > len(live[0].attempts)
    ):
        gpus = tuple(use.uuid[:255] for use in report.gpu_use)
        earlier = _with_run_time(report.earlier) if report.HasField("earlier") else None
        yield ev.AttemptFound(name, report.attempt, gpus, earlier)
        if report.attempt > len(live[0].attempts):
            return
    if report.HasField("earlier"):
        yield from _training(name, report.earlier)
        yield ev.AttemptEnded(name, _with_run_time(report.earlier))
    storage_wait = report.storage_wait[:_MAX_CAUSE_CHARACTERS]
    if (live := engine.live(name)) and live[1].storage_wait != storage_wait:
        yield ev.StorageWaitChanged(name, storage_wait)
    fetching = report.fetching[:_MAX_CAUSE_CHARACTERS]
    if (live := engine.live(name)) and live[1].fetching != fetching:
        yield ev.FetchProgressed(name, fetching)
    if report.HasField("training"):
        yield ev.TrainingReported(name, wire.training_from_proto(report.training), report.attempt)
    if stopping := wire.reason_from_proto(report.stopping):
        yield ev.StopBegun(name, stopping, report.attempt)
    if report.ready and (live := engine.live(name)):
        facts = engine.nodes
        models = (facts[node].gpu_model if node in facts else "" for node in live[1].nodes)
        seen = (wire.gpus_from_proto(worker.gpus) for worker in report.ready)
        yield ev.GangReady(
            name, tuple(map(with_described_model, seen, models)), report.earlier.attempt
        )


def events_of_outcome(
    name: ev.AllocationId, outcome: gang_pb2.Outcome, *, late: bool = False
) -> Iterator[ev.Event]:
    earlier = None
    if outcome.HasField("earlier"):
        earlier = _with_run_time(outcome.earlier)
        yield from _training(name, outcome.earlier)
    yield from _training(name, outcome)
    ended = _with_run_time(outcome) if late else wire.outcome_from_proto(outcome)
    unconfirmed = tuple(outcome.unconfirmed_workers)
    left_s = wire.seconds(outcome.lease_left) if unconfirmed else math.inf
    yield ev.AllocationEnded(name, ended, earlier, unconfirmed, left_s)


def _training(name: ev.AllocationId, outcome: gang_pb2.Outcome) -> Iterator[ev.Event]:
    if outcome.HasField("training"):
        yield ev.TrainingReported(name, wire.training_from_proto(outcome.training), outcome.attempt)


def _with_run_time(outcome: gang_pb2.Outcome) -> Outcome:
    """Convert an outcome with its run time, so that a late report does not charge the job extra."""
    return replace(wire.outcome_from_proto(outcome), run_s=wire.seconds(outcome.run_time))


def order_for(engine: Engine, job: Job, allocation: Allocation, now_s: float) -> AllocationOrder:
    stop = allocation.outcome.reason if allocation.outcome else job.status.stop
    order = AllocationOrder(stop=wire.reason_to_proto(stop))
    if (attempt := job.attempt) and attempt.allocation == allocation.number:
        order.attempt = attempt.number
        order.workers.extend(wire.workers_to_proto(attempt))
        order.save_request = attempt.save_requests
        order.restart_crashed = retry_policy.may_restart(job, EndReason.RANK_FAILED, now_s)
        order.restart_stalled = retry_policy.may_restart(job, EndReason.STALLED, now_s)
        order.restart_sliced = engine.may_stay(job)
        order.is_awaited = engine.is_awaited(job)
        if attempt.stop_at_s is not None:
            order.run_for.CopyFrom(wire.duration(attempt.stop_at_s - attempt.start_s))
            order.run_for_reason = wire.reason_to_proto(attempt.stop_reason)
        grace_s = job.status.stop_grace_s if job.status.stop else timing.grace_s(job)
        if grace_s and not allocation.outcome:
            order.grace.CopyFrom(wire.duration(grace_s))
    return order
