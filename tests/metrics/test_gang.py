"""How long a gang waits for its outputs."""

from datetime import timedelta

import pytest
from gang_harness import GangRig

from yarn_gpu.master.events import Published
from yarn_gpu.v1.job_pb2 import END_REASON_PREEMPTED


def test_a_gang_that_has_finished_waits_for_its_outputs_and_passes_on_their_loss():
    rig = GangRig(workers=2).start()
    rig.report([0, 1], "SUCCEEDED")
    rig.report([0], "CLEAN")
    for count in range(1, 100):
        rig.report([1], "CLEAN", storing_outputs=True, transferred_bytes=count)
        rig.wait(1)
    assert rig.reason == "UNSPECIFIED"
    rig.report([1], "CLEAN", losses=["could not store its outputs: no space."])
    assert rig.reason == "COMPLETED"
    (warning,) = rig.outcome.training.warnings
    assert warning.startswith("Worker 1 on ")
    assert warning.endswith("could not store its outputs: no space.")


@pytest.mark.parametrize(("grace", "allowed_s"), [(timedelta(seconds=60), 65), (None, 30)])
def test_outputs_hold_up_neither_the_last_save_nor_for_long_a_stop(grace, allowed_s):
    rig = GangRig(workers=1, spec={"checkpoint": {"keep": 1}} if grace else {}).start()
    rig.command(stop=END_REASON_PREEMPTED, grace=grace)
    rig.report([0], "SUCCEEDED", stopped=True)
    rig.report([0], "CLEAN", stopped=True, storing_outputs=True)
    if grace:
        saves = [{"id": rig.orders[0].open_saves[0], "phase": "SAVE_PHASE_DONE"}]
        rig.report([0], "CLEAN", stopped=True, storing_outputs=True, saves=saves)
        rig.handle(Published(None))
    while rig.reason == "UNSPECIFIED":
        rig.report([0], "CLEAN", stopped=True, storing_outputs=True, transferred_bytes=rig.now_s)
        rig.wait(1)
    assert (rig.reason, rig.now_s) == ("PREEMPTED", allowed_s)
    assert rig.outcome.training.warnings == ["Worker 0 on n0 had no time to store all its outputs."]
