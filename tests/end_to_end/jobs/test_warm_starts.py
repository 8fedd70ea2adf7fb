"""Masters and containers that serve several jobs, as real processes of the local backend."""

import shutil

import pytest
from harness import LocalCluster, until
from warm_starts import (
    application_of,
    containers_of,
    hand_over,
    submit_littering,
    submit_looking,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with LocalCluster(tmp_path / "home", local={"nodes": 2, "gpus": 4, "early_masters": 1}) as own:
        yield own
        # LocalCluster then starts a new scheduler, which dismisses the idle masters.
        own.cancel_all()
        own.kill()


def workers(cluster):
    """The worker processes without their supervisors, which have the same command line."""
    both = cluster.containers("yarn_gpu.worker")
    return {process for process in both if process.parent() in both}


def test_the_next_job_takes_over_the_containers_and_finds_nothing_of_the_last(cluster, tmp_path):
    before = []
    first, second = hand_over(cluster, tmp_path, lambda: before.append(workers(cluster)))
    assert len(workers(cluster) - before[-1]) == 2
    # The application that was started for it runs on, but has nothing to do with its folder.
    cluster.client.delete(first)

    (tmp_path / "gate").touch()
    cluster.succeeds(second)
    until(lambda: not cluster.containers("yarn_gpu.worker"))
    cluster.client.delete(second)


def test_a_container_whose_own_files_were_changed_is_replaced(cluster, tmp_path):
    first = submit_littering(cluster, tmp_path / "first", also="chmod 644 ../worker.json")
    second = submit_looking(cluster, tmp_path / "first")
    (tmp_path / "first").touch()
    assert not containers_of(cluster, second) & containers_of(cluster, first)
    assert len(cluster.succeeds(second)["allocations"]) == 1


def test_a_worker_and_its_ranks_do_not_outlive_their_supervisor(cluster, gate):
    job = cluster.gated(gate, resources={"gpus": 1})
    cluster.until_printed(job, "up")
    [worker], ranks = workers(cluster), set(cluster.ranks(job))
    worker.parent().kill()
    until(lambda: worker not in cluster.containers("yarn_gpu.worker"))
    until(lambda: not ranks & set(cluster.ranks(job)))
    status = cluster.until(job, lambda status: status["attempts"][0]["end_reason"])
    assert status["attempts"][0]["end_reason"] == "NODE_LOST"


@pytest.mark.extended
def test_a_restored_scheduler_finds_which_job_an_application_has_gone_on_to(cluster, tmp_path):
    config, backup = ("--config", cluster.home / "scheduler.yaml"), tmp_path / "backup"

    def back_up():
        backup.unlink(missing_ok=True)
        cluster.run("backup", *config, backup)

    first, second = hand_over(cluster, tmp_path, back_up)
    application = application_of(cluster, second)
    cluster.kill()
    for path in cluster.state_dir.iterdir():
        if path.name not in ("containers", "jobs"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    cluster.run("restore", *config, backup)
    cluster.start()
    cluster.run("restore", *config, "--confirm")

    cluster.succeeds(first)
    cluster.until(second, lambda status: f"still runs as {application}" in status["message"])
    late = cluster.submit("true", resources={"gpus": 1})
    assert cluster.status(late)["state"] == "PENDING"
    (tmp_path / "gate").touch()
    assert [len(cluster.succeeds(job)["attempts"]) for job in (first, second, late)] == [1, 1, 1]
