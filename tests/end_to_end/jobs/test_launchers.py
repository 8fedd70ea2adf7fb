import contextlib
import importlib.util
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, LocalCluster, need

pytestmark = pytest.mark.slow

OPEN_MPI = Path(sys.prefix, "openmpi", "bin")
# Open MPI's daemons refuse loopback, so they get a network of their own.
OWN_NETWORK = (
    *("unshare", "--map-root-user", "--net", "sh", "-ec"),
    "ip link set lo up; ip link add v0 type veth peer name v1;"
    "ip address add 10.99.0.1/24 dev v0;"
    'ip link set v0 up; ip link set v1 up; exec "$@"',
    "sh",
)
MPI_RANK = """
    import json, os, sys
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
    print(json.dumps([world.rank, int(os.environ["RANK"]), world.allreduce(world.rank), neighbours,
                      MPI.get_vendor()[0], os.environ["CUDA_VISIBLE_DEVICES"]]))
    world.barrier()
    if world.rank == 2:
        exec(sys.argv[1])
    world.barrier()
"""
TORCH_RANK = """
    import os, sys, torch.distributed as dist
    dist.init_process_group("gloo")
    jobs = [None] * dist.get_world_size()
    dist.all_gather_object(jobs, os.environ["YARN_GPU_JOB_ID"])
    print("peers", *jobs)
    if sys.argv[1:] == ["fail"] and dist.get_rank() == 1:
        raise ValueError("the true cause")
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module", params=["MPICH", "Open MPI"])
def mpi(request, tmp_path_factory):
    wrapper, folder = (), BIN
    if request.param == "Open MPI":
        need((OPEN_MPI / "mpiexec").exists(), "Open MPI, which scripts/test installs")
        works = shutil.which("unshare") and subprocess.run([*OWN_NETWORK, "true"]).returncode == 0
        need(works, "unshare, ip and the right to make a network namespace")
        wrapper, folder = OWN_NETWORK, OPEN_MPI
    with LocalCluster(tmp_path_factory.mktemp("mpi") / "a home", wrapper=wrapper) as cluster:

        def submit(action):
            return cluster.submit(
                ["python", "rank.py", action],
                {"rank.py": MPI_RANK},
                launcher="mpi",
                workers=2,
                resources={"gpus": 2},
                env={"PATH": f"{folder}:/usr/bin:/bin"},
            )

        yield request.param, cluster, submit


def test_two_workers_of_one_node_all_reduce_each_with_its_own_gpus(mpi):
    vendor, cluster, submit = mpi
    job = submit("pass")
    workers = cluster.succeeds(job)["attempts"][0]["workers"]
    for rank in range(4):
        gpus = ",".join(gpu["uuid"] for gpu in workers[rank // 2]["gpus"])
        assert json.loads(cluster.lines(job, rank=rank)[0]) == [rank, rank, 6, 2, vendor, gpus]


def test_roles_with_other_commands_and_sizes_form_one_world_without_their_helper(mpi):
    vendor, cluster, _ = mpi
    folder = OPEN_MPI if vendor == "Open MPI" else BIN
    roles = {
        "watcher": {"command": "exec sleep 600", "helper": True},
        "ocean": {"command": "python rank.py pass"},
        "air": {"command": "echo air && python rank.py pass", "ranks_per_worker": 2},
    }
    env = {"PATH": f"{folder}:/usr/bin:/bin"}
    job = cluster.submit("", {"rank.py": MPI_RANK}, launcher="mpi", roles=roles, env=env)
    cluster.succeeds(job)
    for rank, (first, neighbours) in enumerate([([], 1), (["air"], 2), (["air"], 2)]):
        lines = cluster.lines(job, rank=rank)
        assert lines[:-1] == first
        assert json.loads(lines[-1]) == [rank, rank, 3, neighbours, vendor, ""]


@pytest.mark.parametrize(
    ("action", "exit_code", "signal"),
    [
        ("1 / 0", 1, None),
        ("sys.exit(3)", 3, None),
        ("exit(4)", 4, None),
        ("raise SystemExit(6)", 6, None),
        ("world.Abort(5)", 5, None),
        ("os.kill(os.getpid(), 9)", None, "SIGKILL"),
    ],
)
def test_the_mpi_rank_that_failed_is_named_and_not_its_victims(mpi, action, exit_code, signal):
    _, cluster, submit = mpi
    job = submit(action)
    failure = cluster.until_state(job, "FAILED", 30)["attempts"][0]["failure"]
    assert (failure["rank"], failure["exit_code"], failure["signal"]) == (2, exit_code, signal)
    assert cluster.ranks(job) == []


def test_a_missing_mpi_is_explained(cluster):
    job = cluster.submit("true", launcher="mpi", env={"PATH": "/nowhere"})
    status = cluster.until_state(job, "FAILED")
    assert (status["reason"], status["attempts"]) == ("LAUNCH_FAILED", [])
    assert "pip install mpich" in status["message"]


@pytest.fixture
def torch_job(cluster):
    need(importlib.util.find_spec("torch"), "PyTorch, which scripts/test installs")
    return lambda command, **keys: cluster.submit(command, {"rank.py": TORCH_RANK}, **keys)


def test_torch_jobs_that_start_together_each_see_only_their_own_ranks(cluster, torch_job):
    with socket.socket() as squatter:
        with contextlib.suppress(OSError):
            squatter.bind(("127.0.0.1", 29500))
            squatter.listen()
        jobs = [torch_job("python rank.py", launcher="torch", workers=2) for _ in range(3)]
        for job in jobs:
            cluster.succeeds(job)
            assert cluster.until_printed(job, "peers") == [f"peers {job} {job}"] * 2


def test_the_torch_rank_that_failed_is_named_and_not_its_victim(cluster, torch_job):
    job = torch_job("python rank.py fail", launcher="torch", workers=2)
    failure = cluster.until_state(job, "FAILED")["attempts"][0]["failure"]
    assert failure["rank"] == 1
    assert any("ValueError: the true cause" in line for line in failure["last_lines"])
