"""Sweeps' caps and `after`, in the core."""

import gc
import sys

import pytest
from core_harness import Rig
from hypothesis import given, settings
from hypothesis import strategies as st

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Condition, EndReason, State, Sweep
from yarn_gpu_scheduler.core.policies import POLICIES

ENDS = {"succeeds": EndReason.COMPLETED, "fails": EndReason.RANK_FAILED}


def sweep(rig, size, most=None, after=(), gpus=1, **fields):
    shared, jobs = Sweep(f"sweep-{len(rig.jobs) + 1}-bcdfg", "sweep", size, most), []
    for _ in range(size):
        jobs.append(rig.job(gpus, sweep=shared, after=after, gated=bool(most or after), **fields))
        rig.jobs.append(jobs[-1])
    rig.handle(ev.SweepSubmitted(tuple(jobs)))
    return jobs


def after(rig, ending, *targets):
    return rig.submit(1, after=tuple(Condition(each.id, ending) for each in targets), gated=True)


def finish(rig, job, how="succeeds"):
    if how == "is cancelled":
        return rig.handle(ev.CancelRequested(job.id))
    if job.state == State.STARTING:
        rig.start(job)
    return rig.end(job, ENDS[how])


def restarted(rig, *jobs):
    rig.restart()
    return [rig.jobs[job.number - 1] for job in jobs]


def reasons(jobs):
    return ["placed" if job.allocation else job.reason for job in jobs]


@pytest.mark.parametrize("policy", POLICIES)
def test_gated_jobs_say_why_and_block_nobody(policy):
    rig = Rig(policy=policy)
    jobs = sweep(rig, 3, most=1, gpus=4)
    waiter = rig.submit(4, workers=2, after=(Condition(jobs[0].sweep.id, "ended"),), gated=True)
    assert reasons([*jobs, waiter]) == ["placed", "SWEEP_CAP", "SWEEP_CAP", "AFTER"]
    assert "at most 1 job at once" in rig.why(jobs[1]).message
    assert rig.why(waiter).message == "It waits for sweep-1-bcdfg to end."
    # It has no limit and cannot save, so it could pass nobody who was in the queue.
    assert rig.submit(4).allocation


@pytest.mark.parametrize("policy", ["fifo", "gpu-fifo"])
def test_a_job_that_is_let_in_joins_at_the_back_and_stops_nobody(policy):
    rig = Rig(policy=policy)
    first, second = sweep(rig, 2, most=1, gpus=4)
    rig.wait(1)
    running, queued = rig.run(4, can_save=True), rig.submit(4)
    rig.wait(1)
    finish(rig, first)
    assert (running.state, reasons([queued, second])) == (State.RUNNING, ["placed", "GPUS"])


@pytest.mark.parametrize(
    ("policy", "order"), [("gpu-fifo", [1, 2, 4, 7, 3, 5, 6]), ("fifo", [1, 2, 3, 4, 5, 6, 7])]
)
def test_sweeps_take_turns_with_each_other_and_with_single_jobs(policy, order):
    rig, started = Rig(nodes=1, policy=policy), []
    for size in (3, 3):
        sweep(rig, size, gpus=4)
        rig.wait(1)
    rig.submit(4)
    while placed := [job for job in rig.jobs if job.allocation]:
        started.append(placed[0].number)
        rig.wait(1)
        finish(rig, placed[0])
        rig.restart()
    assert started == order


def test_a_sweep_fills_an_idle_cluster_in_one_event_and_the_rest_say_whose_turn_it_is():
    rig = Rig(nodes=300)
    jobs = sweep(rig, 1203)
    assert reasons(jobs[1199:]) == ["placed", "GPUS", "SWEEP_TURN", "SWEEP_TURN"]
    assert rig.why(jobs[-1]).message.endswith("Job 1201-job is the next to start.")
    assert rig.core.upcoming(2) == jobs[1200:1202]


@pytest.mark.parametrize(
    ("policy", "claim"),
    [("gpu-fifo", {"priority": 1}), ("fair", {"priority": 1}), ("fair-share", {"owner": "new"})],
)
def test_a_sweep_that_goes_first_gets_all_the_room_that_comes_free_at_once(policy, claim):
    rig = Rig(nodes=1, policy=policy)
    running = rig.run(4)
    rig.wait(100)
    others = [rig.submit(1) for _ in range(4)]
    jobs = sweep(rig, 4, **claim)
    finish(rig, running)
    assert reasons(jobs + others) == ["placed"] * 4 + ["GPUS"] * 4


def test_the_jobs_of_a_sweep_preempt_at_the_same_time():
    rig = Rig(nodes=1)
    victims = [rig.run(1, can_save=True) for _ in range(4)]
    sweep(rig, 5, priority=1)
    assert rig.stopping() == victims


def test_a_preempted_job_keeps_its_place_in_its_sweep_across_a_restart():
    rig = Rig(nodes=1)
    first, second = sweep(rig, 2, most=1, gpus=4, can_save=True)
    rig.start(first)
    urgent = rig.submit(4, priority=1)
    rig.let_stop()
    first, second, urgent = restarted(rig, first, second, urgent)
    assert reasons([first, second, urgent]) == ["GPUS", "SWEEP_CAP", "placed"]
    finish(rig, urgent)
    assert reasons([first, second]) == ["placed", "SWEEP_CAP"]


