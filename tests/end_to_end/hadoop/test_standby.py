"""A pair of schedulers beside the sandbox's own, which stays idle."""

import pytest
from standby_harness import SchedulerPair

pytestmark = pytest.mark.hadoop


def test_a_standby_adopts_the_jobs_of_a_scheduler_whose_host_is_lost(
    yarn, postgres, tmp_path, gate
):
    keys = {"backend": "yarn", "job_root": "hdfs:///yarn-gpu-pair", "yarn": {"early_masters": 0}}
    with SchedulerPair(
        tmp_path / "home", postgres, env=yarn.hadoop_env, state_lease="4s", **keys
    ) as pair:
        running = pair.start().gated(gate)
        waiting = pair.submit("cat data", {"data": "its snapshot"}, after={"succeeded": [running]})
        pair.until_printed(running, "up")
        pair.settled()[0].lose_host()
        gate.touch()
        assert len(pair.client.wait(running, check=True).attempts) == 1
        pair.client.wait(waiting, check=True)
        assert pair.lines(waiting) == ["its snapshot"]
