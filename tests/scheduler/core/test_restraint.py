"""Nobody starves behind a stream of passers, and nobody is stopped without need."""

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits


@pytest.mark.parametrize(
    "cluster", [{"nodes": 1}, {"queues": {"default": QueueLimits(max_gpus=4)}}]
)
def test_under_strict_jobs_shorter_than_max_grace_cannot_overlap_for_ever(cluster):
    rig = Rig(reserve_after="strict", **cluster)
    rig.run(1, time_limit_s=100)
    big = rig.submit(4, time_limit_s=100)
    while not big.allocation and rig.now_s < 3600:
        if (short := rig.submit(1, time_limit_s=100)).allocation:
            rig.start(short)
        rig.wait(30)
        for job in rig.jobs:
            if job.attempt and rig.now_s - job.attempt.start_s >= 90:
                rig.end(job)
    assert rig.now_s == 90


def test_a_victims_lingering_containers_stop_nobody_else():
    rig = Rig()
    for _ in range(4):
        rig.run(2, can_save=True)
    full = {"n1": Resources(4, 2, 2048), "n2": Resources(4, 2, 2048)}
    rig.see(**full)
    urgent = rig.submit(4, priority=1)
    first, second = rig.stopping()
    rig.end(first, EndReason.PREEMPTED)
    rig.see(**full)
    rig.end(second, EndReason.PREEMPTED)
    assert (urgent.state, rig.stopping()) == (State.STARTING, [])
    rig.wait(10)
    rig.see(**full)
    assert sum(use.gpus for use in rig.core.cluster.other_use.values()) == 4


def test_one_victim_that_satisfies_two_caps_is_enough():
    rig = Rig(queues={"default": QueueLimits(max_gpus=4, max_gpus_per_user=2)})
    own, _ = (rig.run(2, owner=owner, can_save=True) for owner in "uv")
    rig.submit(2, owner="u", priority=1)
    assert rig.stopping() == [own]


@pytest.mark.parametrize("reserve_after", ["strict", 0])
def test_a_nominated_job_does_not_pass_a_higher_priority_that_came_meanwhile(reserve_after):
    rig = Rig(reserve_after=reserve_after)
    other = rig.run(4)
    rig.run(4, can_save=True, grace_s=600, priority=-1)
    promised, urgent = rig.submit(4), rig.submit(4, workers=2, priority=9)
    rig.let_stop()
    rig.end(other)
    assert (promised.state, urgent.state) == (State.PENDING, State.STARTING)


def test_a_job_that_keeps_failing_does_not_keep_stopping_others():
    rig = Rig(nodes=1)
    victim, urgent = rig.run(4, can_save=True), rig.submit(4, priority=1, retries=10)
    for _ in range(2):
        rig.let_stop()
        rig.end(rig.start(urgent), EndReason.RANK_FAILED)
        rig.start(victim)
        rig.wait(60)
    assert (victim.state, urgent.state) == (State.RUNNING, State.PENDING)


def test_what_fair_learns_sets_off_no_chain_of_stops():
    rig = Rig(nodes=10, policy="fair")
    first, *_ = (rig.run(1, can_save=True) for _ in range(40))
    rig.wait(1)
    rig.end(first)
    rig.run(1, can_save=True)
    rig.submit(1, can_save=True)
    assert rig.stopping() == []


def test_a_job_does_not_keep_giving_up_its_nomination_for_room_that_its_victim_takes_back():
    """
    1. A job takes its guarantee from one job that is stopping and one that has yet to start.
    2. The second is withdrawn at once, and frees enough room by itself.
    3. If the job queues again for that room, the earlier victim gets it first.
    """
    rig = Rig(nodes=4, queues={"lab": QueueLimits(guaranteed_gpus=8)})
    stopping, starting = rig.run(4, can_save=True), rig.submit(4, workers=3, can_save=True)
    rig.handle(ev.SuspendRequested(stopping.id))
    owner = rig.submit(4, workers=2, queue="lab")
    rig.let_stop()
    assert (owner.state, starting.state) == (State.STARTING, State.PENDING)
