from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu.master.gang import events as ev
from yarn_gpu.worker.ranks.faults import launcher_fault, rank_fault


def test_nobody_starts_until_the_last_worker_is_ready():
    rig = GangRig()
    rig.report([0, 1, 2], "READY")
    rig.wait(30)
    assert not rig.gang.report.ready
    assert not any(order.HasField("start") or order.stop for order in rig.orders)
    rig.start()
    assert [start.attempt for start in rig.starts] == [1] * 4


@pytest.mark.parametrize(
    ("last_worker", "reason", "said"),
    [
        (
            None,
            "NOT_GRANTED",
            "granted 3 of 4 containers within the start timeout; the rest were for n3",
        ),
        (ContainerGranted(3), "START_FAILED", "Worker 3 on n3 got its container but made no"),
        (ContainerExited(3, "Why."), "START_FAILED", "n3 exited before its first contact. Why."),
    ],
)
def test_a_partial_gang_is_released_naming_the_host_and_the_cause(last_worker, reason, said):
    rig = GangRig()
    rig.report([0, 1, 2], "READY")
    if last_worker:
        rig.handle(last_worker)
    rig.wait(60)
    assert (rig.reason, rig.outcome.exits_confirmed) == (reason, True)
    assert said in rig.outcome.message
    assert all(order.stop and not order.HasField("start") for order in rig.orders)


def test_the_outcome_waits_until_every_worker_is_clean():
    rig = GangRig().start()
    rig.report(rig.workers, "SUCCEEDED")
    rig.report([0, 1, 2], "CLEAN")
    assert rig.reason == "UNSPECIFIED"
    rig.clean()
    assert (rig.reason, rig.outcome.exits_confirmed) == ("COMPLETED", True)


def test_the_true_failure_beats_echoes_that_arrive_before_it():
    rig = GangRig().start()
    rig.report([0], "RUNNING", faults=[launcher_fault("mpiexec", "n0", 1, [])])
    rig.report([1], "RUNNING", faults=[rank_fault(1, "n1", 1, ["Connection reset by peer"])])
    rig.wait(1)
    rig.report([2], "RUNNING", faults=[rank_fault(2, "n2", -11, ["loss 0.3"])])
    rig.report([3], "RUNNING", faults=[rank_fault(3, "n3", 1, ["later"])])
    rig.clean()
    failure = rig.outcome.failure
    assert (failure.rank, failure.signal, failure.last_lines) == (2, "SIGSEGV", ["loss 0.3"])


def test_an_echo_with_no_other_cause_is_the_cause():
    rig = GangRig().start()
    rig.report([0], "RUNNING", faults=[launcher_fault("mpiexec", "n0", 1, [])])
    rig.report([1], "RUNNING", faults=[rank_fault(1, "n1", 7, ["Broken pipe"])])
    rig.wait(3)
    rig.clean()
    assert (rig.reason, rig.outcome.failure.exit_code) == ("RANK_FAILED", 7)


def test_a_silent_worker_is_the_cause_of_its_peers_echoes():
    rig = GangRig().start()
    rig.report([0], "RUNNING", faults=[rank_fault(0, "n0", 1, ["Connection closed by peer"])])
    rig.wait(8, silent=[2])
    rig.report([0, 1, 3], "CLEAN")
    assert (rig.reason, rig.outcome.exits_confirmed) == ("NODE_LOST", False)
    assert rig.outcome.message == "Worker 2 on n2 was silent for 8s."


def test_the_time_limit_holds_while_the_scheduler_is_away():
    rig = GangRig().start(run_for=timedelta(seconds=20), run_for_reason="END_REASON_TIME_LIMIT")
    rig.wait(19, scheduler=False)
    assert not rig.orders[0].stop
    rig.wait(1, scheduler=False)
    rig.clean()
    assert rig.reason == "TIME_LIMIT"


def test_the_job_folder_keeps_the_lease_alive_and_without_it_the_gang_ends():
    rig = GangRig().start()
    for _ in range(10):
        rig.wait(20, scheduler=False)
        rig.handle(ev.LeaseRenewed(rig.now_s))
    assert not rig.orders[0].stop
    rig.wait(30, scheduler=False)
    assert rig.orders[0].stop


@pytest.mark.parametrize(("new_s", "stops_at_s"), [(40, 40), (15, 15), (None, None)])
def test_a_running_attempt_follows_a_new_time_limit_and_says_so(new_s, stops_at_s):
    rig = GangRig().start(run_for=timedelta(seconds=20), run_for_reason="END_REASON_TIME_LIMIT")
    rig.wait(10)
    rig.order.ClearField("run_for")
    if new_s is None:
        rig.order.ClearField("run_for_reason")
    rig.command(run_for=new_s and timedelta(seconds=new_s))
    assert rig.gang.report.run_for_s == (new_s or float("inf"))
    while rig.now_s < 60 and not rig.gang.report.stopping:
        rig.wait(1)
    assert rig.now_s == (stops_at_s or 60)


def test_workers_are_told_of_a_neighbour_that_sees_other_gpus_than_they_do():
    rig = GangRig(workers=5)
    for worker, (host, uuids) in enumerate(["a1", "a2", "b3", ("c", "45"), ("c", "45")]):
        rig.report([worker], "READY", address=host, gpus=[{"gpu": {"uuid": u}} for u in uuids])
    rig.command(attempt=1, workers=[{}] * 5)
    told = [order.start.has_isolated_neighbour for order in rig.orders]
    assert told == [True, True, False, False, False]
