"""A gang of two workers and one helper, which is worker 2."""

from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited
from yarn_gpu.master.gang.root_cause import FINISH_WAIT_S
from yarn_gpu.master.gang.serving_workers import SERVING_WAIT_S, SERVING_WARNING
from yarn_gpu.v1 import job_pb2
from yarn_gpu.worker.ranks.faults import limit_fault, rank_fault

ROLES = ("worker", "worker", "ps")
CRASH = rank_fault(2, "n2", 3, ["boom"])
SUSPEND = {"stop": job_pb2.END_REASON_SUSPENDED, "grace": timedelta(seconds=100)}


@pytest.fixture
def rig():
    return GangRig(3, roles=ROLES).start()


def test_a_helper_is_stopped_once_the_others_have_finished(rig):
    rig.report([0], "SUCCEEDED")
    assert not rig.orders[2].stop
    rig.report([1], "SUCCEEDED")
    assert rig.orders[2].stop
    assert rig.orders[2].completed
    rig.clean()
    assert rig.reason == "COMPLETED"


def test_the_others_go_on_after_a_helper_has_finished(rig):
    rig.report([2], "SUCCEEDED")
    rig.wait(60)
    assert not any(order.stop for order in rig.orders)


def test_a_helper_that_fails_fails_the_attempt(rig):
    rig.wait(60)
    rig.report([2], "RUNNING", faults=[CRASH])
    rig.wait(int(FINISH_WAIT_S))
    rig.clean()
    assert (rig.reason, rig.outcome.failure.rank) == ("RANK_FAILED", 2)
    assert rig.outcome.message == "In the helper ps: Rank 2 on n2 exited with code 3."


@pytest.mark.parametrize(("after_s", "reason"), [(60, "COMPLETED"), (1, "RANK_FAILED")])
def test_a_helper_may_die_as_the_others_finish_but_not_at_its_start(rig, after_s, reason):
    rig.wait(after_s)
    rig.report([2], "RUNNING", faults=[CRASH])
    rig.wait(3)
    rig.report([0, 1], "SUCCEEDED")
    rig.clean()
    assert rig.reason == reason
    assert "In the helper ps" in "".join([*rig.outcome.training.warnings, rig.outcome.message])


@pytest.mark.parametrize(("said", "blamed"), [("boom", 2), ("Connection reset by peer", 1)])
def test_a_helper_is_blamed_for_a_later_crash_unless_it_only_lost_a_peer(rig, said, blamed):
    rig.wait(60)
    rig.report([2], "RUNNING", faults=[rank_fault(2, "n2", 1, [said])])
    rig.report([1], "RUNNING", faults=[rank_fault(1, "n1", 1, ["UnavailableError"])])
    rig.clean()
    assert rig.outcome.failure.rank == blamed
    assert "In the role worker: Rank 1 on n1" in rig.outcome.message


def test_a_role_that_runs_out_of_memory_is_told_its_own_key(rig):
    rig.report([2], "RUNNING", faults=[limit_fault(2, "n2", 600, 512)])
    rig.clean()
    assert rig.reason == "OUT_OF_MEMORY"
    assert "Raise roles.ps.resources.memory," in rig.outcome.message


def test_a_helper_that_dies_with_another_workers_node_costs_no_retry():
    rig = GangRig(3, roles=ROLES, silence_s=45).start()
    rig.wait(60)
    rig.report([2], "RUNNING", faults=[CRASH])
    rig.wait(50, silent=[0])
    rig.clean([1, 2])
    assert rig.reason == "NODE_LOST"


def test_a_helper_serves_until_the_others_have_saved_for_a_stop(rig):
    rig.command(**SUSPEND)
    rig.report([0, 1], "RUNNING", pause={"number": 1, "phase": "PAUSE_PHASE_PAUSED"})
    assert [(order.signal, order.pause.number) for order in rig.orders] == [
        (True, 1),
        (True, 1),
        (False, 0),
    ]
    rig.report([2], "RUNNING", faults=[CRASH])
    rig.wait(30)
    assert not rig.orders[0].stop
    rig.report([0, 1], "SUCCEEDED", stopped=True)
    assert rig.orders[2].stop
    assert not rig.orders[2].completed
    rig.clean()
    assert rig.reason == "SUSPENDED"


def test_a_helpers_metrics_are_shown_but_its_steps_hold_nothing_back(rig):
    library = {"attached": 1, "world_size": 2, "steps": True, "progress": {"step": 50}}
    rig.report([0, 1], "RUNNING", library=library)
    rig.report([2], "RUNNING", library={"progress": {"step": 3, "metrics": {"accuracy": 0.5}}})
    rig.command(**SUSPEND)
    rig.report([0, 1], "RUNNING", library=library | {"fence": 1, "highest_step": 51})
    progress = rig.gang.report.training.progress
    assert (progress.step, dict(progress.metrics)) == (50, {"accuracy": 0.5})
    assert rig.orders[0].fence.after_step == 51


def test_a_job_does_not_succeed_without_its_helpers_files(rig):
    rig.report([0, 1], "SUCCEEDED")
    rig.handle(ContainerExited(2, ""))
    rig.clean([0, 1])
    assert rig.reason == "NODE_LOST"
    assert "Worker 2 (ps) on n2 was lost before it had stored its files." in rig.outcome.message


@pytest.mark.parametrize(("worker", "is_stopped"), [({}, True), ({"helper": False}, False)])
def test_tensorflow_workers_that_outlast_their_chief_are_stopped_by_default(worker, is_stopped):
    roles = [{"name": "chief"}, {"name": "worker", **worker}, {"name": "ps"}]
    spec = {"launcher": "LAUNCHER_TENSORFLOW", "roles": roles}
    rig = GangRig(3, roles=("chief", "worker", "ps"), spec=spec).start()
    rig.wait(60)
    rig.report([0], "SUCCEEDED")
    rig.wait(int(SERVING_WAIT_S))
    assert not rig.orders[1].stop
    rig.wait(1)
    assert rig.orders[1].stop == is_stopped
    if is_stopped:
        rig.clean()
        assert (rig.reason, rig.outcome.training.warnings) == ("COMPLETED", [SERVING_WARNING])
