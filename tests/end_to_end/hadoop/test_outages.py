"""HDFS takes no writes for a while, just when jobs have something to store."""

from pathlib import Path

import pytest
from harness import GATED
from trainers import counter, steps, until_stepping

pytestmark = pytest.mark.hadoop


def test_safe_mode_loses_no_work_and_runs_no_job_twice(yarn, tmp_path):
    gate, runs = tmp_path / "gate", tmp_path / "runs"
    keys = {"env": {"GATE": str(gate), "RUNS": str(runs)}, "resources": {"gpus": 1}}
    suspended = counter(yarn, {"step_s": 0.1}, {"grace": "8s"}, resources={"gpus": 1})
    writes = yarn.submit(f'{GATED}; echo w >> "$RUNS"; echo weights > model.pt; echo done', **keys)
    silent = yarn.submit(f'{GATED}; echo s >> "$RUNS"', **keys)
    dependent = yarn.submit("true", after={"succeeded": writes})
    until_stepping(yarn, suspended)
    yarn.until_printed(writes, "up")
    yarn.until_printed(silent, "up")

    yarn.enter_safe_mode()
    gate.touch()
    yarn.client.suspend(suspended)
    for job in (suspended, writes):
        yarn.until(job, lambda status: "safe mode" in status["message"])
    # Longer than the grace.
    yarn.run("wait", writes, "--timeout", 10, code=4)
    assert "waiting for storage" in yarn.run("status", writes).stdout
    assert not yarn.status(dependent)["allocations"]
    yarn.leave_safe_mode()

    status = yarn.until_state(suspended, "SUSPENDED")
    assert status["checkpoint"]["step"] == steps(yarn, suspended)[-1]
    for job in (writes, silent, dependent):
        assert yarn.run("wait", job).stderr == ""
    assert sorted(runs.read_text().split()) == ["s", "w"]
    folder = yarn.run("outputs", writes, "--download", tmp_path).stdout.strip()
    assert (Path(folder, "model.pt").read_text(), yarn.lines(writes)[-1]) == ("weights\n", "done")


def test_jobs_wait_with_the_true_cause_while_a_quota_is_exceeded(yarn, tmp_path):
    gate = tmp_path / "gate"
    running = yarn.submit(f"{GATED}; echo weights > model.pt", env={"GATE": str(gate)})
    yarn.until_printed(running, "up")
    yarn.set_quota("/", space_bytes=1)
    gate.touch()
    queued = yarn.submit("true")
    yarn.until(running, lambda s: s["reason"] == "AWAITING_STORAGE" and "quota" in s["message"])
    yarn.until(queued, lambda s: s["state"] == "PENDING" and "quota" in s["message"])
    yarn.clear_quota("/")
    for job in (running, queued):
        assert len(yarn.succeeds(job)["attempts"]) == 1
    assert "model.pt" in yarn.run("outputs", running).stdout
