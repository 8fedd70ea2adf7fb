import json
import os
import socket
import subprocess
import sys

import cuda_stub
import environments
import nvml_stub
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


def test_a_user_with_only_a_client_file_tests_every_idle_gpu(cluster, gate, tmp_path):
    cluster.until_printed(cluster.gated(gate, resources={"gpus": 2}), "up")
    bare = f"env.PATH={environments.venv(tmp_path / 'bare')}/bin:/usr/bin:/bin"
    report = doctor(cluster, "--test-gang", "--set", bare)
    first, second = report["nodes"]
    assert sorted(len(node["gpus"]) for node in report["nodes"]) == [2, 4]
    assert (first["reached"], second["reached"]) == ([second["name"]], [first["name"]])
    assert first["python"].startswith("3.")
    for check in ("scheduler", "test-gang", "node-python", "reachability", "cuda"):
        assert [result for result, _ in found(report, check)] == ["OK"]
    [(result, why)] = found(report, "all-reduce")
    assert result == "UNKNOWN"
    assert "neither torch nor mpi4py" in why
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


@pytest.mark.slow
def test_mig_instances_are_tested_and_an_unfit_gpu_is_named(tmp_path):
    driver = nvml_stub.Driver(tmp_path / "nvml")
    cuda_stub.build(tmp_path / "nvml")
    driver.plug_in(["3g.20gb", "1g.5gb"])
    bare = ("--set", f"env.PATH={environments.venv(tmp_path / 'bare')}/bin:/usr/bin:/bin")
    with LocalCluster(tmp_path / "a", env=driver.env, local=None, simulated_gpus=False) as machine:
        report = doctor(machine, "--test-gang", *bare)
    assert [gpu["uuid"][:4] for gpu in report["nodes"][0]["gpus"]] == ["MIG-"]
    assert found(report, "cuda")[0][1].startswith("CUDA starts on every GPU")

    driver.plug_in("H100", "H100")
    with LocalCluster(tmp_path / "b", env=driver.env, local=None, simulated_gpus=False) as machine:
        driver.set(2, ecc="3 3 3 3")
        [(result, why)] = found(doctor(machine, "--test-gang", *bare, code=1), "test-gang")
        later = found(doctor(machine), "scheduler")
    assert result == "FAILED"
    for message in (why, later[-1][1]):
        assert "GPU-2 has 3 uncorrectable memory errors" in message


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
        script = f"import json, {probe.__name__} as p; "
        script += "p._TIMEOUT_S = 0.3; print(json.dumps(p.Rank().run()))"
        said = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | env | {"MASTER_PORT": str(port)}
        )
    assert f"127.0.0.1 port {port}" in json.loads(said)["0"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--set", "env.A=1"], "add --test-gang"),
        (["--test-gang", "--set", "command=true"], "only keys under runtime"),
        (["--test-gang", "--set", "runtime.imag=a"], "runtime.image"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_check(tmp_path, args, words):
    assert words in Cluster(tmp_path).run("doctor", *args, code=2).stderr
