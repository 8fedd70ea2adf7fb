"""Jobs that compete for the GPUs of a real scheduler on the local backend."""

import json
import time
from datetime import datetime

import pytest
from giving_way import give_way, resumed_whole, submit_saver
from harness import LocalCluster
from trainers import suspend, until_stepping

pytestmark = pytest.mark.slow

NODE = {"resources": {"gpus": 4}}


def why(cluster, job):
    return json.loads(cluster.run("why", job, "--json").stdout)


def test_a_job_that_started_early_gives_way_and_loses_no_step(cluster, tmp_path):
    give_way(cluster, tmp_path)


def test_an_urgent_job_stops_one_that_can_save(cluster, gate, tmp_path):
    plain = cluster.gated(gate, **NODE)
    saver = submit_saver(cluster, workers=2, resources={"gpus": 2})
    urgent = cluster.gated(tmp_path / "urgent", priority=1, **NODE)
    cluster.until_state(urgent, "RUNNING")
    waiting = cluster.status(saver)
    assert (waiting["state"], urgent in waiting["message"]) == ("PENDING", True)
    (tmp_path / "urgent").touch()
    resumed_whole(cluster, saver)
    gate.touch()
    assert len(cluster.succeeds(plain)["attempts"]) == 1


def test_a_job_starts_smaller_and_keeps_that_size_until_its_owner_changes_it(cluster, gate):
    other = cluster.gated(gate, **NODE)
    job = submit_saver(cluster, workers=4, min_workers=1, resources={"gpus": 2})
    text = cluster.run("status", job).stdout
    assert "2 of the 4 asked for" in text
    assert "min_workers" in text
    cluster.run("cancel", other)
    for change, workers in ("priority=1", 2), ("workers=4", 4):
        suspend(cluster, job)
        cluster.run("resume", job, "--set", change)
        until_stepping(cluster, job, attempt=len(cluster.status(job)["allocations"]))
        status = cluster.status(job)
        assert status["workers"] == len(status["attempts"][-1]["workers"]) == workers
        assert bool(status["warnings"]) == (workers == 2)


@pytest.fixture
def reserving(tmp_path):
    with LocalCluster(tmp_path / "home", reserve_after="0s") as cluster:
        yield cluster


def test_why_gives_the_position_the_cause_and_an_estimate(reserving, gate):
    cluster = reserving
    file = cluster.job_file("true", workers=2, **NODE)
    dry_run = cluster.run("submit", file, "--dry-run", "--json")
    assert dry_run.stderr == "The job would start now, on simulated-1, simulated-2.\n"
    assert json.loads(dry_run.stdout)["workers"] == 2

    running = cluster.gated(gate, time_limit="1h", **NODE)
    cluster.until_state(running, "RUNNING")
    gang = cluster.submit("true", workers=2, **NODE)
    watched = cluster.client.watch(gang, timeout_s=60)
    assert "4 GPUs free" in next(watched).message
    behind = cluster.submit("true", resources={"gpus": 1})

    first, second = why(cluster, gang), why(cluster, behind)
    assert (first["position"], first["reason"]) == (1, "GPUS")
    assert first["message"] == (
        "It needs 8 GPUs, and the cluster has 4 GPUs free. It has waited for reserve_after, so "
        "nodes simulated-1, simulated-2 are reserved for it."
    )
    assert 3500 < datetime.fromisoformat(first["start_time"]).timestamp() - time.time() < 3900
    assert (second["position"], second["reason"], second["start_time"]) == (2, "QUEUE_ORDER", None)
    assert "no time limit" in second["no_estimate"]
    assert why(cluster, running)["position"] is None
    assert "Estimated start: 20" in cluster.run("why", gang).stdout
    assert "QUEUE_ORDER" in cluster.run("list").stdout
    assert "would wait at position 3" in cluster.run("submit", file, "--dry-run").stderr
    assert next(cluster.client.list_jobs()).id == behind

    # Nothing happens to the gang itself, yet whoever watches it hears the new numbers.
    cluster.gated(gate, time_limit="10m", resources={"gpus": 1})
    assert "3 GPUs free" in next(watched).message


def test_why_marks_an_estimate_from_finished_jobs_as_a_guess(cluster, gate):
    cluster.succeeds(cluster.submit("true"))
    cluster.until_state(cluster.gated(gate, **NODE), "RUNNING")
    gang = cluster.submit("true", workers=2, **NODE)
    assert why(cluster, gang)["start_is_guess"]
    assert "This is a guess from the run times of finished jobs." in cluster.run("why", gang).stdout


def test_queues_and_nodes_are_as_the_operator_described_them(tmp_path, gate):
    config = {
        "policy": "fair",
        "queues": {"default": {}, "small": {"max_gpus": 2, "node_label": "old"}},
        "nodes": {
            "*": {"gpu_model": "A100", "gpu_memory": "80GiB"},
            "*-2": {"label": "old", "gpu_memory": "16GiB"},
        },
    }
    with LocalCluster(tmp_path / "home", **config) as cluster:
        first, second = (cluster.gated(gate, queue="small", resources={"gpus": 2}) for _ in "12")
        capped = cluster.status(second)
        assert (capped["reason"], "capped at 2 GPUs" in capped["message"]) == ("QUEUE_CAP", True)
        large = cluster.submit(
            "true", resources={"gpus": 1, "gpu_model": "a100", "min_gpu_memory": "40GiB"}
        )
        away = cluster.submit("true", avoid_nodes=["simulated-1"])
        gate.touch()
        jobs = (first, second, large, away)
        nodes = [cluster.succeeds(job)["attempts"][0]["workers"][0]["node"] for job in jobs]
        assert nodes == ["simulated-2", "simulated-2", "simulated-1", "simulated-2"]
        assert "16GiB" in cluster.run("nodes").stdout

        file = cluster.job_file("true", queue="small", **NODE)
        assert "at most 2" in cluster.run("submit", file, code=1).stderr
        assert "would refuse it" in cluster.run("submit", file, "--dry-run").stderr
        file = cluster.job_file("true", node_label="new")
        assert "no node has label new" in cluster.run("submit", file, code=1).stderr
        replay = cluster.run("simulate", "--history", "--nodes", "1", "--json")
        assert json.loads(replay.stdout)["jobs"] == 3
