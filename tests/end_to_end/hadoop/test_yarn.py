"""Jobs on a real ResourceManager, NodeManagers and HDFS."""

import contextlib
import json
import subprocess
import sys

import pytest
from harness import BIN, ROOT, until
from sandbox_harness import Sandbox

pytestmark = pytest.mark.hadoop

DIGITS = ROOT / "examples" / "digits"
# Another tenant. Its master is up at once, and asks for a node's GPUs on each line of input.
TENANT = """
import sys, skein
hog = skein.Service(skein.Resources(128, 1, gpus=4), "sleep 600", instances=0, nodes=[sys.argv[1]])
with skein.Client(log=False) as client:
    application = client.submit_and_connect(skein.ApplicationSpec({"hog": hog}))
    print(application.id, flush=True)
    for _ in sys.stdin:
        application.add_container("hog")
    client.kill_application(application.id)
"""


@contextlib.contextmanager
def tenant(yarn, node):
    command = [sys.executable, "-c", TENANT, node]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=yarn.hadoop_env, **pipes) as process:
        application = process.stdout.readline().strip()

        def is_asking():
            requests = yarn.rest(f"apps/{application}")["app"].get("resourceRequests", [])
            return any(request["numContainers"] for request in requests)

        @contextlib.contextmanager
        def about_to_take_gpus():
            """The GPUs look free within the block, and are the tenant's right after it."""
            # YARN grants a node's GPUs at its next heartbeat, and to the older application first.
            yarn.freeze(node)
            print(file=process.stdin)
            yield
            until(is_asking)
            yarn.thaw(node)

        yield about_to_take_gpus


