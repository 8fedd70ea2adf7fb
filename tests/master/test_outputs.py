"""How long a gang waits for its outputs."""

from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.master.gang.events import Published
from yarn_gpu.v1.job_pb2 import EndReason


def upload_for(rig, most_s, **fields):
    """The last capture of the checkpoint folder goes ahead meanwhile."""
    rig.report([0], "SUCCEEDED", **fields)
    rig.report([0], "CLEAN", storing_files=True, **fields)
    saves = [{"id": rig.orders[0].open_saves[0], "phase": "SAVE_PHASE_DONE"}]
    rig.report([0], "CLEAN", storing_files=True, saves=saves, **fields)
    rig.handle(Published(None))
    while rig.reason == "UNSPECIFIED" and rig.now_s < most_s:
        rig.report([0], "CLEAN", storing_files=True, transferred_bytes=rig.now_s, **fields)
        rig.wait(1)


def test_a_gang_that_has_finished_waits_for_its_outputs_and_passes_on_their_loss():
    rig = GangRig(workers=1).start()
    upload_for(rig, 100)
    assert rig.reason == "UNSPECIFIED"
    rig.report([0], "CLEAN", warnings=["could not store its outputs: no space."])
    assert rig.reason == "COMPLETED"
    assert rig.outcome.training.warnings == [
        "Worker 0 on n0 could not store its outputs: no space."
    ]


@pytest.mark.parametrize(
    ("stop", "grace_s", "stopped", "allowed_s"),
    [
        ("PREEMPTED", 60, True, 60),
        ("TIME_SLICE", 60, True, 60),
        ("PREEMPTED", None, True, 5),
        ("TIME_LIMIT", 60, True, 65),
        ("CANCELLED", None, True, 30),
        # Its ranks finish first. It runs again, since its results would be lost.
        ("PREEMPTED", 60, False, 60),
    ],
)
def test_outputs_do_not_hold_up_a_stop_for_long(stop, grace_s, stopped, allowed_s):
    rig = GangRig(workers=1, spec={"checkpoint": {"keep": 1}} if grace_s else {}).start()
    grace = timedelta(seconds=grace_s) if grace_s else None
    rig.command(stop=EndReason.Value(f"END_REASON_{stop}"), grace=grace, is_awaited=True)
    upload_for(rig, 100, stopped=stopped)
    assert (rig.reason, rig.now_s) == (stop, allowed_s)
    assert rig.outcome.training.warnings == ["Worker 0 on n0 had no time to store all its files."]
