"""A gang whose store is out of service keeps its containers, up to the operator's timeout."""

from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.master.gang import events as ev
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint

LIBRARY = {"attached": 1, "world_size": 1, "steps": True}
SAFE_MODE = "HDFS is in safe mode"


def save(phase):
    return {
        "library": LIBRARY,
        "saves": [{"id": {"step": 9}, "phase": f"SAVE_PHASE_{phase}", "stops": True}],
    }


def gang():
    return GangRig(workers=1, storage_timeout_s=1800, spec={"checkpoint": {"keep": 1}}).start()


def test_a_stops_save_outlasts_its_grace_and_the_outage_is_not_taken_for_a_slow_save():
    rig = gang()
    rig.report([0], "RUNNING", library=LIBRARY)
    rig.command(stop=job_pb2.END_REASON_PREEMPTED, grace=timedelta(seconds=10))
    rig.report([0], "SUCCEEDED", stopped=True, storage_wait=SAFE_MODE, **save("UPLOADING"))
    rig.wait(1500)
    assert (rig.reason, rig.gang.report.storage_wait) == ("UNSPECIFIED", SAFE_MODE)
    rig.report([0], "CLEAN", stopped=True, **save("DONE"))
    rig.handle(ev.Published(Checkpoint(name="step-9", step=9)))
    assert (rig.reason, rig.outcome.training.checkpoint.name) == ("PREEMPTED", "step-9")
    assert not rig.outcome.training.warnings
    assert rig.outcome.training.save_time.seconds < 5
    assert rig.outcome.storage_wait_s == pytest.approx(1500, abs=2)


def finished_in_an_outage():
    rig = GangRig(workers=1, storage_timeout_s=1800).start()
    rig.report([0], "SUCCEEDED", storing_files=True, storage_wait=SAFE_MODE)
    rig.wait(1700)
    assert (rig.reason, rig.orders[0].give_up_storage) == ("UNSPECIFIED", False)
    return rig


def test_a_finished_gang_succeeds_once_its_files_are_stored():
    rig = finished_in_an_outage()
    rig.clean()
    assert rig.reason == "COMPLETED"


def test_past_the_timeout_a_finished_gang_has_not_succeeded_and_says_why():
    rig = finished_in_an_outage()
    rig.wait(110)
    assert rig.orders[0].give_up_storage
    rig.wait(60)
    assert rig.reason == "STORAGE_LOST"
    assert f"gave up waiting for storage after 30m: {SAFE_MODE}" in rig.outcome.training.warnings[0]


def test_a_cancel_ends_the_wait_soon():
    rig = finished_in_an_outage()
    rig.command(stop=job_pb2.END_REASON_CANCELLED)
    rig.wait(35)
    assert rig.orders[0].give_up_storage


def test_a_running_gang_gives_up_only_a_save_and_waits_anew_when_it_ends():
    rig = gang()
    rig.report([0], "RUNNING", storage_wait=SAFE_MODE)
    rig.wait(2000)
    assert not rig.orders[0].give_up_storage
    uploading = [{"id": {"step": 9}, "phase": "SAVE_PHASE_UPLOADING"}]
    rig.report([0], "RUNNING", storage_wait=SAFE_MODE, library=LIBRARY, saves=uploading)
    rig.wait(1810)
    assert (rig.reason, rig.orders[0].give_up_storage) == ("UNSPECIFIED", True)
    rig.report([0], "SUCCEEDED", storage_wait=SAFE_MODE, storing_files=True)
    assert not rig.orders[0].give_up_storage


def test_a_download_that_waits_outlasts_the_start_timeout():
    rig = GangRig(workers=1, storage_timeout_s=1800)
    rig.report([0], "PREPARING", storage_wait=SAFE_MODE)
    rig.wait(600)
    assert rig.start().gang.report.attempt == 1


def test_orders_do_not_grow_with_the_files_of_the_checkpoint():
    files = [{"path": f"shards/{number}", "sha256": "0" * 64} for number in range(30_000)]
    rig = GangRig(workers=256)
    rig.handle(ev.FolderClaimed([Checkpoint(name="step-5", files=files)], {"step-5": 7}))
    assert {(order.restore.name, order.restore_record) for order in rig.orders} == {("step-5", 7)}
    assert max(order.ByteSize() for order in rig.orders) < 100


def test_only_one_worker_lists_the_files_that_all_have_only_restored():
    rig = GangRig(workers=4)
    rig.report([0, 3], "READY")
    rig.report([1, 2], "READY", keeps_checkpoint_dir=True)
    rig.command(attempt=1, workers=[{}] * 4)
    assert [order.start.omits_restored_files for order in rig.orders] == [False, False, True, True]


def upload_slowly(rig, seconds):
    for _ in range(seconds):
        sent_bytes = rig.reports[0].transferred_bytes + 1
        rig.report([0], "CLEAN", stopped=True, transferred_bytes=sent_bytes, **save("UPLOADING"))
        rig.wait(1)


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_slow_upload_outlasts_the_grace_unless_another_job_waits_for_the_gpus(is_awaited):
    rig = gang()
    rig.report([0], "RUNNING", library=LIBRARY)
    rig.command(stop=job_pb2.END_REASON_SUSPENDED, grace=timedelta(seconds=10))
    rig.report([0], "SUCCEEDED", stopped=True, **save("UPLOADING"))
    upload_slowly(rig, 300)
    assert (rig.reason, bool(rig.gang.report.storage_wait)) == ("UNSPECIFIED", True)
    if is_awaited:
        rig.command(is_awaited=True)
        rig.wait(1)
    else:
        rig.report([0], "CLEAN", stopped=True, **save("DONE"))
        rig.handle(ev.Published(Checkpoint(name="step-9", step=9)))
    assert (rig.reason, bool(rig.outcome.training.warnings)) == ("SUSPENDED", is_awaited)
    assert rig.outcome.training.save_time.seconds >= 300
