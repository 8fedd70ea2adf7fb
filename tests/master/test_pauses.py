"""A pause of the master or of a worker costs no work, at the default `silence_timeout`."""

from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.master.gang import events as ev
from yarn_gpu.protocol import leases

SILENCE_S = int(leases.DEFAULT_SILENCE_S)


def gang(**task):
    return GangRig(2, silence_s=SILENCE_S, **task)


def pause(rig, who, seconds):
    if who == "worker":
        rig.wait(seconds, silent=[1])
    else:
        # Its tick comes before it has read any message.
        rig.now_s += seconds
        rig.handle(ev.TimePassed())


@pytest.mark.parametrize("who", ["master", "worker"])
@pytest.mark.parametrize("seconds", [9, 30, 40])
def test_the_gang_runs_on_and_its_leases_are_renewed(who, seconds):
    rig = gang().start()
    pause(rig, who, seconds)
    rig.wait(2)
    assert not rig.orders[0].stop
    assert rig.gang.lease_from_s(1) == rig.now_s


def test_a_master_blames_no_worker_for_its_own_pause_at_any_setting():
    rig = GangRig(2, silence_s=leases.MIN_SILENCE_S).start()
    pause(rig, "master", 9)
    rig.wait(2)
    assert not rig.orders[0].stop


@pytest.mark.parametrize("who", ["master", "worker"])
def test_it_uses_up_no_grace(who):
    rig = gang().start()
    rig.command(stop="END_REASON_PREEMPTED", grace=timedelta(seconds=10))
    pause(rig, who, 30)
    rig.wait(2)
    assert not rig.orders[0].kill
    rig.wait(10)
    assert rig.orders[0].kill


@pytest.mark.parametrize("who", ["master", "worker"])
def test_it_is_no_stall(who):
    rig = gang(spec={"stall_timeout": {"seconds": 10}}).start()
    rig.report(rig.workers, "RUNNING", library={"pulses": [{"step": 1}]})
    rig.wait(1)
    pause(rig, who, 30)
    rig.wait(2)
    assert not rig.orders[0].want_stacks
    rig.wait(10)
    assert rig.orders[0].want_stacks


@pytest.mark.parametrize("who", ["master", "worker"])
def test_it_uses_up_no_start_timeout(who):
    rig = gang()
    rig.report(rig.workers, "PREPARING")
    rig.wait(50)
    pause(rig, who, 30)
    rig.wait(2)
    assert not rig.orders[0].stop
    rig.wait(10)
    assert rig.reason == "START_FAILED"


@pytest.mark.parametrize("who", ["master", "worker"])
def test_a_time_limit_counts_it(who):
    rig = gang().start(run_for=timedelta(seconds=20), run_for_reason="END_REASON_TIME_LIMIT")
    pause(rig, who, 30)
    assert rig.orders[0].stop


def test_a_worker_that_stays_silent_is_given_up_with_what_is_left_of_its_lease():
    rig = gang().start()
    rig.wait(SILENCE_S - 1, silent=[1])
    assert not rig.orders[0].stop
    rig.wait(1, silent=[1])
    rig.clean([0])
    assert rig.outcome.message == "Worker 1 on n1 was silent for 45s."
    assert rig.outcome.unconfirmed_workers == [1]
    assert rig.now_s + rig.outcome.lease_left.seconds == leases.worker_lease_s(SILENCE_S)


def test_a_master_whose_lease_has_lapsed_renews_no_worker_and_ends_the_gang_in_time():
    rig = gang().start()
    rig.wait(60, scheduler=False)
    assert not rig.orders[0].stop
    assert rig.gang.lease_from_s(0) < leases.MASTER_LEASE_S
    rig.wait(10, scheduler=False)
    assert rig.orders[0].stop
