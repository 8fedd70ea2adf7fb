"""Nodes that are machines of their own, on Hadoop 3.5 with a node label."""

import environments
import pytest
import variants
from harness import ROOT, until
from namespaces import Machines
from trainers import ALONE

pytestmark = [pytest.mark.hadoop, pytest.mark.extended]

LOOK_AROUND = """
    import os, socket
    seen = [path for path in sys.argv[1:] if os.path.exists(path)]
    print("on", socket.gethostname(), world.Split_type(MPI.COMM_TYPE_SHARED).size, seen)
"""
DOCKER_BRIDGE = """
    ip link add name docker0 type veth peer name container0
    ip address add 172.17.0.1/16 dev docker0
    ip link set docker0 up; ip link set container0 up
"""


@pytest.fixture(scope="module")
def _machines():
    with Machines.started(
        hadoop="3.5.0", variants=[variants.labels, variants.short_silences]
    ) as cluster:
        variants.label_last_node(cluster)
        yield cluster


@pytest.fixture
def machines(_machines):
    yield _machines
    _machines.restore()


def test_a_gang_runs_on_nodes_that_see_neither_our_files_nor_our_virtualenv(machines, tmp_path):
    """Each also has Docker's bridge, with the same address, which leads nowhere."""
    for node in ("node1", "node2"):
        machines.on(node, DOCKER_BRIDGE)
    venv = environments.venv(tmp_path / "venv")
    environments.install(venv, "-c", ROOT / "constraints.txt", "mpich", "mpi4py")
    ours = [venv, ROOT / "pyproject.toml", machines.program, machines.state_dir]
    job = machines.submit(
        ["python", "sum.py", *map(str, ours)],
        {"sum.py": environments.MPI_PROGRAM + LOOK_AROUND},
        runtime={"venv": str(venv)},
        launcher="mpi",
        workers=2,
        ranks_per_worker=2,
        resources={"gpus": 4},
    )
    machines.succeeds(job)
    places = [f"on {node} 2 []" for node in ("node1", "node1", "node2", "node2")]
    assert sorted(machines.lines(job)) == [*places, *["sum 10 True"] * 4]
    assert all(path.exists() for path in ours)


def test_an_idle_node_that_dies_is_noticed_long_before_yarn_does(machines):
    def messages():
        return [node.message for node in machines.client.list_nodes()]

    machines.kill("node1")
    until(lambda: any(messages()), 60)
    assert messages() == ["Its NodeManager refuses connections, though YARN still lists it.", ""]
    assert len(machines.resource_manager.nodes()) == 2
    machines.start("node1")
    until(lambda: not any(messages()), 30)


def test_a_rank_that_is_cut_off_is_gone_before_its_successor_starts(machines, venv):
    # Masters go to node1 all the same, since node2 has a label.
    machines.run("drain", "node1", "--reason", "to put the worker on node2")
    command = ["python3", "alone.py", str(machines.shared)]
    keys = {"resources": {"gpus": 4}, "runtime": {"venv": str(venv)}}
    job = machines.submit(command, {"alone.py": ALONE}, **keys)
    machines.until_printed(job, "up")
    machines.run("undrain", "node1")
    machines.on("node2", "ip link set eth0 down")
    try:
        machines.until(job, lambda status: len(status["attempts"]) == 2, 180)
        (machines.shared / "gate").touch()
        cut_off, successor = machines.succeeds(job)["attempts"]
    finally:
        machines.on("node2", "ip link set eth0 up")
    assert (cut_off["end_reason"], successor["workers"][0]["node"]) == ("NODE_LOST", "node1")
    assert "Worker 0 on node2 was silent" in cut_off["message"]
