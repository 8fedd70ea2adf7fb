"""A job's request changes while the core has it in its queue or on its nodes."""

import random
from dataclasses import replace

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.settings import QueueLimits

HOUR_S = 3600
POLICIES = ["gpu-fifo", "fair", "fair-share", "fifo"]


def update(rig, job, **fields):
    rig.handle(ev.JobUpdated(job.id, replace(job.request, **fields), ()))


@pytest.mark.parametrize("policy", POLICIES[:-1])
def test_a_waiting_job_keeps_its_place_until_its_priority_changes(policy):
    rig = Rig(nodes=1, policy=policy, queues={"default": QueueLimits(), "other": QueueLimits()})
    rig.run(4)
    first, second = rig.submit(4), rig.submit(4)
    rig.wait(10)
    update(rig, first, retries=3, queue="other")
    assert [rig.why(job).position for job in (first, second)] == [1, 2]
    update(rig, second, priority=1)
    assert [rig.why(job).position for job in (first, second)] == [2, 1]


def test_a_new_limit_moves_the_stop_and_the_estimates_and_survives_a_restart():
    rig = Rig(nodes=1)
    job, waiting = rig.run(4, time_limit_s=100), rig.submit(4)
    rig.wait(50)
    update(rig, job, time_limit_s=1000)
    assert rig.why(waiting).start_s == 1000
    rig.restart()
    job = rig.jobs[0]
    rig.wait(500)
    assert (job.state, len(job.attempts)) == (State.RUNNING, 1)
    update(rig, job, time_limit_s=600)
    rig.wait(55)
    assert job.status.stop == EndReason.TIME_LIMIT
    rig.let_stop()
    assert (job.state, job.message) == (State.FAILED, "It reached its time limit of 10m.")


def test_a_longer_limit_leaves_the_end_of_a_slice_where_it_was():
    rig = Rig()
    job = rig.run(1, can_save=True, time_slice_s=1000, time_limit_s=300)
    rig.wait(200)
    update(rig, job, time_limit_s=None)
    assert (job.attempt.stop_at_s, job.attempt.stop_reason) == (880, EndReason.TIME_SLICE)


@pytest.mark.parametrize("limit_s", [1000, None])
def test_a_job_whose_master_missed_the_longer_limit_goes_on_at_no_cost(limit_s):
    rig = Rig()
    job = rig.run(1, time_limit_s=100)
    update(rig, job, time_limit_s=limit_s)
    rig.wait(101)
    rig.end(job, EndReason.TIME_LIMIT)
    assert (job.state, job.retry.retries_spent, job.retry.infra_failures) == (State.STARTING, 0, 0)
    assert rig.start(job).attempt.stop_at_s == limit_s


def test_priorities_decide_who_is_preempted_as_soon_as_they_change():
    rig = Rig(nodes=2)
    lowered, raised = rig.run(4, can_save=True), rig.run(4, can_save=True)
    update(rig, raised, priority=5)
    urgent = rig.submit(4)
    assert rig.stopping() == []
    update(rig, lowered, priority=-1)
    assert (rig.stopping(), urgent.reason) == ([lowered], "PREEMPTING")
    rig.let_stop()
    assert urgent.state == State.STARTING


@pytest.mark.parametrize("reserve_after", [60, "strict"])
def test_a_job_that_borrowed_room_may_not_outstay_it(reserve_after):
    rig = Rig(nodes=1, reserve_after=reserve_after)
    long, big = rig.run(2, time_limit_s=3 * HOUR_S), rig.submit(4)
    rig.wait(HOUR_S)
    borrower, saver = rig.run(1, time_limit_s=600), rig.run(1, can_save=True, time_limit_s=600)
    delayed = [rig.core.delayed_job(job, 9 * HOUR_S, rig.now_s) for job in (long, borrower, saver)]
    assert delayed == [None, big, None]
    if reserve_after != "strict":
        assert rig.core.delayed_job(borrower, 2 * HOUR_S, rig.now_s) is None


def test_a_reservation_moves_off_a_node_whose_job_gets_more_time():
    rig = Rig()
    rig.run(3, time_limit_s=9 * HOUR_S)
    soonest, big = rig.run(2, time_limit_s=3 * HOUR_S), rig.submit(4)
    rig.wait(HOUR_S)
    assert "node n2 is reserved" in big.message
    rig.wait(1)
    update(rig, soonest, time_limit_s=20 * HOUR_S)
    assert "node n1 is reserved" in big.message


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(5))
def test_random_updates_leave_nothing_held_and_no_job_waiting(policy, seed):
    rng = random.Random(seed)
    queues = {"default": QueueLimits(guaranteed_gpus=2), "other": QueueLimits(max_gpus=6)}
    rig = Rig(policy=policy, reserve_after=30, queues=queues, start_timeout_s=HOUR_S)
    for _ in range(80):
        jobs = [job for job in rig.jobs if not job.state.ended]
        if len(jobs) < 6:
            rig.submit(rng.randint(1, 4), can_save=rng.random() < 0.6, owner=rng.choice("ab"))
            continue
        job = rng.choice(jobs)
        queue = job.request.queue if job.allocation else rng.choice(list(queues))
        limit_s = rng.choice((None, 10**5, 10**6))
        update(rig, job, priority=rng.randint(0, 2), queue=queue, time_limit_s=limit_s)
        rig.wait(rng.choice((0, 20)))
        other = rng.choice(jobs)
        if other.state == State.STARTING:
            rig.start(other)
        elif other.allocation:
            rig.end(other, other.status.stop or EndReason.COMPLETED)
    while placed := [job for job in rig.jobs if job.allocation]:
        rig.end(placed[0], placed[0].status.stop or EndReason.COMPLETED)
    cluster = rig.core.cluster
    assert [job.message for job in rig.jobs if job.state != State.SUCCEEDED] == []
    assert (cluster.holdings, +cluster.priorities, cluster.preemptible.after(None)) == ({}, {}, [])
    assert not any(any(used) for used in cluster.quotas._used.values())
