"""What the commands show of a job with roles, and how they choose its workers."""

import json
import re
import sys
from pathlib import Path

import pytest
from forwards import Forward
from harness import until

from yarn_gpu.client import debugging
from yarn_gpu.errors import YarnGpuError

pytestmark = pytest.mark.slow

PROGRAM = """\
import os, pathlib, socket, time

name = f"{os.environ['YARN_GPU_ROLE']} {os.environ['YARN_GPU_ROLE_INDEX']}"
pathlib.Path("same.txt").write_text("same")
pathlib.Path("own.txt").write_text(name)
pathlib.Path(os.environ["TMPDIR"], name).write_text(os.environ["YARN_GPU_SECRET"])
if name == "ps 1":
    port = int(os.environ["YARN_GPU_HOSTS_PS"].rpartition(":")[2])
    server = socket.create_server(("127.0.0.1", port))
print("up", name, os.environ["YARN_GPU_SECRET"])
if name == "ps 1":
    print(port)
    server.accept()[0].sendall(b"ps 1")
while not os.path.exists(os.environ["GATE"]): time.sleep(0.05)
while os.environ["YARN_GPU_ROLE"] == "ps": time.sleep(1)
"""
# The helper is written first, but its workers come last.
ROLES = {
    "ps": {"workers": 2, "resources": {"gpus": 1, "cpus": 1, "memory": "1GiB"}, "helper": True},
    "trainer": {"resources": {"gpus": 3, "cpus": 2, "memory": "2GiB"}, "ranks_per_worker": 2},
}


def test_commands_show_roles_and_choose_workers_by_role(cluster, gate, tmp_path):
    keys = {"roles": ROLES, "env": {"GATE": str(gate)}}
    file = cluster.job_file([sys.executable, "main.py"], {"main.py": PROGRAM}, **keys)
    said = cluster.run("submit", file, "--dry-run").stderr
    assert re.search(r"\n  ps: 2 workers, each with 1 GPU, 1 CPU, 1GiB, on simulated", said)
    job = cluster.run("submit", file).stdout.strip()
    cluster.until_printed(job, "up", 4)

    status = cluster.run("status", job).stdout
    assert re.search(r"\nWorkers +3 in 2 roles, with 5 GPUs in all\n", status)
    assert re.search(r"\nps \(helper\) +2 +1 rank, 1 GPU, 1 CPU, 1GiB +\S+ main.py\n", status)
    assert re.search(r"\n  Worker 2 \(ps 1\) on simulated-\d: 1 simulated GPU", status)
    assert re.search(rf"{job} .* RUNNING +5 +trainer:1,ps:2 ", cluster.run("list").stdout)

    (port,) = until(lambda: cluster.lines(job, role="ps", worker=1)[1:])
    assert cluster.run("logs", job, "--role", "ps", "--worker", 1).stdout.splitlines() == [
        "[attempt 1 ps 1 rank 3] up ps 1 ***",
        f"[attempt 1 ps 1 rank 3] {port}",
    ]
    assert sorted(cluster.lines(job, role="trainer")) == ["up trainer 0 ***", "up trainer 1 ***"]
    for filters in ({"worker": 1}, {"rank": 2}, {"role": "ps", "worker": 0, "tail": 1}):
        assert cluster.lines(job, **filters) == ["up ps 0 ***"]

    look = ("--", "sh", "-c", 'cat own.txt; echo; echo "$TMPDIR"; echo "$YARN_GPU_SECRET"')
    name, temporary, secret = cluster.run(
        "exec", job, "--role", "ps", "--worker", 1, *look
    ).stdout.splitlines()
    assert (name, len(secret), len(temporary) < 40) == ("ps 1", 64, True)
    assert [path.name for path in Path(temporary).iterdir()] == ["ps 1"]
    assert cluster.run("exec", job, *look).stdout.endswith(f"\n{secret}\n")
    with (
        Forward(cluster, job, f"0:{port}", "--role", "ps", "--worker", 1) as forward,
        forward.connect() as connection,
    ):
        assert connection.recv(4) == b"ps 1"
        forward.until_said(f"port {port} of ps 1")

    def stack_ranks(*choice):
        groups = debugging.stacks(cluster.client, job, *choice).groups
        return sorted((group.role, rank) for group in groups for rank in group.ranks)

    assert stack_ranks() == [("ps", 2), ("ps", 3), ("trainer", 0), ("trainer", 1)]
    assert stack_ranks("ps", 0) == [("ps", 2)]
    assert cluster.run("stacks", job, "--role", "trainer").stdout.startswith("Ranks 0-1 (trainer):")

    for call in (
        lambda **choice: cluster.lines(job, **choice),
        lambda **choice: cluster.client.list_outputs(job, **choice),
        lambda **choice: debugging.stacks(cluster.client, job, **choice),
        lambda role, worker: debugging.open_session(
            cluster.client, job, worker, ["ls"], None, role
        ),
    ):
        with pytest.raises(YarnGpuError, match=r"no role 'PS'\. Its roles are: trainer, ps\."):
            call(role="PS", worker=0)
        with pytest.raises(YarnGpuError, match=r"no worker 2 in the role ps\. Its last is 1\."):
            call(role="ps", worker=2)

    gate.touch()
    cluster.succeeds(job)
    listed = json.loads(cluster.run("outputs", job, "--role", "ps", "--json").stdout)["files"]
    assert [(file["path"], file["role"], file["role_index"]) for file in listed] == [
        ("own.txt", "ps", 0),
        ("same.txt", "ps", 0),
        ("worker-2/own.txt", "ps", 1),
    ]
    folder = cluster.client.fetch_outputs(job, tmp_path, role="ps", worker=1)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "own.txt": "ps 1",
        "same.txt": "same",
    }
    until(lambda: not Path(temporary).exists())
