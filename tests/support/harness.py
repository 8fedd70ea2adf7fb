"""Real schedulers for tests, driven as a user would drive them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from yarn_gpu.client import Client
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu.v1.api_pb2 import UndrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu_scheduler.tools.sandbox.ports import free_ports

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")
# A rank that announces itself, then runs until the test creates the file $GATE.
GATED = 'echo "up $CUDA_VISIBLE_DEVICES"; until [ -e "$GATE" ]; do sleep 0.05; done'
_NOT_INHERITED = ("YARN_", "HADOOP_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "VIRTUAL_ENV")


def until(condition, timeout_s=180, what=None):
    deadline = time.monotonic() + timeout_s
    pause_s = 0.05
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out: {what() if what else condition}"
        time.sleep(pause_s)
        # Polling takes CPU from the processes that we are waiting for.
        pause_s = min(0.2, pause_s * 1.05)
    return value


def need(present, what):
    """CI installs everything, so there a missing dependency is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def free_port():
    """A port below the ephemeral range, so no outgoing connection takes it before it is used."""
    return next(free_ports())


def processes_with(variable, value):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(variable) == value:
                found.append(process)
    return found


def end_reasons(status):
    return [attempt["end_reason"] for attempt in status["attempts"]]


def read_tree(folder):
    """The text of each file under the folder, by its relative path."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


class Cluster:
    """Whichever scheduler the CLI finds through `home`."""

    def __init__(self, home, program=BIN / "yarn-gpu"):
        self.home = Path(home)
        self.program = Path(program)
        self.state_dir = self.home / "state"
        self.env = {
            **{key: os.environ[key] for key in os.environ if not key.startswith(_NOT_INHERITED)},
            "YARN_GPU_HOME": str(home),
            "PATH": f"{self.program.parent}:{os.environ['PATH']}",
        }
        self._client = None

    @property
    def endpoint(self):
        return read_endpoint(self.state_dir / "client.yaml")

    @property
    def client(self):
        self._client = self._client or Client(self.endpoint)
        return self._client

    def follow_new_token(self):
        """A scheduler that starts with an empty state folder has a new operator's token."""
        if self._client and self._client.location.endpoint.token != self.endpoint.token:
            self.close()
            self._client = None

    def run(self, *args, code=0, env=None, cwd=None):
        done = subprocess.run(
            [self.program, *map(str, args)],
            env={**self.env, **(env or {})},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done

    def job_file(self, command, files=None, **keys):
        # Other threads, and a benchmark in another process, may share the cluster.
        folder = Path(tempfile.mkdtemp(prefix=f"{self.home.name}-job-", dir=self.home.parent))
        folder.chmod(0o755)
        for name, text in (files or {}).items():
            (folder / name).write_text(textwrap.dedent(text))
        (folder / "job.yaml").write_text(json.dumps({"command": command, **keys}))
        return folder / "job.yaml"

    def submit(self, command, files=None, **keys):
        return self.run("submit", self.job_file(command, files, **keys)).stdout.strip()

    def gated(self, gate, **keys):
        return self.submit(GATED, env={"GATE": str(gate)}, **keys)

    def status(self, job):
        return to_plain(self.client.get_job(job))

    def until(self, job, condition, timeout_s=180):
        def met():
            status = self.status(job)
            if condition(status):
                return status
            assert status["state"] not in ENDED, (status, self.lines(job)[-30:])
            return None

        return until(met, timeout_s, lambda: self.status(job))

    def until_state(self, job, state, timeout_s=180):
        return self.until(job, lambda status: status["state"] == state, timeout_s)

    def succeeds(self, job, timeout_s=400):
        return self.until_state(job, "SUCCEEDED", timeout_s)

    def lines(self, job, **filters):
        return [line.text for batch in self.client.logs(job, **filters) for line in batch]

    def until_printed(self, job, start, count=1):
        def printed():
            return [line for line in self.lines(job) if line.startswith(start)]

        self.until(job, lambda _: len(printed()) >= count)
        return printed()

    def until_master_has_limit(self, job, time_limit):
        """An update waits only a few seconds for the master, and then warns."""

        def is_confirmed():
            updated = self.client.update(job, overrides={"time_limit": time_limit})
            return not any("has not confirmed" in warning for warning in updated.warnings)

        until(is_confirmed)

    def ranks(self, job):
        return processes_with("YARN_GPU_JOB_ID", job)

    def cancel_all(self):
        jobs = [job.id for job in self.client.list_jobs() if to_plain(job)["state"] not in ENDED]
        for job in jobs:
            self.client.cancel(job)
        for job in jobs:
            self.client.wait(job, timeout_s=180)

    def forget_failures(self):
        """A node where another job failed is suspect, and gets no restart in place."""
        for node in self.client.list_nodes():
            request = UndrainNodeRequest(node=node.name)
            undrain = self.client.stub(SchedulerServiceStub).UndrainNode
            self.client.unary(undrain, request, timeout_s=60)

    def close(self):
        if self._client:
            self._client.close()


class LocalCluster(Cluster):
    """`yarn-gpu serve` on the local backend, by default with 2 nodes of 4 simulated GPUs."""

    def __init__(self, home, *, wrapper=(), env=None, program=BIN / "yarn-gpu", **config):
        super().__init__(home, program)
        self.home.mkdir(parents=True)
        self._wrapper = wrapper
        self.env.update(env or {})
        config = {
            "state_dir": "state",
            "backend": "local",
            "simulated_gpus": True,
            "local": {"nodes": 2, "gpus": 4},
            **config,
        }
        # The local backend serves other users only with this key, which the release lacks.
        if program == BIN / "yarn-gpu":
            config["access"] = {"trust_all_users": True, **config.get("access", {})}
        (self.home / "scheduler.yaml").write_text(json.dumps(config))
        (self.home / "client.yaml").symlink_to(self.state_dir / "client.yaml")
        self.start()

    def start(self):
        (self.state_dir / "client.yaml").unlink(missing_ok=True)
        log = self.home / "scheduler.log"
        with log.open("ab") as out:
            self.scheduler = subprocess.Popen(
                [*self._wrapper, self.program, "serve", "--config", self.home / "scheduler.yaml"],
                env=self.env,
                stdout=out,
                stderr=out,
            )
        ready = (self.state_dir / "client.yaml").exists
        until(lambda: ready() or self.scheduler.poll() is not None)
        assert ready(), log.read_text()
        self.follow_new_token()

    def kill(self):
        self.scheduler.kill()
        self.scheduler.wait()

    def containers(self, module):
        """The live processes of `yarn_gpu.master` or `yarn_gpu.worker`."""
        found = []
        for process in processes_with("YARN_GPU_HOME", str(self.home)):
            with contextlib.suppress(psutil.Error):
                found += [process] * (module in process.cmdline())
        return found

    def master_address(self, job):
        """Where the worker of the job's first allocation was told to find its master."""
        told = self.state_dir / f"containers/local-{job}-1/worker-0.json"
        return json.loads(told.read_text())["master_address"]

    def worker(self, index):
        workers = self.containers("yarn_gpu.worker")
        return next(w for w in workers if w.cwd().endswith(f"/worker-{index}"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            if self.scheduler.poll() is not None:
                self.start()
            self.cancel_all()
            until(lambda: not self.containers("yarn_gpu.master"), 20)
            assert not self.containers("yarn_gpu.worker")
        finally:
            self.close()
            self.kill()
            for process in processes_with("YARN_GPU_HOME", str(self.home)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        assert "Traceback" not in (log := (self.home / "scheduler.log").read_text()), log
