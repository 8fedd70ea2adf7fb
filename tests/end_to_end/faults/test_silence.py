"""Processes that freeze rather than die, so that only heartbeats can tell."""

import contextlib
import time

import psutil
import pytest
from harness import LocalCluster, until
from trainers import ALONE

from yarn_gpu_scheduler.state.journal import Journal

pytestmark = pytest.mark.slow


def alone(cluster, folder, workers=2):
    folder.mkdir()
    job = cluster.submit(["python", "alone.py", str(folder)], {"alone.py": ALONE}, workers=workers)
    cluster.until_printed(job, "up", workers)
    return job


def test_a_frozen_worker_or_master_costs_no_retry_and_never_runs_beside_its_successor(tmp_path):
    with LocalCluster(tmp_path / "home", silence_timeout="8s") as cluster:
        first = alone(cluster, tmp_path / "a")
        worker, (other,) = cluster.worker(1), cluster.containers("yarn_gpu.master")
        second = alone(cluster, tmp_path / "b")
        (master,) = set(cluster.containers("yarn_gpu.master")) - {other}
        worker.suspend()
        master.suspend()
        for job, folder, reason in ((first, "a", "NODE_LOST"), (second, "b", "MASTER_LOST")):
            until(lambda job=job: len(cluster.status(job)["attempts"]) == 2)
            (tmp_path / folder / "gate").touch()
            lost, last = cluster.succeeds(job)["attempts"]
            assert (lost["end_reason"], last["end_reason"]) == (reason, "COMPLETED")
            assert "was silent for" in lost["message"]


def test_a_frozen_scheduler_kills_no_healthy_job(tmp_path):
    """It is away for longer than it gives a silent master, and than a master's lease."""
    with LocalCluster(tmp_path / "home", silence_timeout="8s") as cluster:
        job = cluster.submit(f"echo up; sleep 35; touch {tmp_path}/late; sleep 3")
        cluster.until_printed(job, "up")
        scheduler = psutil.Process(cluster.scheduler.pid)
        scheduler.suspend()
        try:
            until((tmp_path / "late").exists)
        finally:
            scheduler.resume()
        assert len(cluster.succeeds(job)["attempts"]) == 1


def test_a_pause_of_30_s_costs_no_work_by_default(tmp_path):
    """Four jobs: the master, the worker, the worker and its shim, or every process is paused."""
    with LocalCluster(tmp_path / "home") as cluster:
        jobs, paused = [], []
        for part in ("master", "worker", "shim", "node"):
            others = set(cluster.containers("yarn_gpu.master"))
            jobs.append(alone(cluster, tmp_path / part, workers=1))
            (master,) = set(cluster.containers("yarn_gpu.master")) - others
            (worker,) = master.children()
            everyone = [master, *master.children(recursive=True)]
            parts = {"master": [master], "worker": [worker], "shim": [worker, *worker.children()]}
            paused += parts.get(part, everyone)
        for process in paused:
            process.suspend()
        try:
            time.sleep(30)
        finally:
            for process in paused:
                process.resume()
        for job, part in zip(jobs, ("master", "worker", "shim", "node"), strict=True):
            (tmp_path / part / "gate").touch()
            assert [a["end_reason"] for a in cluster.succeeds(job)["attempts"]] == ["COMPLETED"]


@pytest.mark.parametrize("victim", ["yarn_gpu.master", "yarn_gpu.worker"])
def test_the_gpus_of_a_process_that_exits_come_free_without_its_leases(tmp_path, victim):
    with LocalCluster(tmp_path / "home", silence_timeout="5m") as cluster:
        job = alone(cluster, tmp_path / "a")
        cluster.containers(victim)[0].kill()
        cluster.until(job, lambda status: len(status["attempts"]) == 2, 120)
        (tmp_path / "a/gate").touch()
        cluster.succeeds(job)


def test_workers_leave_as_soon_as_their_master_has_exited(tmp_path):
    """With no scheduler, nothing else ends them."""
    with LocalCluster(tmp_path / "home", silence_timeout="5m") as cluster:
        job = alone(cluster, tmp_path / "a")
        cluster.kill()
        cluster.containers("yarn_gpu.master")[0].kill()
        until(lambda: not cluster.containers("yarn_gpu.worker") and not cluster.ranks(job), 60)


def test_workers_that_are_ended_return_their_leases_without_their_master(tmp_path):
    with LocalCluster(tmp_path / "home", silence_timeout="5m") as cluster:
        alone(cluster, tmp_path / "a")
        (master,) = cluster.containers("yarn_gpu.master")
        master.suspend()
        for worker in cluster.containers("yarn_gpu.worker"):
            worker.terminate()
        with contextlib.closing(Journal(cluster.state_dir / "journal.db")) as journal:
            until(lambda: journal.job("1").allocation.gone_workers == (0, 1), 60)
        master.kill()
