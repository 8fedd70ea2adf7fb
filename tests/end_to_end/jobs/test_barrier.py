"""Workers that die, freeze or are slow before their first contact."""

import pytest
from harness import LocalCluster, until

pytestmark = pytest.mark.slow

# Python runs this as worker 3 starts, before any of our code.
TRAP = """
import os, signal, time
if os.getcwd().endswith("/worker-3"):
    {action}
"""
ALL_REDUCE = (
    "python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))'"
)


def trapped(tmp_path, action, **config):
    (tmp_path / "sitecustomize.py").write_text(TRAP.format(action=action))
    return LocalCluster(tmp_path / "home", env={"PYTHONPATH": str(tmp_path)}, **config)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("os._exit(9)", "exited before its first contact. Its code was 9."),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "got its container but made no contact"),
    ],
)
def test_one_bad_worker_releases_all_four_and_no_user_code_runs(tmp_path, action, cause):
    with trapped(tmp_path, action, start_timeout="8s") as cluster:
        job = cluster.submit(f"touch {tmp_path}/ran", workers=4, resources={"gpus": 2})
        named = f"Worker 3 on simulated-2 {cause}"
        status = cluster.until(job, lambda s: any(named in a["message"] for a in s["allocations"]))
        cluster.client.cancel(job, wait=True)
        assert status["allocations"][0]["end_reason"] == "START_FAILED"
        assert status["attempts"] == []
        assert [node.free.gpus for node in cluster.client.list_nodes()] == [4, 4]
        until(lambda: not cluster.containers("yarn_gpu.worker"), 20)
        assert not (tmp_path / "ran").exists()


def test_mpi_waits_for_a_worker_that_is_thirty_seconds_late(tmp_path):
    (tmp_path / "ssh").write_text(f"#!/bin/sh\ntouch {tmp_path}/ssh-was-called; exit 255")
    (tmp_path / "ssh").chmod(0o755)
    with trapped(tmp_path, "time.sleep(30)") as cluster:
        path = f"{tmp_path}:{cluster.env['PATH']}"
        job = cluster.submit(ALL_REDUCE, launcher="mpi", workers=4, env={"PATH": path})
        status = cluster.succeeds(job)
        assert cluster.lines(job) == ["6"] * 4
        assert (len(status["allocations"]), len(status["attempts"])) == (1, 1)
        assert not (tmp_path / "ssh-was-called").exists()
