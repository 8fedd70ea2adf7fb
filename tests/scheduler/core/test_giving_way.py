import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Constraints
from yarn_gpu_scheduler.core.model.jobs import EndReason, State


def blocked_rig(**settings):
    """One of two nodes is busy, and a job waits for both."""
    rig = Rig(**settings)
    return rig, rig.run(4), rig.submit(4, workers=2)


def test_a_borrower_gives_way_keeps_its_place_and_spends_no_retry():
    rig, running, big = blocked_rig()
    borrower = rig.run(4, can_save=True)
    later = rig.submit(4, workers=2)
    rig.end(running)
    assert (borrower.state, borrower.status.stop) == (State.STOPPING, EndReason.PREEMPTED)
    assert borrower.message == (
        "It gives way to job 2-job, which is before it in the queue. It has 2m to save."
    )
    assert (big.reason, rig.why(big).start_s) == ("PREEMPTING", 120)
    rig.let_stop()
    assert (big.state, borrower.state, borrower.retry.retries_spent) == (
        State.STARTING,
        State.PENDING,
        0,
    )
    assert borrower.attempts[0].outcome.reason == EndReason.PREEMPTED
    rig.end(rig.start(big))
    assert (borrower.state, later.state) == (State.STARTING, State.PENDING)


@pytest.mark.parametrize(
    ("fields", "borrows"),
    [
        ({"can_save": True}, True),
        ({"can_save": True, "grace_s": 60}, True),
        ({"can_save": True, "grace_s": 61}, False),
        ({"can_save": True, "save_s": 30}, True),
        ({"can_save": True, "save_s": 45}, False),
        ({}, False),
    ],
)
def test_only_a_job_that_saves_within_max_grace_borrows(fields, borrows):
    rig, running, _ = blocked_rig(max_grace_s=60, reserve_after=0)
    job = rig.submit(1, **fields)
    assert (job.state == State.STARTING) == borrows
    if borrows:
        rig.start(job)
        job.status.save_s = 500
        rig.end(running)
        assert job.status.stop_grace_s == 60


def test_what_is_being_freed_for_a_job_goes_to_nobody_else():
    rig, running, big = blocked_rig()
    first, second = rig.run(2, can_save=True), rig.run(2, can_save=True)
    rig.end(running)
    rig.end(first, EndReason.PREEMPTED)
    late = rig.submit(1, can_save=True)
    assert (first.state, late.state) == (State.PENDING, State.PENDING)
    rig.end(second, EndReason.PREEMPTED)
    assert big.allocation.nodes == ("n1", "n2")


def test_a_borrower_that_has_not_started_is_just_withdrawn():
    rig, running, big = blocked_rig()
    borrower = rig.submit(4, can_save=True)
    name = rig.name(borrower)
    assert rig.end(running)[-2:] == [ev.KillApplication(name), ev.StartApplication(rig.name(big))]
    assert (borrower.state, borrower.attempts, borrower.retry.infra_failures) == (
        State.PENDING,
        [],
        0,
    )


def test_a_cancel_frees_what_was_held_for_a_job():
    rig, running, big = blocked_rig()
    rig.run(4, can_save=True)
    rig.end(running)
    late = rig.submit(4, can_save=True)
    rig.handle(ev.CancelRequested(big.id))
    assert late.allocation.nodes == ("n1",)


def test_a_restart_in_the_middle_of_giving_way_stops_nobody_else():
    rig = Rig(nodes=3)
    running, _, _ = rig.run(4), rig.run(4), rig.submit(4, workers=2)
    rig.run(4, can_save=True)
    rig.end(running)
    rig.restart()
    big, borrower = rig.jobs[2:]
    assert (big.reason, rig.stopping()) == ("PREEMPTING", [borrower])
    rig.let_stop()
    assert (big.state, borrower.state) == (State.STARTING, State.PENDING)


@pytest.mark.parametrize("reserve_after", ["strict", 0])
def test_a_job_passes_on_nodes_that_no_earlier_job_could_use(reserve_after):
    rig = Rig(reserve_after=reserve_after, facts={"n1": {"label": "fast"}})
    fast = Constraints(label="fast")
    rig.run(2, constraints=fast)
    rig.submit(4, constraints=fast)
    assert rig.submit(2).allocation.nodes == ("n2",)
    assert rig.submit(2, constraints=fast).reason == "QUEUE_ORDER"


def test_under_strict_a_whole_cluster_job_starts_by_its_first_estimate():
    rig = Rig(reserve_after="strict")
    rig.run(1, time_limit_s=1000)
    big = rig.submit(4, workers=2, time_limit_s=100)
    first_estimate_s = rig.why(big).start_s
    assert first_estimate_s == 1000
    passers = []
    while big.state == State.PENDING:
        small = rig.submit(1, time_limit_s=300)
        if small.allocation:
            passers.append(rig.start(small).submit_s)
        rig.now_s += 100
        for job in rig.jobs:
            if job.attempt and job.attempt.stop_at_s <= rig.now_s:
                rig.end(job)
    assert big.allocation.start_s == first_estimate_s
    assert passers == [0, 100, 200, 300, 400, 500, 600, 700]


def test_min_workers_starts_smaller_and_keeps_that_size():
    rig = Rig(nodes=3)
    other = rig.run(4)
    job = rig.run(4, workers=3, min_workers=1, retries=1)
    assert "2 workers, not the 3 asked for" in rig.warnings(job)[0]
    rig.end(other)
    rig.end(job, EndReason.RANK_FAILED)
    rig.wait(1)
    assert (job.workers, len(job.allocation.nodes), len(rig.warnings(job))) == (2, 2, 1)


def test_a_smaller_gang_that_never_ran_fixes_nothing():
    rig = Rig()
    other = rig.run(4)
    job = rig.submit(4, workers=2, min_workers=1)
    rig.end(job, EndReason.NOT_GRANTED)
    rig.end(other)
    rig.wait(5)
    assert (job.allocation.nodes, rig.warnings(job)) == (("n1", "n2"), ())
