"""Shares, queues' time limits and planned drains, through a real scheduler."""

import json

import pytest
from harness import LocalCluster, until
from people import audited, with_token

pytestmark = pytest.mark.slow


def test_shares_and_a_planned_drain_survive_a_restart(tmp_path):
    config = {
        "policy": "fair-share",
        "fair_share": {"half_life": "1d", "weights": {"ann": 3}},
        "queues": {"default": {"max_gpus": 8, "max_time_limit": "2h"}},
        "local": {"nodes": 1, "gpus": 1},
    }
    with LocalCluster(tmp_path / "home", **config) as cluster:
        ann, bob = with_token(cluster, "ann"), with_token(cluster, "bob")
        cluster.succeeds(ann.submit("sleep 1", resources={"gpus": 1}))
        said = cluster.run("drain", "simulated-1", "--at", "1h", "--reason", "new disks").stdout
        assert said.startswith("Node simulated-1: READY. It will be drained at 20")
        assert audited(cluster, action="DrainNode")[0]["drain_time"]
        first, second = (user.submit("true", resources={"gpus": 1}) for user in (ann, bob))
        cluster.kill()
        cluster.start()

        assert cluster.status(first)["reason"] == "MAINTENANCE"
        assert [cluster.client.explain(job).position for job in (first, second)] == [2, 1]
        report = json.loads(cluster.run("queues", "--json").stdout)
        (queue,) = report["queues"]
        assert (queue["max_gpus"], queue["default_time_limit"]) == (8, 7200)
        assert queue["use"]["waiting_jobs"] == 2
        shares = [(user["user"], user["share"], user["recent_share"]) for user in report["users"]]
        assert shares == [("ann", 0.75, 1), ("bob", 0.25, 0)]
        shown = bob.run("queues").stdout
        assert ("bob" in shown, "ann" in shown) == (True, False)

        late = cluster.run("drain", "simulated-1", "--at", "2001-01-01", "--reason", "x", code=2)
        assert "leave out --at" in late.stderr
        cluster.run("undrain", "simulated-1")
        starts = [cluster.succeeds(job)["allocations"][0]["start_time"] for job in (second, first)]
        assert starts == sorted(starts)


def test_a_restore_repeats_a_planned_drain_as_a_plan(tmp_path):
    with LocalCluster(tmp_path / "home") as cluster:
        config = ("--config", cluster.home / "scheduler.yaml")
        cluster.run("backup", *config, tmp_path / "backup")
        cluster.run("drain", "simulated-1", "--at", "1h", "--reason", "new disks")
        before = next(cluster.client.list_nodes()).drain_time
        assert before.seconds
        cluster.kill()
        cluster.run("restore", *config, tmp_path / "backup")
        cluster.start()
        until(lambda: next(cluster.client.list_nodes()).drain_time == before)
