"""SIGKILL for the scheduler, at a chosen instant."""

from pathlib import Path

import pytest
from harness import GATED, LocalCluster, until

pytestmark = pytest.mark.slow

# Python runs this as the scheduler starts. Once the file exists, the next launch is its last.
TRAP = """
import os, sys
if "serve" in sys.orig_argv:
    from yarn_gpu_scheduler.backends.local import LocalBackend
    launch = LocalBackend.launch
    def last_launch(*arguments):
        if not os.path.exists({trigger!r}):
            return launch(*arguments)
        os.unlink({trigger!r})
        if {after}:
            launch(*arguments)
        os.kill(os.getpid(), 9)
    LocalBackend.launch = last_launch
"""


@pytest.mark.parametrize("after", [False, True], ids=["before submitting", "after submitting"])
def test_a_crash_in_mid_launch_loses_no_job_place_or_result_and_doubles_none(tmp_path, after):
    trigger, starts = tmp_path / "trigger", tmp_path / "starts"
    (tmp_path / "sitecustomize.py").write_text(TRAP.format(trigger=str(trigger), after=after))

    def submit(name, gpus, then="true"):
        command = f"echo {name} >> {starts}; {GATED}; {then}"
        size = {"gpus": gpus, "cpus": 1, "memory": "1G"}
        return cluster.submit(command, env={"GATE": str(tmp_path / name)}, resources=size)

    settings = {"env": {"PYTHONPATH": str(tmp_path)}, "local": {"nodes": 1, "gpus": 4}}
    with LocalCluster(tmp_path / "home", **settings) as cluster:
        frees, fails, runs = submit("a", 2), submit("b", 1, "exit 7"), submit("c", 1)
        launched, second, third = (
            submit(name, gpus) for name, gpus in zip("def", (2, 4, 4), strict=True)
        )
        for job in (frees, fails, runs):
            cluster.until_printed(job, "up")
        outcomes = Path(cluster.status(fails)["folder"], "outcomes")
        trigger.touch()
        (tmp_path / "a").touch()
        assert cluster.scheduler.wait(90) == -9
        (tmp_path / "b").touch()
        until(lambda: any(outcomes.glob("*.json")))
        cluster.start()
        assert cluster.until_state(fails, "FAILED")["attempts"][0]["failure"]["exit_code"] == 7
        for name in "cdef":
            (tmp_path / name).touch()
        for job in (frees, runs, launched, second, third):
            assert len(cluster.succeeds(job)["attempts"]) == 1
        order = starts.read_text().split()
        assert (sorted(order[:3]), order[3:]) == (list("abc"), list("def"))


def test_stopping_the_scheduler_under_open_streams_logs_no_error(tmp_path, gate):
    with LocalCluster(tmp_path / "home") as cluster:
        job = cluster.gated(gate)
        cluster.until_printed(job, "up")
        streams = [cluster.client.watch(job), cluster.client.logs(job, follow=True)]
        assert all(next(stream) for stream in streams)
        cluster.scheduler.terminate()
        assert cluster.scheduler.wait() == 0
        assert "ERROR" not in (cluster.home / "scheduler.log").read_text()
