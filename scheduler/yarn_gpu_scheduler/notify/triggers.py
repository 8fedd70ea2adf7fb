"""Decides which notices a change of jobs' states calls for.

A sweep's jobs send none of their own. The sweep sends one at its first failure, and one when none
of its jobs is left to run.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from yarn_gpu.spec.notify import STATES
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.jobs import Job, State, Sweep
from yarn_gpu_scheduler.engine import sweeps
from yarn_gpu_scheduler.engine.engine import Engine, Halt
from yarn_gpu_scheduler.state.notices import Content, Notice


def notices_for(engine: Engine, halts: Sequence[Halt]) -> Iterator[Notice]:
    """Call it once the jobs are saved, because it reads their sweeps from the journal."""
    by_sweep: dict[Sweep, list[Halt]] = defaultdict(list)
    for halt in halts:
        if (job := halt.job).sweep:
            by_sweep[job.sweep].append(halt)
        elif job.state in _states(task := engine.task(job.id)):
            yield from _addressed(engine, task, _of_job(engine, job, task), [job])
    for sweep, own in by_sweep.items():
        yield from _of_sweep(engine, sweep, own)


def _of_sweep(engine: Engine, sweep: Sweep, halts: Sequence[Halt]) -> Iterator[Notice]:
    task = engine.task(halts[0].job.id)
    if not (wanted := _states(task)):
        return
    counts = engine.sweep_states(sweep.id)
    is_over = all(state.halted for state in counts)
    # Cancelling a suspended sweep job by job must not send a notice for each.
    is_change = State.SUSPENDED not in counts or any(not halt.was_halted for halt in halts)
    # A sweep that is only paused has not failed or succeeded yet.
    reached = {State.SUSPENDED} if State.SUSPENDED in counts else set(counts)
    failed = [halt.job for halt in halts if halt.job.state == State.FAILED]
    if is_over and is_change and reached & set(wanted):
        jobs = sweeps.jobs_of(engine, sweep.id)
        yield from _addressed(engine, task, _summary(engine, sweep, jobs, counts), jobs)
    elif State.FAILED in wanted and failed and len(failed) == counts[State.FAILED]:
        content = _of_job(engine, failed[0], task)
        content.event, content.sweep_id = "first_failure", sweep.id
        yield from _addressed(engine, task, content, [])


def _states(task: Task) -> Sequence[str]:
    return (task.spec.notify.on or STATES) if task.spec.HasField("notify") else ()


def _of_job(engine: Engine, job: Job, task: Task) -> Content:
    return Content(
        event="job",
        job_id=job.id,
        name=task.spec.name,
        owner=job.owner,
        state=job.state.value,
        reason=job.reason,
        message=job.message,
        time=_now(engine),
    )


def _summary(engine: Engine, sweep: Sweep, jobs: Sequence[Job], counts: Counter[State]) -> Content:
    best = sweeps.ranked(jobs, sweep.metric, sweep.direction)[0]
    return Content(
        event="sweep",
        sweep_id=sweep.id,
        name=sweep.name,
        owner=best.owner,
        state=sweeps.state_of(counts).value,
        message=sweeps.tally(sweep, counts),
        time=_now(engine),
        best_job_id="" if sweeps.value_of(best, sweep.metric) is None else best.id,
    )


def _addressed(
    engine: Engine, task: Task, content: Content, jobs: Sequence[Job]
) -> Iterator[Notice]:
    for receiver in filter(None, (*task.spec.notify.email, task.webhook_url)):
        yield Notice(
            id=secrets.token_hex(16),
            content=content,
            receiver=receiver,
            made_s=engine.clock.now_s(),
            allocations=sum(job.last_allocation_number for job in jobs),
        )


def _now(engine: Engine) -> str:
    wall_s = engine.clock.to_wall_s(engine.clock.now_s())
    return datetime.fromtimestamp(wall_s, UTC).isoformat(timespec="seconds")
