"""A job that uses the library and keeps other files too, while the store takes no writes."""

import msgspec
import pytest

from simulation.scenes import staged
from simulation.scripts import SCRATCH, Script
from yarn_gpu.spec import CheckpointPolicy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("outage_s", range(8, 24, 2))
def test_files_that_several_saves_upload_at_once_outlive_the_pruning_of_those_saves(outage_s):
    with staged() as scene:
        user_job = scene.submit(0, "job", 7, saves=True, scratch=(SCRATCH,))
        user_job.spec = msgspec.structs.replace(user_job.spec, checkpoint=CheckpointPolicy(keep=1))
        scene.users.scripts["job"] = Script(7, 0.8, True, 2, True, False, False, result_in="work")

        def enter_safe_mode(moment, _application):
            if moment == "start":
                scene.storage.refusals.append("safe mode")
                scene.clock.after(outage_s, scene.storage.refusals.clear)

        scene.faults.moment = enter_safe_mode
        scene.play()
        job = scene.job(user_job)
        assert (job.state, len(job.attempts)) == ("SUCCEEDED", 1)