def test_a_suspended_job_gives_up_its_place_and_is_resumed_behind_the_rest():
    rig = Rig()
    jobs = sweep(rig, 3, most=1)
    rig.handle(ev.SuspendRequested(jobs[0].id))
    rig.wait(1)
    jobs[0].status.gated = True
    rig.handle(ev.JobResumed(jobs[0]))
    jobs = restarted(rig, *jobs)
    finish(rig, jobs[1])
    assert reasons(jobs) == ["SWEEP_CAP", "COMPLETED", "placed"]


def test_cancelling_a_sweep_starts_none_of_its_jobs():
    rig = Rig()
    jobs = sweep(rig, 5, most=2)
    orders = rig.handle(ev.SweepCancelled(jobs[0].sweep.id))
    assert {job.state for job in jobs} == {State.CANCELLED}
    assert not [order for order in orders if isinstance(order, ev.StartApplication)]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("ends", "runs_if"),
    [
        (["succeeds"], "succeeded"),
        (["fails"], "failed"),
        (["is cancelled"], None),
        (["succeeds", "succeeds"], "succeeded"),
        (["fails", "succeeds"], "failed"),
        (["is cancelled", "fails"], "failed"),
        (["succeeds", "is cancelled"], None),
    ],
)
def test_after_runs_a_job_or_ends_it(ends, runs_if, restart):
    rig, endings = Rig(), ("succeeded", "failed", "ended")
    jobs = sweep(rig, 2) if len(ends) > 1 else [rig.submit(1)]
    for ending in endings:
        after(rig, ending, jobs[0].sweep or jobs[0])
    for number, how in enumerate(ends):
        assert not any(job.allocation for job in rig.jobs[-3:])
        if restart:
            rig.restart()
        finish(rig, rig.jobs[number], how)
    expected = ["placed" if each in (runs_if, "ended") else "AFTER_UNMET" for each in endings]
    assert reasons(rig.jobs[-3:]) == expected


def test_a_job_waits_for_all_its_conditions_and_names_the_one_that_broke():
    rig = Rig()
    first, second = rig.submit(1), rig.submit(1)
    both = after(rig, "succeeded", first, second)
    finish(rig, first)
    assert both.message == "It waits for job 2-job to succeed."
    rig.handle(ev.SuspendRequested(both.id))
    finish(rig, second, "fails")
    assert both.state == State.CANCELLED
    assert both.message == "It was to wait for job 2-job to succeed, but that job failed."


def test_a_failure_ends_a_long_pipeline_in_one_event():
    rig = Rig()
    last = rig.run(1)
    for _ in range(2000):
        rig.jobs.append(last := rig.job(1, after=(Condition(last.id, "succeeded"),), gated=True))
    rig.restart()
    tidy = after(rig, "ended", last)
    saved = {o.job.id for o in finish(rig, rig.jobs[0], "fails") if isinstance(o, ev.SaveJob)}
    assert saved == {job.id for job in rig.jobs}
    assert set(reasons(rig.jobs[1:-1])) == {"AFTER_UNMET"}
    assert tidy.allocation


def test_an_event_costs_the_same_with_ten_thousand_gated_jobs():
    def steps(count):
        rig, lines = Rig(), []
        jobs = sweep(rig, count // 2, most=2)
        sweep(rig, count // 2, after=(Condition(jobs[0].sweep.id, "succeeded"),))
        rig.start(jobs[0])
        rig.jobs.clear()

        def trace(*_):
            lines.append(1)
            return trace

        # A garbage collection would add the lines of Hypothesis's callback and of any finalizer.
        gc.disable()
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            rig.end(jobs[0])
        finally:
            sys.settrace(before)
            gc.enable()
        assert jobs[2].allocation
        return len(lines)

    # The first run in a process also fills caches, which takes more lines.
    steps(10)
    assert steps(10_000) == steps(10)


ACTS = ["sweep", "after", "succeeds", "fails", "is cancelled", "suspend", "urgent", "restart"]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(ACTS), st.integers(0, 999)), min_size=10, max_size=40))
def test_whatever_happens_caps_hold_and_no_job_is_left_behind(acts):
    rig = Rig(nodes=1)
    for act, number in acts:
        live = [job for job in rig.jobs if not job.state.ended]
        job = live[number % len(live)] if live else None
        target = job and (job.sweep if job.sweep and number % 2 else job)
        waits = (Condition(target.id, ("succeeded", "failed", "ended")[number % 3]),) if job else ()
        if act == "sweep" or not job:
            sweep(rig, 4, 1 + number % 2, waits * (number % 5 < 2), can_save=True)
        elif act == "after":
            rig.submit(1, after=waits, gated=True)
        elif act == "urgent":
            rig.submit(4, priority=1)
        elif act == "restart":
            rig.restart()
        elif act == "suspend":
            rig.handle(ev.SuspendRequested(job.id))
        elif job.allocation or act == "is cancelled":
            finish(rig, job, act)
        rig.wait(1)
        live = [job for job in rig.jobs if not job.state.ended]
        targets = {job.id for job in live} | {job.sweep.id for job in live if job.sweep}
        for job in live:
            assert {condition.target for condition in job.status.after} <= targets
            assert not (job.status.after and job.allocation)
            kin = [o for o in live if o.sweep == job.sweep and o.state != State.SUSPENDED]
            let_in = sum(not other.status.gated for other in kin)
            assert not job.sweep or let_in <= job.sweep.max_running
            if job.status.gated and not job.status.after and job.state == State.PENDING:
                is_next = any(not (other.status.gated or other.allocations) for other in kin)
                assert let_in == job.sweep.max_running or is_next
