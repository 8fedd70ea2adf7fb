"""A backup is taken, the jobs move on, and the state folder is lost."""

import json
import shutil
import stat

import pytest
from harness import GATED, LocalCluster, until
from people import refused, with_token
from trainers import counter, steps, suspend, until_stepping

from yarn_gpu.client import Client
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.operations.backup import back_up
from yarn_gpu_scheduler.operations.restore import restore

pytestmark = pytest.mark.slow
SMALL = {"cpus": 1, "memory": "1GiB"}


def test_no_job_runs_twice_after_a_restore_and_no_application_is_killed(tmp_path):
    """At the backup `steady` and `first` run, and `finishes`, `moves` and `waits` wait in turn.

    Afterwards `first` and `finishes` end, `moves` starts, and `later` is submitted and starts.
    """

    def submit(name, gpus):
        command = f'echo {name} >> "$STARTS"; {GATED}'
        env = {"GATE": str(tmp_path / name), "STARTS": str(starts)}
        return cluster.submit(command, env=env, resources={"gpus": gpus, **SMALL})

    def started(name):
        until(lambda: starts.exists() and name in starts.read_text().split())

    starts, backup = tmp_path / "starts", tmp_path / "a backup.tar.gz"
    local = {"nodes": 1, "gpus": 2}
    with LocalCluster(tmp_path / "home", local=local, job_root=str(tmp_path / "jobs")) as cluster:
        config = ("--config", cluster.home / "scheduler.yaml")
        cluster.env["KEY"] = "the-secret"
        steady = submit("steady", 1)
        first, finishes, moves = (submit(name, 1) for name in ("first", "finishes", "moves"))
        waits = cluster.submit(
            'test "$KEY" = the-secret && cat data',
            {"data": "its snapshot"},
            secrets=["KEY"],
            resources={"gpus": 2, **SMALL},
        )
        started("steady")
        started("first")
        cluster.run("backup", *config, backup)
        assert stat.S_IMODE(backup.stat().st_mode) == 0o600
        assert "Stop it first" in cluster.run("restore", *config, backup, code=1).stderr

        (tmp_path / "first").touch()
        (tmp_path / "finishes").touch()
        later = submit("later", 0)
        started("moves")
        started("later")
        cluster.kill()
        # The local backend's applications live in `containers`, as YARN's live in YARN.
        for path in cluster.state_dir.iterdir():
            if path.name != "containers":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.rmtree(tmp_path / "jobs" / waits)
        report = json.loads(cluster.run("restore", *config, backup, "--json").stdout)
        assert (report["unfinished_jobs"], report["replaced"]) == (5, None)
        cluster.start()
        cluster.run("restore", *config, "--confirm")

        cluster.succeeds(first)
        assert cluster.succeeds(finishes)["attempts"][0]["end_reason"] == "COMPLETED"
        assert cluster.lines(finishes)[0].startswith("up ")
        held = cluster.until(moves, lambda job: "still runs as" in job["message"])
        assert (held["state"], held["reason"]) == ("PENDING", "RESTORED")
        assert cluster.status(steady)["state"] == "RUNNING"
        new = cluster.submit("true")
        assert int(new.partition("-")[0]) == int(later.partition("-")[0]) + 1
        cluster.succeeds(new)
        log = (cluster.home / "scheduler.log").read_text()
        assert f"local-{later}-1 has our tag but is not in the journal" in log
        assert f"Job {later} is later than the backup" in log

        for name in ("steady", "moves", "later"):
            (tmp_path / name).touch()
        assert [len(cluster.succeeds(job)["attempts"]) for job in (steady, moves)] == [1, 1]
        cluster.succeeds(waits)
        assert cluster.lines(waits) == ["its snapshot"]
        outcome = tmp_path / "jobs" / later / "outcomes" / "allocation-1.json"
        assert "COMPLETED" in until(lambda: outcome.exists() and outcome.read_text())
        names = starts.read_text().split()
        assert len(names) == len(set(names)) == 5


