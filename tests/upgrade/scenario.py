"""Stores jobs in every state with the last release, and goes on with them under today's code."""

import json
import subprocess
from pathlib import Path

from harness import Cluster, until
from upgrade.programs import LIBRARY, ODD_NAME, PLAIN
from upgrade.release import runs_the_release

_VIEWER = Path(__file__).with_name("viewer.py")
_OUTPUTS = [[ODD_NAME, "accuracy 0.97"], ["rank.txt", "0"], ["worker-1/rank.txt", "1"]]


def assert_contains(found, expected, where=""):
    """Today's answers may have more keys than the release's, but no other value."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            assert key in found, f"{where}/{key}"
            assert_contains(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list) and isinstance(found, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_contains(*pair, f"{where}/{index}")
    else:
        assert found == expected, where


def saved_by_two(step):
    """What the release stored for two workers of LIBRARY."""
    weights = f"weights of step {step}"
    files = {"rng-v1.txt": "of rank 1", "rng.txt": "of rank 0"}
    return files | {"shards/0": weights, "shards/1": weights}


class Upgrade:
    """`cluster` has two nodes of four GPUs, and its scheduler runs the release with no jobs."""

    def __init__(self, cluster, config, release_bin, folder):
        self.cluster, self._config, self._folder = cluster, config, folder
        self._old = Cluster(cluster.home, release_bin / "yarn-gpu")
        self._new = Cluster(cluster.home)
        self.backup = folder / "backup.tar.gz"
        self._audit_log = cluster.state_dir / "audit.log"

    def store_with_the_release(self):
        self._token = self._json(self._old, "token", "create", "user1")["secret"]
        self._revoked = self._json(self._old, "token", "create", "user2")
        self._old.run("token", "revoke", self._revoked["token"]["id"])
        self._store_stopped_jobs()
        self._store_live_jobs()
        self._old.run("backup", "--config", self._config, self.backup)
        self._before = self._view(self._old, *self._stopped)
        self._live_before = {job: self._json(self._old, "status", job) for job in self._live}
        self._tokens_before = self._json(self._old, "token", "list")
        self._audit_before = self._audit_log.read_text()

    def _store_stopped_jobs(self):
        self._gate("open").touch()
        policy = {"every": "1 steps", "keep": 2, "best": {"metric": "loss", "direction": "min"}}
        self.finished_library = self._library("open", workers=2, checkpoint=policy)
        self.finished_plain = self._plain("open")
        failing = self.cluster.job_file("echo boom >&2; exit 3")
        self.failed = self._submit(failing, YARN_GPU_TOKEN=self._token)
        self.suspended_library = self._library("resumed", workers=2)
        self.suspended_plain = self._plain("resumed")
        self._suspend(self._old, self.suspended_library)
        self._suspend(self._old, self.suspended_plain)
        self._old.run("resume", self.suspended_plain)
        self._suspend(self._old, self.suspended_plain, ups=2)
        self.cluster.succeeds(self.finished_library)
        self.cluster.succeeds(self.finished_plain)
        self.cluster.until_state(self.failed, "FAILED")
        self._ended = [self.finished_library, self.finished_plain, self.failed]
        self._stopped = [*self._ended, self.suspended_library, self.suspended_plain]

    def _store_live_jobs(self):
        # Its first attempt fails after the upgrade, so its old workers must start ranks again.
        self.running = self._library(
            "running", {"FAILING_ATTEMPT": "1"}, workers=2, resources={"gpus": 3}, retries=1
        )
        self.interrupted = self._library("resumed", resources={"gpus": 1})
        self.cluster.until_printed(self.running, "up", 2)
        self.cluster.until_printed(self.interrupted, "up")
        files = {"show.sh": 'echo "the key has ${#KEY} letters"'}
        waiting = self.cluster.job_file("sh show.sh", files, secrets=["KEY"], resources={"gpus": 4})
        self.waiting = self._submit(waiting, KEY="opensesame")
        keys = {"sweep": {"grid": {"n": [1, 2]}}, "after": {"succeeded": self.waiting}}
        self.sweep = self._submit(self.cluster.job_file("echo ${params.n}", **keys))
        self._live = [self.running, self.interrupted, self.waiting]
        self._ranks = self.cluster.ranks(self.running)

    def check_under_todays_scheduler(self):
        self._check_that_the_release_stored_everything()
        for client in (self._new, self._old):
            assert_contains(self._view(client, *self._stopped), self._before)
        self._check_that_live_jobs_are_unchanged()
        self._check_that_an_old_master_obeys_a_suspend()
        self._check_that_the_running_and_waiting_jobs_finish()
        self._check_that_suspended_jobs_resume()
        self._check_tokens_and_the_audit_log()

    def check_after_restoring_the_backup(self):
        assert_contains(
            self._view(self._new, *self._ended), {j: self._before[j] for j in self._ended}
        )
        # In the backup these still run or wait. Their folders tell how they ended.
        for job in (self.running, self.waiting):
            self.cluster.succeeds(job)
        assert self.cluster.lines(self.waiting) == ["the key has 10 letters"]

    def _check_that_the_release_stored_everything(self):
        """Otherwise two empty views would pass for equal."""
        library, plain, failed = (self._before[job] for job in self._ended)
        assert [line["text"] for line in library["logs"] if line["rank"] == 1] == ["up", "finished"]
        assert [series["values"] for series in library["metrics"]] == [[1, 0, 1, 2]]
        assert library["output_files"] == _OUTPUTS
        assert {name: dict(files) for name, files in library["checkpoint_files"].items()} == {
            f"step-{step}": saved_by_two(step) for step in (2, 3, 4)
        }
        assert library["checkpoints"]["best"] == "step-2"
        assert [series["values"] for series in plain["metrics"]] == [[1]]
        assert plain["output_files"] == [["plots/a:b.txt", "count 1"]]
        for view, count in ((plain, "1"), (self._before[self.suspended_plain], "2")):
            last = view["checkpoint_files"][view["checkpoints"]["last"]]
            assert last == [["count", count], ["data/table", "written once"]]
        assert failed["status"]["attempts"][0]["failure"]["last_lines"] == ["boom"]

    def _check_tokens_and_the_audit_log(self):
        assert_contains(self._json(self._new, "token", "list"), self._tokens_before)
        own = self._new.run("list", "--json", env={"YARN_GPU_TOKEN": self._token})
        assert [job["id"] for job in json.loads(own.stdout)["jobs"]] == [self.failed]
        refused = self._new.run("list", env={"YARN_GPU_TOKEN": self._revoked["secret"]}, code=1)
        assert "revoked" in refused.stderr
        audit = self._audit_log.read_text()
        assert self.failed in self._audit_before
        assert audit.startswith(self._audit_before)
        assert len(audit) > len(self._audit_before)

    def _check_that_live_jobs_are_unchanged(self):
        keys = ("state", "reason", "spec", "owner", "submit_time", "allocations")
        for job, before in self._live_before.items():
            assert_contains(self._json(self._new, "status", job), {k: before[k] for k in keys}, job)
        assert [self._live_before[job]["state"] for job in self._live] == [
            "RUNNING", "RUNNING", "PENDING",
        ]  # fmt: skip
        swept = self._json(self._new, "list", "--sweep", self.sweep)["jobs"]
        assert [job["reason"] for job in swept] == ["AFTER", "AFTER"]
        assert all(rank.is_running() for rank in self._ranks)
        assert runs_the_release(self._worker_of(self.running))

    def _check_that_an_old_master_obeys_a_suspend(self):
        # The old master answers this once it has found the new scheduler.
        until(
            lambda: self._new.run("exec", self.interrupted, "--", "true", code=None).returncode == 0
        )
        self._new.run("checkpoints", self.interrupted, "--save")
        self._suspend(self._new, self.interrupted)

    def _check_that_the_running_and_waiting_jobs_finish(self):
        self._gate("running").touch()
        status = self.cluster.succeeds(self.running)
        assert [each["end_reason"] for each in status["attempts"]] == ["RANK_FAILED", "COMPLETED"]
        # One allocation means one master, which is the release's.
        assert len(status["allocations"]) == 1
        assert self._view(self._new, self.running)[self.running]["output_files"] == _OUTPUTS
        self._old.run("wait", self.sweep)
        assert self.cluster.lines(self.waiting) == ["the key has 10 letters"]

    def _check_that_suspended_jobs_resume(self):
        """The release's client resumes and submits, and today's masters and workers do the work."""
        steps = {
            job: self.cluster.status(job)["checkpoint"]["step"]
            for job in (self.suspended_library, self.interrupted)
        }
        for job in (*steps, self.suspended_plain):
            self._old.run("resume", job)
        origin = ("--from", f"{self.finished_library}:best")
        derived = self._library("open", options=origin)
        self.cluster.until_printed(self.suspended_plain, "up", 3)
        assert not runs_the_release(self._worker_of(self.suspended_plain))
        self._gate("resumed").touch()
        for job in (*steps, self.suspended_plain, derived):
            self._old.run("wait", job)

        step = steps[self.suspended_library]
        assert self._resumed(self.suspended_library) == [(step, saved_by_two(step))] * 2
        assert self._resumed(derived) == [(2, saved_by_two(2))]
        step = steps[self.interrupted]
        alone = {"rng.txt": "of rank 0", "shards/0": f"weights of step {step}"}
        assert self._resumed(self.interrupted) == [(step, alone)]
        assert "resumed 2 written once" in self.cluster.lines(self.suspended_plain, attempt=3)

        # The release's client also reads what today's workers have stored.
        for client in (self._new, self._old):
            views = self._view(client, self.suspended_library, self.suspended_plain)
            library, plain = views.values()
            assert library["output_files"] == _OUTPUTS
            assert plain["output_files"] == [["plots/a:b.txt", "count 3"]]
            assert [series["values"] for series in plain["metrics"]] == [[1, 2, 3]]
            last = dict(plain["checkpoint_files"][plain["checkpoints"]["last"]])
            assert (last["count"], last["data/table"]) == ("3", "written once")

    def _gate(self, name):
        return self._folder / f"gate-{name}"

    def _library(self, gate, env=None, *, options=(), checkpoint=None, **keys):
        keys |= {"env": {"GATE": str(self._gate(gate)), **(env or {})}}
        keys |= {"checkpoint": checkpoint or {}}
        job_file = self.cluster.job_file("python3 train.py", {"train.py": LIBRARY}, **keys)
        return self._submit(job_file, *options)

    def _plain(self, gate):
        keys = {
            "env": {"GATE": str(self._gate(gate))},
            "checkpoint": {},
            "output_dir": "results",
            "metrics": [r"step (?P<step>\d+) score (?P<score>\d+)"],
        }
        return self._submit(self.cluster.job_file("python3 solve.py", {"solve.py": PLAIN}, **keys))

    def _submit(self, job_file, *options, **env):
        return self._old.run("submit", job_file, *options, env=env).stdout.strip()

    def _suspend(self, client, job, ups=1):
        self.cluster.until_printed(job, "up", ups)
        client.run("suspend", job)
        self.cluster.until_state(job, "SUSPENDED")

    def _resumed(self, job):
        lines = [line.split(" ", 2) for line in self.cluster.lines(job)]
        return [(int(line[1]), json.loads(line[2])) for line in lines if line[0] == "resumed"]

    def _worker_of(self, job):
        parents = (parent for rank in self.cluster.ranks(job) for parent in rank.parents())
        return next(parent for parent in parents if "yarn_gpu.worker" in parent.cmdline())

    def _json(self, client, *args):
        return json.loads(client.run(*args, "--json").stdout)

    def _view(self, client, *jobs):
        command = [client.program.with_name("python"), "-P", _VIEWER, *jobs]
        return json.loads(subprocess.check_output(command, env=client.env, timeout=280))
