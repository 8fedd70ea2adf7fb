"""Every rank has finished, and then the cluster fails before their files are stored."""

import pytest
from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited
from yarn_gpu.master.gang import events as ev
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.job_pb2 import END_REASON_MASTER_LOST

LIBRARY = {"attached": 1, "world_size": 2, "steps": True}


def part(phase):
    return [{"id": {"step": 9}, "phase": f"SAVE_PHASE_{phase}"}]


def finished():
    rig = GangRig(workers=2).start()
    for phase in ("SUCCEEDED", "CLEAN"):
        rig.report([0, 1], phase, library=LIBRARY, saves=part("UPLOADING"))
    return rig


def test_a_worker_that_is_lost_during_the_last_upload_is_not_the_jobs_fault():
    rig = finished()
    rig.report([0], "CLEAN", library=LIBRARY, saves=part("DONE"))
    rig.handle(ContainerExited(1, ""))
    rig.handle(ev.Published(None))
    assert rig.reason == "NODE_LOST"


def test_a_master_that_gives_up_the_last_save_reports_no_completion():
    rig = finished()
    rig.handle(ev.MasterFailed(END_REASON_MASTER_LOST, "It lost its lease."))
    assert rig.reason == "MASTER_LOST"


def test_a_plain_command_whose_folder_was_lost_with_its_worker_has_not_completed():
    rig = GangRig(workers=2, spec={"checkpoint": {"keep": 1}}).start()
    rig.report([0, 1], "SUCCEEDED")
    rig.handle(ContainerExited(1, ""))
    rig.report([0], "CLEAN")
    assert rig.reason == "NODE_LOST"


def test_a_report_from_a_replaced_stream_opens_no_settled_save_again():
    rig = GangRig(workers=2).start()
    rig.report([0, 1], "RUNNING", library=LIBRARY, saves=part("DONE"))
    old = ev.WorkerReported(rig.reports[0], rig.now_s)
    rig.handle(ev.Published(Checkpoint(name="step-9")))
    rig.wait(1)
    rig.report([0, 1], "RUNNING", library=LIBRARY)
    rig.handle(old)
    assert not rig.orders[1].open_saves


def test_a_worker_that_wakes_up_does_not_reopen_a_save_that_failed_without_it():
    rig = GangRig(workers=2).start()
    rig.report([0], "RUNNING", library=LIBRARY, saves=part("DONE"))
    rig.wait(10, silent=[1])
    assert [publish.parts for publish in rig.published] == [()]
    rig.handle(ev.Published(None))
    rig.report([0], "RUNNING", library=LIBRARY)
    rig.report([1], "RUNNING", library=LIBRARY, saves=part("WRITING"))
    assert not rig.orders[0].open_saves


@pytest.mark.parametrize(("workers", "reason"), [([0, 1], "COMPLETED"), ([0], "TIME_LIMIT")])
def test_a_time_limit_does_not_fail_ranks_whose_end_is_reported_late(workers, reason):
    rig = GangRig(workers=2).start(run_for={"seconds": 3}, run_for_reason="END_REASON_TIME_LIMIT")
    rig.wait(3)
    assert all(order.stop for order in rig.orders)
    for worker in (0, 1):
        rig.report([worker], "CLEAN", finished=worker in workers)
    rig.clean()
    assert rig.reason == reason


def test_a_full_store_is_not_the_jobs_fault_if_its_master_ends_the_wait_early():
    rig = GangRig(workers=1).start()
    rig.report([0], "SUCCEEDED", storing_files=True)
    rig.handle(ev.MasterFailed(END_REASON_MASTER_LOST, "It lost its lease."))
    rig.report([0], "CLEAN", files_error="could not store its files: the quota is exceeded.")
    assert rig.reason == "STORAGE_LOST"
