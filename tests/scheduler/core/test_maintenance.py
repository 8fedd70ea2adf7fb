"""Drains that are planned for a later time."""

import math

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import State


def planned(nodes=1, at_s=1000, **settings):
    rig = Rig(nodes, **settings)
    rig.handle(ev.DrainPlanned("n1", "New disks.", at_s))
    return rig


@pytest.mark.parametrize("policy", ["fifo", "gpu-fifo", "fair", "fair-share"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"time_limit_s": 999}, None),
        ({"can_save": True}, None),
        ({"time_limit_s": 1001}, "Its time_limit would end too late"),
        ({}, "It has no time_limit or checkpoint"),
        ({"can_save": True, "grace_s": 1001}, "It could not save and move by then"),
    ],
)
def test_only_a_job_that_can_end_or_move_in_time_starts_there(policy, fields, cause):
    rig = planned(policy=policy)
    job = rig.submit(2, **fields)
    assert bool(job.allocation) == (cause is None)
    if cause:
        assert job.reason == "MAINTENANCE"
        assert f"Node n1 will be drained in 16m40s: New disks. {cause}" in job.message
        assert rig.submit(2, time_limit_s=10).allocation
        rig.handle(ev.DrainChanged("n1", ""))
        assert job.allocation


def test_a_waiting_job_loses_the_node_when_too_little_time_is_left():
    rig = planned(nodes=2)
    short, endless = rig.run(4, time_limit_s=900), rig.run(4)
    late = rig.submit(4, time_limit_s=600)
    assert (short.attempt.nodes, rig.core.wake_s) == (("n1",), 400)
    rig.wait(400)
    rig.end(short)
    assert (late.reason, "Its time_limit would end too late" in late.message) == ("GPUS", True)
    rig.end(endless)
    assert late.allocation.nodes == ("n2",)


@pytest.mark.parametrize(("limit_s", "start_s"), [(400, 500), (600, None)])
def test_an_estimate_counts_on_a_node_only_if_the_job_would_still_end_in_time(limit_s, start_s):
    rig = planned()
    rig.run(4, time_limit_s=500)
    why = rig.why(rig.submit(4, time_limit_s=limit_s))
    assert (why.start_s, "planned drain" in why.no_estimate) == (start_s, start_s is None)


def test_a_job_that_was_waiting_before_the_drain_was_planned_keeps_off_too():
    rig = Rig(1)
    running, waiting = rig.run(4), rig.submit(4)
    rig.handle(ev.DrainPlanned("n1", "New disks.", 1000))
    rig.end(running)
    assert waiting.reason == "MAINTENANCE"


def test_a_job_whose_start_took_too_long_is_placed_again_at_no_cost():
    rig = planned(nodes=2)
    job = rig.submit(4, time_limit_s=990)
    rig.wait(20)
    rig.start(job)
    assert [each.nodes for each in job.allocations] == [("n1",), ("n2",)]
    assert (job.attempts, job.retry.infra_failures) == ([], 0)


def test_a_job_saves_in_time_and_the_node_is_drained_on_time_across_restarts():
    rig = planned(nodes=2)
    rig.run(4, can_save=True, grace_s=100)
    rig.restart()
    (job,) = rig.jobs
    assert rig.core.wake_s == 900
    rig.wait(900)
    assert job.message == "Node n1 is about to be drained: New disks. It has 1m40s to save."
    assert rig.core.wake_s > 900
    rig.let_stop()
    assert rig.start(job).attempt.nodes == ("n2",)
    assert rig.core.cluster.health.condition("n1").state == "READY"
    rig.now_s += 200
    for _ in range(2):
        rig.restart()
        assert rig.core.cluster.health.condition("n1") == ("DRAINED", "New disks.")


def test_an_undrain_cancels_the_window_for_good():
    rig = planned()
    job = rig.run(4, can_save=True)
    rig.handle(ev.DrainChanged("n1", ""))
    assert rig.core.wake_s == math.inf
    rig.restart()
    rig.wait(2000)
    assert (job.state, rig.core.cluster.health.condition("n1").state) == (State.RUNNING, "READY")


def test_a_job_that_needs_a_drained_node_is_told_so_although_another_drain_is_planned():
    rig = Rig()
    rig.handle(ev.DrainPlanned("n1", "New disks.", 1000))
    rig.handle(ev.DrainChanged("n2", "A broken fan."))
    job = rig.submit(4, workers=2)
    assert job.reason == "NODES_MISSING"
    assert job.message == "It needs nodes that are out of service. n2 is drained: A broken fan."


def test_a_message_names_only_a_few_of_the_nodes_that_will_be_drained():
    rig = Rig(nodes=41)
    for number in range(2, 42):
        rig.handle(ev.DrainPlanned(f"n{number}", "New disks.", 1000))
    rig.run(4)
    job = rig.submit(4)
    assert "a name other than n2, n3, n4, n5, n6 and 35 more have 0 GPUs free" in job.message
