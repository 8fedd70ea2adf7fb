"""A lease runs from when its holder asked, and nobody grants one without holding its own."""

from gang_harness import GangRig

from yarn_gpu.master.gang import events as ev
from yarn_gpu.protocol import leases
from yarn_gpu.v1.master_pb2 import AllocationOrder


def vouched_s(rig, sent_s):
    rig.handle(ev.WorkerReported(rig.reports[0], sent_s))
    return rig.gang.lease_from_s(0)


def test_orders_that_come_late_do_not_keep_a_master_alive():
    rig = GangRig(1).start()
    for _ in range(int(leases.MASTER_LEASE_S)):
        rig.handle(ev.SchedulerOrdered(rig.order))
        rig.wait(1, scheduler=False)
    assert rig.orders[0].stop


def test_a_master_that_wakes_after_its_lease_renews_no_workers():
    rig = GangRig(1).start()
    assert (vouched_s(rig, 100), vouched_s(rig, 99)) == (100, 100)
    rig.now_s += leases.MASTER_LEASE_S
    assert vouched_s(rig, 130) == 100


def test_a_worker_that_comes_back_after_the_outcome_gets_no_lease():
    rig = GangRig(1).start()
    assert vouched_s(rig, 100) == 100
    rig.wait(10, silent=[0])
    assert (rig.reason, vouched_s(rig, 110)) == ("NODE_LOST", 100)


def test_a_master_that_was_given_up_before_its_workers_started_ends_in_order():
    rig = GangRig(1)
    rig.report([0], "READY")
    rig.command(attempt=1, workers=[{}])
    rig.handle(ev.SchedulerOrdered(AllocationOrder(stop="END_REASON_MASTER_LOST")))
    assert rig.orders[0].stop
