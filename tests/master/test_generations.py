"""Another attempt in the same containers, and the stalls that can call for one."""

from datetime import timedelta

from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited
from yarn_gpu.master.gang import events as ev
from yarn_gpu.v1 import job_pb2

CRASH = [{"reason": job_pb2.END_REASON_RANK_FAILED, "message": "Rank 1 failed."}]


def crashed(**order):
    rig = GangRig(workers=2).start(**order)
    rig.report([1], "RUNNING", faults=CRASH)
    return rig


def pulse(rig, steps, stacks=(), **library):
    for rank, step in enumerate(steps):
        own = {"pulses": [{"rank": rank, "step": step}], "stacks": stacks[rank : rank + 1]}
        rig.report([rank], "RUNNING", library=own | library)


def watched(timeout_s=10):
    return GangRig(workers=3, spec={"stall_timeout": timedelta(seconds=timeout_s)}).start()


def test_a_second_generation_begins_only_once_every_rank_is_gone():
    rig = crashed(restart_crashed=True)
    rig.report([1], "CLEAN")
    assert [order.round for order in rig.orders] == [0, 0]
    rig.clean()
    assert [order.round for order in rig.orders] == [1, 1]
    assert (rig.gang.report.earlier.message, rig.reason) == ("Rank 1 failed.", "UNSPECIFIED")


def test_the_first_generations_order_starts_nothing_in_the_second():
    rig = crashed(restart_crashed=True)
    rig.clean()
    rig.round = 1
    rig.handle(ev.FolderClaimed())
    rig.report(rig.workers, "READY")
    rig.wait(3)
    assert not any(order.HasField("start") for order in rig.orders)
    assert [start.attempt for start in rig.start().starts] == [2, 2]


def test_the_containers_are_given_up_if_no_restart_is_allowed_or_a_worker_is_lost():
    refused, broken = crashed(), crashed(restart_crashed=True)
    refused.clean()
    broken.handle(ContainerExited(0, ""))
    broken.clean([1])
    assert (refused.reason, broken.reason) == ("RANK_FAILED", "RANK_FAILED")


def test_of_ranks_in_lockstep_the_one_that_waits_for_no_other_is_named():
    rig = watched()
    pulse(rig, [5, 5, 5])
    rig.wait(11)
    assert all(order.want_stacks and not order.stop for order in rig.orders)
    stacks = [{"rank": rank, "frames": ["f"], "in_collective": rank != 1} for rank in range(3)]
    pulse(rig, [5, 5, 5], stacks)
    rig.wait(1)
    rig.clean()
    assert (rig.reason, rig.outcome.failure.rank) == ("STALLED", 1)


def timed_out(rig, worker):
    fault = {"reason": "END_REASON_STALLED", "message": "Timed out.", "failure": {"rank": worker}}
    rig.report([worker], "RUNNING", faults=[fault], took_stacks=rig.orders[0].want_stacks)


def test_a_collective_that_timed_out_is_a_stall_of_the_rank_that_waits_for_nobody():
    rig = GangRig(workers=4).start()
    rig.report([3], "RUNNING", faults=[CRASH[0] | {"echo": True}])
    timed_out(rig, 0)
    rig.report([3], "RUNNING", faults=CRASH)
    rig.wait(4)
    assert all(order.want_stacks and not order.stop for order in rig.orders)
    for rank in (1, 2):
        stack = {"rank": rank, "frames": ["f"], "in_collective": rank == 1}
        rig.report([rank], "RUNNING", library={"stacks": [stack]}, took_stacks=True)
    rig.wait(3)
    rig.clean()
    assert (rig.reason, rig.outcome.failure.rank, rig.outcome.worker) == ("STALLED", 2, 2)


def test_no_node_is_blamed_where_every_rank_is_a_victim():
    dead, waiting = GangRig(workers=2).start(), watched()
    for worker in (0, 1, 0):
        timed_out(dead, worker)
    pulse(waiting, [5, 5, 5])
    waiting.wait(11)
    pulse(waiting, [5, 5, 5], [{"rank": rank, "in_collective": True} for rank in range(3)])
    for rig in (dead, waiting):
        rig.wait(1)
        rig.clean()
        assert (rig.reason, rig.outcome.HasField("worker")) == ("STALLED", False)


def test_with_no_stacks_the_rank_that_lags_is_named():
    rig = watched()
    pulse(rig, [5, 5, 4])
    rig.wait(20)
    rig.clean()
    assert (rig.reason, rig.outcome.failure.rank) == ("STALLED", 2)


def test_a_script_that_never_steps_is_not_watched_unless_its_job_asks():
    unasked, asked = GangRig(workers=3).start(), watched(1800)
    for rig in (unasked, asked):
        pulse(rig, [0, 0, 0])
        rig.wait(1810)
    assert (unasked.orders[0].stop, asked.orders[0].stop) == (False, True)


def test_at_the_end_of_a_slice_the_old_stop_does_not_end_the_next_generation():
    rig = GangRig(workers=2).start()
    rig.command(stop=job_pb2.END_REASON_TIME_SLICE, restart_sliced=True)
    rig.clean()
    rig.round = 1
    rig.report(rig.workers, "PREPARING")
    rig.wait(2)
    assert (rig.gang.report.earlier.reason, rig.reason) == (rig.order.stop, "UNSPECIFIED")
    assert [(order.round, order.stop) for order in rig.orders] == [(1, False)] * 2
    rig.command(stop=job_pb2.END_REASON_CANCELLED)
    assert rig.reason == "CANCELLED"
