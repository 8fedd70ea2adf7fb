"""When the GPUs of a gang that was not seen to end come free."""

from dataclasses import replace

import pytest
from core_harness import Rig

from yarn_gpu.protocol import leases
from yarn_gpu.v1.master_pb2 import AllocationReport
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, RankFailure, State
from yarn_gpu_scheduler.core.policies.retry_policy import MAX_INFRA_FAILURES, may_restart
from yarn_gpu_scheduler.reconcile import reports


def test_a_silent_masters_gpus_are_held_until_it_is_fenced_and_every_lease_is_over():
    rig = Rig(nodes=1)
    job, other = rig.run(4), rig.submit(4)
    name = rig.name(job)
    assert ev.KillApplication(name) in rig.handle(ev.MasterFellSilent(name))
    rig.wait(600)
    rig.restart()
    job, other = rig.jobs
    assert job.allocation.unfenced
    rig.handle(ev.AllocationFenced(name))
    rig.wait(leases.MASTER_LEASE_S + leases.worker_lease_s(leases.DEFAULT_SILENCE_S))
    assert (job.state, other.state) == (State.STOPPING, State.PENDING)
    rig.wait(5)
    assert job.attempts[0].outcome.reason == EndReason.MASTER_LOST
    assert (job.state, other.state) == (State.STARTING, State.PENDING)


def test_a_master_that_was_given_up_but_then_finished_has_succeeded():
    rig = Rig()
    job = rig.run(4)
    rig.handle(ev.MasterFellSilent(rig.name(job)))
    rig.end(job)
    assert job.state == State.SUCCEEDED


@pytest.mark.parametrize(
    "reason", ["NODE_LOST", "MASTER_LOST", "YARN_PREEMPTED", "STORAGE_LOST", "STALLED"]
)
def test_the_clusters_faults_spend_no_retry_but_have_a_cap(reason):
    rig = Rig()
    job = rig.submit(4)
    while not job.state.ended:
        rig.wait(60)
        rig.end(rig.start(job), EndReason(reason))
    assert (job.reason, len(job.attempts), job.retry.retries_spent) == (
        reason,
        MAX_INFRA_FAILURES + 1,
        0,
    )


@pytest.mark.parametrize(
    ("reason", "by_a_rank", "fails"),
    [("STALLED", True, True), ("NODE_LOST", True, True), ("NODE_LOST", False, False)],
)
def test_a_fault_that_a_script_may_cause_has_a_cap_however_late_it_comes(reason, by_a_rank, fails):
    """As when a collective times out during the evaluation that follows hours of training."""
    rig = Rig()
    job = rig.submit(4)
    failure = RankFailure(rank=0, host="n1") if by_a_rank else None
    for count in range(MAX_INFRA_FAILURES + 1):
        rig.wait(60)
        rig.start(job)
        rig.wait(7200)
        if reason == "STALLED":
            assert may_restart(job, EndReason.STALLED, rig.now_s) == (count < MAX_INFRA_FAILURES)
        outcome = Outcome(EndReason(reason), "It ended.", failure, exits_confirmed=True)
        rig.handle(ev.AllocationEnded(rig.name(job), outcome))
    assert (job.state == State.FAILED) == fails


def held_for_s(rig, job):
    """Until its attempt has ended."""
    since_s = rig.now_s
    while job.attempts[0].end_s is None:
        rig.wait(1)
    return rig.now_s - since_s


@pytest.mark.parametrize(("before_s", "after_s"), [(120, 8), (8, 120)])
def test_an_allocation_keeps_its_leases_when_the_setting_changes(before_s, after_s):
    rig = Rig(silence_s=before_s)
    rig.run(4)
    rig.core.settings = replace(rig.core.settings, silence_s=after_s)
    rig.restart()
    (job,) = rig.jobs
    rig.handle(ev.ApplicationGone(rig.name(job)))
    assert held_for_s(rig, job) == before_s + 9


def test_the_least_setting_has_the_timeouts_of_the_first_release():
    """Its masters ignore the setting, so no setting may give shorter leases than they hold."""
    least_s = leases.MIN_SILENCE_S
    assert (least_s, leases.worker_lease_s(least_s)) == (8, 15)
    assert (leases.master_silence_s(least_s), leases.MASTER_LEASE_S) == (20, 30)


@pytest.mark.parametrize(("returned", "held_s"), [((0, 1), 2), ((1, 1, 7), 54)])
def test_gpus_come_free_soon_once_every_worker_has_returned_its_lease(returned, held_s):
    rig = Rig()
    job = rig.run(4, workers=2)
    for worker in returned:
        rig.handle(ev.WorkersGone(rig.name(job), (worker,)))
    rig.handle(ev.ApplicationGone(rig.name(job)))
    assert held_for_s(rig, job) == held_s


@pytest.mark.parametrize(("returned", "held_s"), [((), 9), ((1,), 2)])
def test_only_the_rest_of_an_unconfirmed_workers_lease_is_waited_for(returned, held_s):
    rig = Rig()
    job = rig.run(4, workers=2)
    outcome = Outcome(EndReason.NODE_LOST, "Worker 1 was silent.")
    rig.handle(ev.AllocationEnded(rig.name(job), outcome, None, (1,), lease_left_s=7))
    rig.handle(ev.WorkersGone(rig.name(job), returned))
    assert held_for_s(rig, job) == held_s


def test_downtime_that_only_the_wall_clock_shows_ends_no_lease_and_no_attempt():
    rig = Rig()
    lost, limited = rig.run(4), rig.run(4, time_limit_s=3600)
    rig.handle(ev.ApplicationGone(rig.name(lost)))
    rig.now_s += 7200
    rig.handle(ev.DowntimeEstimated(7200))
    assert held_for_s(rig, lost) == 54
    assert limited.state == State.RUNNING
    outcome = {"reason": "END_REASON_COMPLETED", "exits_confirmed": True}
    report = AllocationReport(outcome=outcome | {"run_time": {"seconds": 90}})
    for event in reports.events_of_report(rig.core, rig.name(limited), report):
        rig.handle(event)
    assert (limited.state, limited.time_used_s) == (State.SUCCEEDED, 90)
