"""One table decides which state can follow which."""

import random
import re
from pathlib import Path

import pytest
from core_harness import Rig

import yarn_gpu_scheduler
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, State
from yarn_gpu_scheduler.core.model.training import Checkpoint, Training
from yarn_gpu_scheduler.core.model.transitions import InvalidTransitionError, transition


def test_a_change_outside_the_table_is_refused_and_leaves_the_job_alone():
    rig = Rig()
    job = rig.run(1)
    rig.end(job)
    before = job.copy()
    with pytest.raises(InvalidTransitionError, match="1-job cannot go from SUCCEEDED to RUNNING"):
        transition(job, State.RUNNING)
    assert job == before


def test_no_other_module_assigns_a_state():
    assignment = re.compile(r"^\s*(\S+, )*(\S+\.)?status\.state(, \S+)* = ", re.MULTILINE)
    sources = Path(yarn_gpu_scheduler.__file__).parent.rglob("*.py")
    found = [path.name for path in sources if assignment.search(path.read_text())]
    assert found == ["transitions.py"]


def any_event(rig, job, chance):
    """Masters are not trusted, so one may report any outcome at any moment."""
    if job.state.ended or job.state == State.SUSPENDED:
        return ev.JobResumed(job)
    if not job.allocation or chance.random() < 0.15:
        return chance.choice((ev.CancelRequested, ev.SuspendRequested, ev.SaveRequested))(job.id)
    name, number = rig.name(job), len(job.attempts)
    reason = chance.choice((*EndReason, *[EndReason.TIME_SLICE, EndReason.RANK_FAILED] * 8))
    outcome = Outcome(reason, "", exits_confirmed=chance.random() < 0.5, attempt=number)
    saved = Checkpoint(f"step-{rig.now_s}", step=int(rig.now_s), attempt=number)
    ready = ev.GangReady(name, ((),), job.allocation.ended_attempt)
    return chance.choice(
        (
            *[ready, ev.TrainingReported(name, Training(checkpoint=saved), number)] * 3,
            *[ev.AttemptEnded(name, outcome)] * 2,
            ev.AllocationEnded(name, outcome),
            ev.StopBegun(name, reason, number),
            ev.MasterFellSilent(name),
            ev.ApplicationGone(name),
        )
    )


def test_no_order_of_events_leads_outside_the_table():
    seen = set()
    for seed in range(15):
        rig, chance = Rig(nodes=1, token_lifetime_s=900), random.Random(seed)
        for priority in range(chance.choice((1, 3))):
            limits = {"time_slice_s": 60, "time_limit_s": chance.choice((None, 200))}
            rig.submit(0, cpus=8, can_save=True, retries=3, priority=priority, **limits)
        for _ in range(150):
            rig.handle(any_event(rig, chance.choice(rig.jobs), chance))
            rig.wait(chance.choice((0, 1, 50)))
            seen.update(job.state for job in rig.jobs)
    assert seen == set(State)
