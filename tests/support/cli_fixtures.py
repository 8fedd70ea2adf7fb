import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from fake_scheduler import FakeScheduler

from yarn_gpu.protocol.rpc.endpoint import write_endpoint


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """An empty YARN_GPU_HOME, short enough to hold a socket, and no other configuration."""
    for name in list(os.environ):
        if name.startswith(("YARN_", "HADOOP_")):
            monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("YARN_GPU_HOME", folder)
        yield Path(folder)


@pytest.fixture
def scheduler(home):
    """A fake scheduler that the user's client.yaml names."""
    fake = FakeScheduler()
    write_endpoint(home / "client.yaml", fake.endpoint)
    yield fake
    fake.stop()


@pytest.fixture
def job_file(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("name: digits\ncommand: echo ${params.lr}\nparams: {lr: 0.1}\n")
    return path


@pytest.fixture
def spawn(tmp_path):
    """Start the real command in the background."""
    processes = []
    # A test run in the background would hand down a SIGINT that is ignored. `preexec_fn` would fix
    # that too, but it forks, and gRPC's fork handlers would then run in the child.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(*args):
        process = subprocess.Popen(
            [sys.executable, "-m", "yarn_gpu", *map(str, args)],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    signal.signal(signal.SIGINT, before)
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def cli(capsys):
    """Run a command in this process, which is much quicker."""
    from yarn_gpu.cli.main import run

    def call(*args):
        code = run([str(arg) for arg in args])
        return subprocess.CompletedProcess(args, code, *capsys.readouterr())

    return call
