"""How the master has a plain command paused, captured and signalled."""

from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited
from yarn_gpu.master.gang import events as ev
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint

SPEC = {"checkpoint": {"keep": 1}}


def tell(rig, workers, phase, **fields):
    pause = {"number": rig.orders[0].pause.number, "phase": f"PAUSE_PHASE_{phase}", **fields}
    rig.report(workers, "RUNNING", pause=pause)


def paused():
    rig = GangRig(workers=2, save_every_s=5, spec=SPEC).start()
    rig.wait(5)
    for phase in ("QUIET", "PAUSED"):
        tell(rig, [0, 1], phase)
    return rig


def part(rig, phase, **fields):
    return [{"id": rig.orders[0].open_saves[0], "phase": f"SAVE_PHASE_{phase}", **fields}]


def test_ranks_are_paused_only_once_all_are_quiet_and_again_after_a_miss():
    rig = GangRig(workers=2, save_every_s=5, spec=SPEC).start()
    rig.wait(5)
    tell(rig, [0], "QUIET")
    assert (rig.orders[0].pause.number, rig.orders[0].pause.hold) == (1, False)
    tell(rig, [1], "QUIET")
    tell(rig, [0], "PAUSED")
    assert (rig.orders[0].pause.hold, list(rig.orders[0].open_saves)) == (True, [])
    tell(rig, [1], "MISSED")
    assert (rig.orders[0].pause.number, rig.orders[0].pause.hold) == (2, False)


def test_no_rank_goes_on_until_every_worker_has_noted_its_files():
    rig = paused()
    rig.report([0], "RUNNING", saves=part(rig, "UPLOADING"))
    assert rig.orders[0].pause.hold
    rig.report([1], "RUNNING", saves=part(rig, "UPLOADING"))
    assert not rig.orders[0].pause.number


def test_a_capture_that_one_worker_finds_unfinished_is_dropped_and_tried_again():
    rig = paused()
    rig.report([0], "RUNNING", saves=part(rig, "DONE", changed=True))
    rig.report([1], "RUNNING", saves=part(rig, "DONE", unfinished="a save had just begun"))
    assert [publish.parts for publish in rig.published] == [()]
    rig.handle(ev.Published(None))
    assert (rig.orders[0].pause.number, list(rig.gang.report.training.warnings)) == (2, [])


def test_a_capture_that_a_save_of_the_library_has_overtaken_is_dropped():
    """Its upload waits for the store, and meanwhile the script takes its first steps and saves."""
    rig = paused()
    step = {"id": {"step": 6}, "phase": "SAVE_PHASE_DONE", "entered": 1}
    rig.report([0, 1], "RUNNING", saves=[*part(rig, "UPLOADING"), step])
    rig.handle(ev.Published(Checkpoint(name="step-6", step=6)))
    rig.report([0, 1], "RUNNING", saves=part(rig, "DONE", changed=True))
    published = [(publish.save.capture, len(publish.parts)) for publish in rig.published]
    assert published == [(False, 2), (True, 0)]


def test_a_stop_waits_half_its_grace_for_a_save_to_end():
    rig = GangRig(workers=1, spec=SPEC).start()
    rig.command(stop="END_REASON_SUSPENDED", grace=timedelta(seconds=20))
    rig.wait(9)
    assert not rig.orders[0].pause.hold
    rig.wait(1)
    assert (rig.orders[0].pause.hurry, rig.orders[0].signal) == (True, False)
    tell(rig, [0], "PAUSED")
    assert rig.orders[0].signal


def test_a_file_that_keeps_every_capture_waiting_is_named():
    rig = GangRig(workers=1, spec=SPEC).start()
    rig.command(save_request=1)
    tell(rig, [0], "UNSPECIFIED", obstacle="cache.bin is still being written")
    rig.wait(180)
    training = rig.gang.report.training
    assert (training.save_answered, "since cache.bin is" in training.save_error) == (1, True)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"files_error": "could not store its files: no space."}, "FILES_NOT_STORED"),
        ({"files_error": "could not store its files.", "files_outage": True}, "STORAGE_LOST"),
        ({"over_limit": "wrote too much."}, "FILES_NOT_STORED"),
        ({"over_limit": "wrote too much.", "has_results": True}, "COMPLETED"),
        ({"storing_files": True}, "NODE_LOST"),
    ],
)
def test_a_gang_has_completed_only_if_its_results_are_stored(fields, reason):
    rig = GangRig(workers=1).start()
    for phase in ("SUCCEEDED", "CLEAN"):
        rig.report([0], phase, **fields)
    rig.report([0], "CLEAN", saves=part(rig, "DONE"), **fields)
    rig.handle(ev.Published(None))
    rig.handle(ContainerExited(0, ""))
    assert rig.reason == reason
