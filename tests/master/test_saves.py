from datetime import timedelta

from gang_harness import GangRig

from yarn_gpu.master.gang import events as ev
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint

STOP = {"stop": "END_REASON_SUSPENDED", "grace": timedelta(seconds=20)}


def library(**fields):
    return {"attached": 1, "world_size": 2, "steps": True, **fields}


def part(phase):
    return [{"id": {"step": 12}, "phase": f"SAVE_PHASE_{phase}", "stops": True, "entered": 1}]


def fenced():
    rig = GangRig(workers=2).start()
    rig.report([0, 1], "RUNNING", library=library())
    rig.command(**STOP)
    return rig


def test_the_highest_step_is_announced_only_once_every_worker_has_fenced():
    rig = fenced()
    rig.report([0], "RUNNING", library=library(fence=1, highest_step=10))
    assert not rig.orders[0].fence.HasField("after_step")
    rig.report([1], "RUNNING", library=library(fence=1, highest_step=11))
    assert [(order.fence.after_step, order.fence.stops) for order in rig.orders] == [(11, True)] * 2


def test_no_fence_is_set_until_every_rank_has_attached():
    rig = GangRig(workers=2).start()
    rig.report([0], "RUNNING", library=library())
    rig.command(**STOP)
    assert (rig.orders[0].fence.number, rig.orders[0].signal) == (0, False)
    rig.report([1], "RUNNING", library=library())
    assert rig.orders[0].fence.number == 1


def test_no_rank_exits_until_all_have_saved_and_the_gang_ends_only_once_published():
    rig = fenced()
    rig.report([0], "RUNNING", library=library(), saves=part("DONE"))
    assert not rig.orders[0].release
    rig.report([1], "RUNNING", library=library(), saves=part("UPLOADING"))
    assert (rig.orders[0].release, rig.published) == (True, [])
    for phase in ("SUCCEEDED", "CLEAN"):
        rig.report([0, 1], phase, library=library(), saves=part("DONE"), stopped=True)
    assert (len(rig.published), rig.reason) == (1, "UNSPECIFIED")
    rig.handle(ev.Published(Checkpoint(name="step-12")))
    assert (rig.reason, rig.outcome.training.checkpoint.name) == ("SUSPENDED", "step-12")


def test_a_rank_that_never_attaches_is_named_as_the_reason_for_no_saves():
    rig = GangRig(workers=2, save_every_s=5).start()
    rig.report([0], "RUNNING", library=library())
    rig.wait(40)
    assert rig.gang.report.training.warnings == [
        "It cannot save: 1 of 2 ranks have called attach()."
    ]


def test_a_timed_save_that_the_script_ignores_is_not_the_last():
    rig = GangRig(workers=2, save_every_s=5).start()
    rig.report([0, 1], "RUNNING", library=library())
    rig.wait(5)
    rig.report([0, 1], "RUNNING", library=library(fence=1, served=1))
    rig.wait(6)
    assert rig.orders[0].fence.number == 2


def test_a_slow_rank_is_taken_for_a_bystander_only_when_the_grace_is_nearly_over():
    rig = fenced()
    rig.report([0], "RUNNING", library=library(), saves=part("DONE"))
    rig.wait(14)
    assert not rig.orders[1].lone_saver
    rig.wait(1)
    assert rig.orders[1].lone_saver


def test_a_gang_that_finishes_first_has_completed():
    rig = fenced()
    for phase in ("SUCCEEDED", "CLEAN"):
        rig.report([0, 1], phase, library=library())
    assert rig.reason == "COMPLETED"


def test_the_grace_bounds_the_upload_too_if_another_job_waits():
    rig = fenced()
    rig.command(is_awaited=True)
    for second in range(20):
        assert not rig.orders[0].kill
        rig.report(
            [0, 1], "RUNNING", library=library(), saves=part("UPLOADING"), transferred_bytes=second
        )
        rig.wait(1)
    rig.report([0, 1], "CLEAN", library=library(), saves=part("UPLOADING"))
    assert (rig.reason, rig.published, rig.outcome.training.save_time.seconds) == (
        "SUSPENDED",
        [],
        20,
    )


def test_a_download_that_makes_progress_trips_no_start_timeout_and_a_stalled_one_does():
    rig = GangRig(workers=1)
    for count in range(1, 30):
        rig.report([0], "PREPARING", transferred_bytes=count)
        rig.wait(10)
    assert rig.reason == "UNSPECIFIED"
    rig.wait(20)
    assert rig.reason == "START_FAILED"
