"""The wall clock of the scheduler, its masters and their workers is set while jobs run."""

import json
import time

import pytest
from harness import LocalCluster, until

pytestmark = pytest.mark.slow

SHIFTED_CLOCK = """
import os, pathlib, time
real = time.time
time.time = lambda: real() + float(pathlib.Path(os.environ["CLOCK_SHIFT"]).read_text())
"""
HOUR_S = 3600


def test_limits_and_usage_are_unaffected_and_times_are_the_wall_clocks(tmp_path):
    def set_clock(shift_s):
        (tmp_path / "next").write_text(str(shift_s))
        (tmp_path / "next").replace(tmp_path / "shift")

    def steps_seen():
        return (cluster.home / "scheduler.log").read_text().count("The wall clock has moved")

    def assert_shown(job, shift_s):
        shown_s = cluster.client.get_job(job).submit_time.seconds
        assert shown_s == pytest.approx(time.time() + shift_s, abs=600)

    set_clock(0)
    (tmp_path / "sitecustomize.py").write_text(SHIFTED_CLOCK)
    env = {"PYTHONPATH": str(tmp_path), "CLOCK_SHIFT": str(tmp_path / "shift")}
    with LocalCluster(tmp_path / "home", env=env) as cluster:
        job = cluster.gated(tmp_path / "gate", time_limit="1h", resources={"gpus": 1})
        cluster.until_state(job, "RUNNING")
        set_clock(2 * HOUR_S)
        until(lambda: steps_seen() == 1)
        assert_shown(cluster.submit("true"), 2 * HOUR_S)

        cluster.kill()
        set_clock(5 * HOUR_S)
        cluster.start()
        short = cluster.submit("sleep 600", time_limit="2s")
        assert_shown(short, 5 * HOUR_S)
        # Not below the true time, which gRPC's own code would still see.
        set_clock(HOUR_S)
        assert cluster.until_state(short, "FAILED")["reason"] == "TIME_LIMIT"

        set_clock(9 * HOUR_S)
        until(lambda: steps_seen() == 4)
        (tmp_path / "gate").touch()
        (attempt,) = cluster.succeeds(job)["attempts"]
        assert 2 < attempt["run_time"] < 600
        assert_shown(job, 0)
        (usage,) = json.loads(cluster.run("usage", "--json").stdout)["usage"]
        assert usage["gpu_hours"] == pytest.approx(attempt["run_time"] / HOUR_S, rel=0.01)