def test_the_example_learns_on_two_nodes_as_it_does_under_plain_mpiexec(yarn, gate, tmp_path):
    held = f"command=until [ -e {gate} ]; do sleep 0.05; done; exec python train.py"
    job = yarn.run("submit", DIGITS / "job.yaml", "--set", held).stdout.strip()
    until(lambda: yarn.gpus_in_use() == [4, 4])
    gate.touch()
    followed = yarn.run("logs", job, "--follow").stdout
    attempt = yarn.succeeds(job)["attempts"][0]
    until(lambda: yarn.gpus_in_use() == [0, 0])

    env = {**yarn.env, "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
    command = [BIN / "mpiexec", "-n", "4", "python", DIGITS / "train.py"]
    accuracy = subprocess.check_output(command, env=env, cwd=tmp_path, text=True).splitlines()[-1]
    assert float(accuracy.removeprefix("accuracy ")) > 0.95
    assert f"[attempt 1 rank 0] {accuracy}\n" in followed
    assert sorted(yarn.run("logs", job).stdout.splitlines()) == sorted(followed.splitlines())
    assert len({worker["node"] for worker in attempt["workers"]}) == 2
    assert json.loads(yarn.hdfs("-cat", f"/yarn-gpu/{job}/job.json"))["id"] == job


def test_two_six_gpu_gangs_run_in_turn(yarn, gate):
    first, second = (yarn.gated(gate, workers=6, resources={"gpus": 1}) for _ in range(2))
    assert len(set(yarn.until_printed(first, "up", 6))) == 6
    assert (sum(yarn.gpus_in_use()), yarn.status(second)["reason"]) == (6, "GPUS")
    gate.touch()
    [before], [after] = (yarn.succeeds(job)["attempts"] for job in (first, second))
    assert before["end_time"] < after["start_time"]


def test_each_role_gets_containers_of_its_own_size(yarn):
    """Of four workers on two nodes, some of different sizes share one."""
    roles = {
        "large": {"resources": {"gpus": 3, "memory": "1GiB"}},
        "small": {"workers": 2, "resources": {"gpus": 1, "memory": "512MiB"}},
        "server": {"resources": {"cpus": 2, "memory": "1536MiB"}, "helper": True},
    }
    job = yarn.submit("echo up; exec sleep 600", roles=roles)
    yarn.until_printed(job, "up", 4)
    granted = {
        (rank.environ()["YARN_GPU_ROLE"], parent.environ()["SKEIN_RESOURCE_MEMORY"])
        for rank in yarn.ranks(job)
        for parent in rank.parents()
        if "yarn_gpu.worker" in parent.cmdline()
    }
    assert granted == {("large", "1024"), ("small", "512"), ("server", "1536")}
    assert sum(yarn.gpus_in_use()) == 5
    workers = yarn.status(job)["attempts"][0]["workers"]
    assert [len(worker["gpus"]) for worker in workers] == [3, 1, 1, 0]
    yarn.client.cancel(job)
    until(lambda: yarn.gpus_in_use() == [0, 0])
    assert yarn.ranks(job) == []


def test_a_gang_is_asked_for_before_its_master_is_up_and_only_once(yarn):
    # No other job has this size, so the start is cold.
    job = yarn.submit("echo $RANK", workers=3, resources={"gpus": 2, "memory": "1664MiB"})
    application = yarn.succeeds(job)["allocations"][0]["application_id"]
    assert sorted(yarn.lines(job)) == ["0", "1", "2"]
    (log,) = yarn.layout.logs.glob(f"*/{application}/*/application.master.log")
    before, after = log.read_text().split("Starting application driver")
    assert (before.count("REQUESTED: "), after.count("REQUESTED: ")) == (3, 0)


def test_a_gang_robbed_after_admission_runs_nothing_and_keeps_its_place(yarn, tmp_path):
    yarn.reconfigure(start_timeout="25s")
    with tenant(yarn, max(node.name for node in yarn.client.list_nodes())) as about_to_take_gpus:
        gang = {"workers": 2, "resources": {"gpus": 2, "cpus": 9}}
        with about_to_take_gpus():
            robbed = yarn.submit(f"echo robbed >> {tmp_path}/ran", **gang)
            yarn.until_state(robbed, "STARTING")
        later = yarn.submit(f"echo later >> {tmp_path}/ran", **gang)
        status = yarn.until(robbed, lambda status: status["reason"] == "NOT_GRANTED")
        assert "granted 1 of 2 containers" in status["message"]
        assert "other YARN applications use 4 GPUs" in status["message"]
        until(lambda: yarn.gpus_in_use() == [0, 4])
        yarn.until(robbed, lambda status: status["reason"] == "FRAGMENTED")
        assert not (tmp_path / "ran").exists()
    assert [len(yarn.succeeds(job)["attempts"]) for job in (robbed, later)] == [1, 1]
    assert (tmp_path / "ran").read_text().split() == ["robbed", "robbed", "later", "later"]


def test_a_yarn_user_limit_is_named_and_blocks_nobody(yarn):
    yarn.reconfigure(
        start_timeout="25s", queues={"default": {}, "small": {"yarn_queue": "limited"}}
    )
    # The limit is 2 GPUs, and one container may cross it: a larger gang is not even tried.
    held_back = yarn.submit("true", queue="small", workers=2, resources={"gpus": 4})
    assert yarn.status(held_back)["reason"] == "YARN_LIMIT"
    yarn.run("cancel", held_back)
    refused = yarn.submit("true", queue="small", workers=3, resources={"gpus": 2})
    behind = yarn.submit("true", resources={"gpus": 1})
    # On a slow machine, the first try may time out before YARN has granted up to the limit.
    yarn.until(
        refused, lambda s: s["reason"] == "NOT_GRANTED" and "user-limit-factor" in s["message"]
    )
    yarn.succeeds(behind)
    assert yarn.status(refused)["attempts"] == []


def test_containers_run_the_shipped_runtime_and_hold_only_their_own_keys(yarn):
    script = "sha256sum < ../.skein.pem; readlink ../runtime; cat ../worker.json; echo; echo up;"
    file = yarn.job_file(f"{script} exec sleep 600", secrets=["KEY"], env={"PLAIN": "env-value"})
    jobs = [yarn.run("submit", file, env={"KEY": "s3cr3t"}).stdout.strip() for _ in range(2)]
    for job in jobs:
        yarn.until_printed(job, "up")
    (key, runtime, ticket, _), (other_key, other_runtime, other_ticket, _) = map(yarn.lines, jobs)
    token = json.loads(ticket)["token"]
    assert key != other_key
    assert token != json.loads(other_ticket)["token"]
    assert runtime == other_runtime
    assert "/usercache/" in runtime
    assert "/appcache/" not in runtime
    ranks = yarn.ranks(jobs[0])
    assert ranks
    for rank in ranks:
        assert not any(name.startswith("SKEIN_") for name in rank.environ())
    seen = b"".join(path.read_bytes() for path in yarn.layout.logs.rglob("*") if path.is_file())
    assert [text for text in ("s3cr3t", "env-value", token) if text.encode() in seen] == []


def test_a_failing_rank_has_its_real_exit_code(yarn):
    job = yarn.submit(
        "[ $RANK = 0 ] && sleep 600; echo oh; exit 42", workers=2, resources={"gpus": 4}
    )
    attempt = yarn.until_state(job, "FAILED")["attempts"][0]
    failure = attempt["failure"]
    assert (failure["rank"], failure["exit_code"], failure["last_lines"]) == (1, 42, ["oh"])
    assert failure["host"] == attempt["workers"][1]["node"]
    assert yarn.ranks(job) == []


LOADERS = """
    import os, time
    held = b"x" * (200 << 20)
    for _ in range(7):
        if not os.fork():
            break
    os.write(1, b"holding\\n")
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.1)
"""


def test_forked_loaders_count_once_and_a_job_over_its_memory_is_explained(yarn, gate):
    """The loaders' resident sets add up to 1.6 GiB, and stay so for all of the other job's life."""
    keys = {"resources": {"memory": "1GiB"}, "env": {"GATE": str(gate)}}
    fitting = yarn.submit("python train.py", {"train.py": LOADERS}, **keys)
    yarn.until_printed(fitting, "holding", 8)
    hog = "import time; held = b'x' * 400_000_000; time.sleep(600)"
    job = yarn.submit(["python", "-c", hog], resources={"memory": "256MiB"})
    status = yarn.until_state(job, "FAILED")
    assert status["reason"] == "OUT_OF_MEMORY"
    assert "more than its 256MiB, so its ranks were killed" in status["message"]
    gate.touch()
    yarn.succeeds(fitting)
    until(lambda: not yarn.ranks(job), 10)


@pytest.mark.extended
def test_yarns_own_check_kills_forked_loaders_and_both_status_and_doctor_say_so(gate):
    key = "yarn.nodemanager.resource.memory.enforced"

    def polling(plan):
        plan.files["yarn-site.xml"][key] = "false"

    with Sandbox.started(nodes=1, variants=[polling]) as yarn:
        keys = {"resources": {"memory": "1GiB"}, "env": {"GATE": str(gate)}}
        job = yarn.submit("python train.py", {"train.py": LOADERS}, **keys)
        status = yarn.until_state(job, "FAILED")
        report = yarn.run("doctor", env=yarn.hadoop_env).stdout
    assert status["reason"] == "OUT_OF_MEMORY"
    assert "YARN's own check" in status["message"]
    assert f"{key} = true" in report
