import json

import pytest
from harness import GATED
from trainers import until_step_is_reported

pytestmark = pytest.mark.slow

# It listens on its own port, and shows its variables.
SHOW = """
    import json, os, socket
    env = os.environ
    own = env["YARN_GPU_HOSTS_" + env["YARN_GPU_ROLE"].upper()].split(",")
    host, port = own[int(env["YARN_GPU_ROLE_INDEX"])].split(":")
    server = socket.create_server((host, int(port)))
    print(json.dumps(dict(env)))
"""
# The trainer keeps its state in the helper, and can save only while that serves.
SERVER = """
    import os, socket
    host, port = os.environ["YARN_GPU_HOSTS_PS"].split(":")
    print("found", os.path.exists("owner.txt") and open("owner.txt").read())
    open("owner.txt", "w").write("ps")
    with socket.create_server((host, int(port))) as server:
        print("up")
        while True:
            with server.accept()[0] as client:
                client.sendall(b"weights")
"""
TRAINER = """
    import os, signal, socket, sys, time
    if os.path.exists("model.bin"):
        print("resumed with", open("model.bin").read(), "of", open("owner.txt").read())
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.05)
        sys.exit()
    open("owner.txt", "w").write("train")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.signal(signal.SIGUSR1, lambda *_: None)
    print("up")
    signal.sigwait([signal.SIGUSR1])
    with socket.create_connection(os.environ["YARN_GPU_HOSTS_PS"].split(":")) as server:
        open("model.bin", "wb").write(server.recv(100))
"""
LIBRARY = """
    import os, time
    from yarn_gpu import training
    run = training.attach(total_steps=10**6)
    print("up", run.step)
    if os.environ["YARN_GPU_ROLE"] == "judge":
        run.log(accuracy=0.5)
        assert not run.step_done(10**6)
        time.sleep(600)
    for step in range(run.step + 1, 10**6):
        time.sleep(0.05)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "step").write_text(str(step))
            print("saved")
"""


def test_tensorflows_tasks_find_each_other_and_its_ps_ends_with_the_job(cluster, gate):
    roles = {
        "ps": {"command": "python show.py; exec sleep 600", "resources": {}, "env": {"A": "ps"}},
        "worker": {"ranks_per_worker": 2, "resources": {"gpus": 2}},
        "evaluator": {"command": "python show.py", "resources": {}, "helper": True},
        "chief": {},
    }
    keys = {"resources": {"gpus": 1}, "env": {"A": "job", "GATE": str(gate)}, "roles": roles}
    command = f"python show.py; {GATED}"
    job = cluster.submit(command, {"show.py": SHOW}, launcher="tensorflow", **keys)
    shown = map(json.loads, cluster.until_printed(job, "{", 5))
    envs = {f"{env['YARN_GPU_ROLE']} {env['YARN_GPU_ROLE_INDEX']}": env for env in shown}
    gate.touch()
    status = cluster.succeeds(job)

    def summary(env):
        gpus = env["CUDA_VISIBLE_DEVICES"].count("GPU-")
        return env.get("RANK"), env.get("WORLD_SIZE"), gpus, env["A"]

    assert {task: summary(env) for task, env in envs.items()} == {
        "chief 0": ("0", "3", 1, "job"),
        "worker 0": ("1", "3", 2, "job"),
        "worker 1": ("2", "3", 2, "job"),
        "ps 0": (None, None, 0, "ps"),
        "evaluator 0": (None, None, 0, "job"),
    }
    hosts = {role: envs["ps 0"][f"YARN_GPU_HOSTS_{role.upper()}"].split(",") for role in roles}
    assert len({address for each in hosts.values() for address in each}) == 5
    del hosts["evaluator"]
    for task, env in envs.items():
        own = {"type": task.split()[0], "index": int(task.split()[1])}
        assert json.loads(env["TF_CONFIG"]) == {"cluster": hosts, "task": own}
    workers = [
        (each["role"], each["helper"], each["first_rank"], each["ranks"])
        for each in status["attempts"][0]["workers"]
    ]
    assert workers == [
        ("chief", False, 0, 1),
        ("worker", False, 1, 2),
        ("ps", True, 3, 1),
        ("evaluator", True, 4, 1),
    ]
    assert [group["resources"]["gpus"] for group in status["groups"]] == [1, 2, 0, 0]
    assert (status["workers"], status["warnings"], cluster.ranks(job)) == (4, [], [])


def test_a_role_that_can_never_run_is_refused_with_the_key_to_change(cluster):
    job = cluster.job_file("true", roles={"small": {}, "large": {"resources": {"gpus": 5}}})
    assert "`--set roles.large.resources.gpus=4`" in cluster.run("submit", job, code=1).stderr


def test_a_helper_that_fails_restarts_the_whole_gang_and_is_named(cluster):
    roles = {"train": {}, "store": {"command": "echo no disk; exit 3", "helper": True}}
    job = cluster.submit("exec sleep 600", roles=roles, retries=1)
    status = cluster.until_state(job, "FAILED")
    assert [each["failure"]["last_lines"] for each in status["attempts"]] == [["no disk"]] * 2
    assert "In the helper store: Rank 1 on " in status["message"]
    assert cluster.ranks(job) == []


def test_a_helper_serves_through_a_stop_and_keeps_its_files_when_roles_change(cluster, gate):
    roles = {"train": {}, "ps": {"command": "python server.py", "helper": True}}
    files = {"train.py": TRAINER, "server.py": SERVER}
    keys = {"roles": roles, "checkpoint": {"signal": "SIGUSR1"}, "env": {"GATE": str(gate)}}
    job = cluster.submit("python train.py", files, **keys)
    cluster.until_printed(job, "up", 2)
    cluster.run("suspend", job)
    cluster.until_state(job, "SUSPENDED")
    cluster.run("resume", job, "--set", "roles.train.workers=2")
    assert cluster.until_printed(job, "found", 2) == ["found False", "found ps"]
    gate.touch()
    assert cluster.succeeds(job)["workers"] == 3
    assert cluster.lines(job).count("resumed with weights of train") == 2


def test_a_helper_that_logs_with_the_library_holds_up_no_agreed_stop(cluster):
    roles = {"train": {"workers": 2}, "judge": {"helper": True}}
    job = cluster.submit("python train.py", {"train.py": LIBRARY}, roles=roles, checkpoint={})
    cluster.until_printed(job, "up", 3)
    until_step_is_reported(cluster, job)
    cluster.run("suspend", job)
    status = cluster.until_state(job, "SUSPENDED")
    assert status["attempts"][0]["warnings"] == []
    assert status["checkpoint"]["step"] == status["progress"]["step"]
    cluster.run("resume", job)
    assert cluster.until_printed(job, "up", 6)[3:] == [f"up {status['checkpoint']['step']}"] * 3
