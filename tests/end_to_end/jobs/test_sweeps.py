"""One sweep through a real scheduler, as its users see it."""

import json
import signal
import subprocess

import pytest
from harness import LocalCluster
from people import audited, refused, with_token

pytestmark = pytest.mark.slow

TRAIN = """
import os, sys, time
from yarn_gpu import training
run = training.attach(total_steps=1)
while not os.path.exists(os.environ["GATE"]):
    time.sleep(0.05)
run.log(loss=abs(float(sys.argv[1]) - 2))
run.step_done(1)
"""


def test_a_sweep_outlives_its_scheduler_and_is_its_owners_alone(tmp_path, gate):
    def start(*args):
        command = [owner.program, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=owner.env, text=True, **pipes))
        return started[-1]

    def listed(person, *args):
        jobs = json.loads(person.run("list", "--json", *args).stdout)["jobs"]
        return [job["id"].partition("-")[0] for job in jobs]

    started, best = [], {"metric": "loss", "direction": "min"}
    with LocalCluster(tmp_path / "home", listen="127.0.0.1:0") as cluster:
        owner, other = with_token(cluster, "owner"), with_token(cluster, "other")
        sweep = {"grid": {"lr": [1, 2]}, "max_running": 1, "best": best}
        keys = {"name": "net", "env": {"GATE": str(gate)}, "sweep": sweep}
        file = owner.job_file("python train.py ${params.lr}", {"train.py": TRAIN}, **keys)
        dry_run = owner.run("submit", file, "--dry-run").stderr
        assert "2 jobs, at most 1 running at once:\n   lr\n1  1\n2  2\n" in dry_run
        try:
            follower = start("submit", file, "--follow")
            sweep_id = follower.stdout.readline().strip()
            doomed = owner.run("submit", file, "--set", "after.ended=net", "--set", "name=next")
            watcher = start("list", "--watch", "--json", "--sweep", "net", "--state", "succeeded")
            assert json.loads(watcher.stdout.readline())["jobs"] == []
            assert "waiting to join the queue (SWEEP_CAP)" in owner.run("why", 2).stdout
            owner.run("wait", "net", "--timeout", 0, code=4)

            for call in (other.client.get_sweep, other.client.cancel_sweep):
                with refused("NOT_OWNER"):
                    call(sweep_id)
            with refused("NOT_OWNER"):
                next(other.client.list_jobs(sweep_id=sweep_id))
            with refused("NOT_OPERATOR"):
                next(other.client.list_jobs(owner="owner"))
            assert not list(other.client.list_jobs(name="net"))
            assert listed(cluster, "--user", "owner", "--name", "net") == ["2", "1"]
            assert listed(owner, "--queue", "default", "--name", "next") == ["4", "3"]
            assert "2 cancelled" in owner.run("cancel", "last").stdout
            assert audited(cluster, action="CancelSweep", sweep_id=doomed.stdout.strip())

            cluster.until_state("1", "RUNNING")
            cluster.kill()
            cluster.start()
            gate.touch()
            _, told = follower.communicate()
            assert follower.returncode == 0, told
            assert "(lr=2): SUCCEEDED" in told
            while len(json.loads(watcher.stdout.readline())["jobs"]) < 2:
                pass
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait() == 130
        finally:
            for process in started:
                process.kill()
                process.communicate()
        status = json.loads(owner.run("status", "net", "--json").stdout)
        assert [job["params"] for job in status["jobs"]] == [{"lr": "2"}, {"lr": "1"}]
        assert owner.client.get_job("net/best").id == status["best_job_id"]
        assert "with the highest loss" in owner.run("status", 1, "--max", "loss").stdout
        owner.run("wait", "next", code=1)
        owner.close()
        other.close()
