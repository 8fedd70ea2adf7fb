import json
import os
import socket
import subprocess
import sys

import pytest
from harness import Cluster, LocalCluster

from yarn_gpu.v1.api_pb2 import Node
from yarn_gpu_scheduler.tools.doctor import gang, probe


def doctor(cluster, *args, code=0, env=None):
    report = json.loads(cluster.run("doctor", "--json", *args, code=code, env=env).stdout)
    assert report["ok"] == (code == 0)
    return report


def found(report, check):
    return [(f["result"], f["message"]) for f in report["findings"] if f["check"] == check]


def test_a_user_with_only_a_client_file_tests_every_idle_gpu(cluster, gate):
    cluster.until_printed(cluster.gated(gate, resources={"gpus": 2}), "up")
    report = doctor(cluster, "--test-gang")
    first, second = report["nodes"]
    assert sorted(len(node["gpus"]) for node in report["nodes"]) == [2, 4]
    assert (first["reached"], second["reached"]) == ([second["name"]], [first["name"]])
    assert first["python"].startswith("3.")
    for check in ("scheduler", "test-gang", "node-python", "reachability"):
        assert [result for result, _ in found(report, check)] == ["OK"]
    [(result, why)] = found(report, "virtual-memory")
    assert result == "UNKNOWN"
    assert "HADOOP_CONF_DIR" in why


@pytest.mark.slow
@pytest.mark.extended
def test_the_gang_keeps_within_a_quota_and_off_full_nodes(tmp_path, gate):
    queues = {"default": {}, "small": {"max_gpus_per_user": 1}}
    with LocalCluster(tmp_path / "home", queues=queues) as cluster:
        cluster.until_printed(cluster.gated(gate, resources={"gpus": 4}), "up")
        text = cluster.run("doctor", "--test-gang", "--queue", "small").stdout
        refused = doctor(cluster, "--test-gang", "--queue", "none", code=1)
        cluster.kill()
        # An operator may ask before the scheduler runs. A user needs it running.
        before = doctor(cluster, "--config", cluster.home / "scheduler.yaml")
        away = doctor(cluster, code=1)
    assert "1 x Simulated GPU" in text
    assert "No GPU is free there." in " ".join(text.split())
    assert "none" in found(refused, "test-gang")[0][1]
    assert found(before, "scheduler")[0][0] == "UNKNOWN"
    assert "Cannot reach the scheduler" in found(away, "scheduler")[0][1]


def test_a_missing_token_is_a_finding(tmp_path):
    (tmp_path / "client.yaml").write_text("address: unix:scheduler.sock\n")
    [(result, why)] = found(doctor(Cluster(tmp_path), code=1), "scheduler")
    assert result == "FAILED"
    assert "YARN_GPU_TOKEN" in why


def test_gangs_are_small_of_one_label_and_leave_no_node_alone():
    nodes = [Node(name=f"n{i}", label="a" * (i < 2)) for i in range(19)]
    batches = list(gang.batches(nodes))
    assert [len(batch) for batch in batches] == [5, 6, 6, 2]
    assert sorted(node.name for batch in batches for node in batch) == sorted(n.name for n in nodes)
    assert all(len({node.label for node in batch}) == 1 for batch in batches)


def test_a_rank_names_the_address_that_it_cannot_reach():
    """Nothing listens where the first rank should be."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        env = {"RANK": "1", "YARN_GPU_HOSTS": "127.0.0.1,127.0.0.1", "YARN_GPU_JOB_ID": "1-a"}
        script = f"from {probe.__name__} import *; import {probe.__name__} as p; "
        script += "p._TIMEOUT_S = 0.3; Rank().run()"
        said = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | env | {"MASTER_PORT": str(port)}
        )
    report = json.loads(said.decode().removeprefix(probe.MARK))
    assert f"127.0.0.1 port {port}" in report["unreached"]["0"]