def test_an_attempt_that_began_after_the_backup_is_adopted_and_can_still_save(tmp_path, gate):
    """The backup has the first attempt. That crashes, and the second starts in its containers."""
    crash = f"os.environ['YARN_GPU_ATTEMPT'] == '1' and os.path.exists('{gate}') and os.abort()"
    with LocalCluster(tmp_path / "home") as cluster:
        job = counter(cluster, {"in_step": crash}, retries=1, resources={"gpus": 2})
        until_stepping(cluster, job)
        config = load_config(cluster.home / "scheduler.yaml")
        back_up(config, tmp_path / "backup")
        gate.touch()
        until_stepping(cluster, job, attempt=2)
        gpus = cluster.status(job)["attempts"][1]["workers"][0]["gpus"]
        cluster.kill()
        restore(config, tmp_path / "backup")
        cluster.start()
        until_stepping(cluster, job, attempt=2)
        first, second = suspend(cluster, job)["attempts"]
        assert (first["end_reason"], second["end_reason"]) == ("RANK_FAILED", "SUSPENDED")
        assert [gpu["uuid"] for gpu in second["workers"][0]["gpus"]] == [g["uuid"] for g in gpus]
        assert second["saved"] == f"step-{steps(cluster, job, attempt=2)[-1]}"


@pytest.mark.parametrize("keeps_audit_log", [False, True])
def test_what_may_have_changed_since_waits_and_no_gpu_gets_two_owners(tmp_path, keeps_audit_log):
    """At the backup `first` has one node, the other is drained, and `cancelled` waits.

    Afterwards `cancelled` is cancelled, `live` takes the place of `first`, a token is revoked and
    the drain gets another reason. Then the state folder is lost.
    """

    def submit(name):
        return cluster.gated(tmp_path / name, resources={"gpus": 2, **SMALL})

    def node_states():
        return [
            node["state"] for node in json.loads(cluster.run("nodes", "--json").stdout)["nodes"]
        ]

    settings = {"local": {"nodes": 2, "gpus": 2}, "job_root": str(tmp_path / "jobs")}
    with LocalCluster(tmp_path / "home", listen="127.0.0.1:0", **settings) as cluster:
        config, backup = ("--config", cluster.home / "scheduler.yaml"), tmp_path / "backup"
        kept, revoked = with_token(cluster, "user1"), with_token(cluster, "user2")
        cluster.run("drain", "simulated-2", "--reason", "a fan")
        first = submit("first")
        cluster.until_printed(first, "up ")
        cancelled = submit("cancelled")
        cluster.run("backup", *config, backup)

        cluster.run("cancel", cancelled)
        live = submit("live")
        (tmp_path / "first").touch()
        cluster.until_printed(live, "up ")
        cluster.run("token", "revoke", revoked.token_id)
        cluster.run("drain", "simulated-2", "--reason", "a cable")
        old_operator = cluster.endpoint
        cluster.kill()
        for path in cluster.state_dir.iterdir():
            if path.name not in ("containers", "audit.log" * keeps_audit_log):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        # The second run must not take the tokens that the first has put there for current ones.
        for _ in range(2):
            assert "restore --confirm" in cluster.run("restore", *config, backup).stdout
        cluster.start()

        cluster.succeeds(first)
        new, small = submit("new"), cluster.submit("true")
        for job in (new, small, *[cancelled] * (not keeps_audit_log)):
            status = cluster.until(job, lambda status: "restore --confirm" in status["message"])
            assert (status["state"], status["reason"]) == ("PENDING", "RESTORED")
        assert "restore --confirm" in cluster.run("why", new).stdout
        with refused("UNAUTHENTICATED", "may have been revoked"):
            list(kept.client.list_jobs())
        with refused("UNAUTHENTICATED"), Client(old_operator) as client:
            list(client.list_jobs())
        assert list(with_token(cluster, "user3").client.list_jobs()) == []
        if keeps_audit_log:
            until(lambda: "a cable" in cluster.run("nodes").stdout)
        else:
            cluster.run("cancel", cancelled)
            cluster.run("token", "revoke", revoked.token_id)

        cluster.run("restore", *config, "--confirm")
        assert list(kept.client.list_jobs()) == []
        with refused("UNAUTHENTICATED", "was revoked"):
            list(revoked.client.list_jobs())
        cluster.succeeds(small)
        # The GPUs stay withheld across a restart too.
        cluster.kill()
        cluster.start()
        cluster.until(new, lambda status: f"Job {live} may be using its GPUs" in status["message"])
        assert node_states() == ["DEGRADED", "DRAINED"]
        assert cluster.status(new)["attempts"] == []

        (tmp_path / "live").touch()
        cluster.until_printed(new, "up ")
        assert cluster.ranks(live) == []
        status = cluster.status(cancelled)
        assert (status["state"], status["attempts"]) == ("CANCELLED", [])
