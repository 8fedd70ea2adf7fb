"""The user's pages, each followed from top to bottom. See docs/testing.md."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, Cluster, LocalCluster, need, processes_with, until
from manual.pages import blocks

from yarn_gpu_scheduler.state.certificates import new_key_pair

pytestmark = pytest.mark.slow

# Each page, whose commands must all succeed, and what following it prints.
PAGES = {
    "checkpoints.md": ["accuracy 0.97", "resumed after step"],
    "cli.md": ["\ndone\n"],
    "concepts.md": ["rank 3 of 4"],
    "job-file.md": ["-"],
    "managing.md": ["time_limit 2h.", "Deleted 1 job"],
    "metrics.md": [" at step 200, min ", "https://127.0.0.1:"],
    "roles.md": ["[attempt 1 client 0 rank 0] the servers are at 127.0.0.1:"],
    "sweeps.md": ["SUCCEEDED"],
    "troubleshooting.md": ['Rank 0:\n  File "train.py"'],
}


@pytest.fixture(scope="module")
def _scheduler(tmp_path_factory):
    """With TLS and the kind of certificate that a scheduler makes for itself beyond loopback."""
    folder, keys = tmp_path_factory.mktemp("manual"), new_key_pair()
    (pem := folder / "keys.pem").write_text(keys.key + keys.certificate)
    tls = {"certificate_file": str(pem), "key_file": str(pem)}
    with LocalCluster(folder / "home", listen="127.0.0.1:0", tls=tls) as cluster:
        yield cluster


@pytest.fixture
def scheduler(_scheduler, tmp_path):
    from yarn_gpu.cli.main import run

    assert run(["init", "--example", str(tmp_path / "example")]) == 0
    yield _scheduler
    _scheduler.cancel_all()


def section(page, start=None, end=None):
    text = (ROOT / "docs" / page).read_text()
    return text[text.index(start) if start else 0 : text.index(end) if end else None]


def as_script(text):
    """A page's Python is one program, which runs where its last part stands."""
    chosen = [block for block in blocks(text) if block.runs]
    program = [block for block in chosen if block.language == "python" and not block.file]
    steps = []
    for block in chosen:
        if block.file:
            steps.append(f"printf %s {shlex.quote(block.text)} > {block.file}")
        elif block.language == "sh":
            steps.append(block.text)
        elif block in program[-1:]:
            steps.append(f"python -c {shlex.quote(''.join(part.text for part in program))}")
    assert steps
    return "\n".join(["set -eo pipefail", """trap 'echo "FAILED: $BASH_COMMAND"' ERR""", *steps])


def follow(text, cluster, folder, **env):
    with tempfile.TemporaryFile("w+") as output:
        shell = subprocess.Popen(
            ["bash", "-c", as_script(text)],
            cwd=folder,
            env=cluster.env | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(400)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        printed = output.read()
    assert shell.wait() == 0, printed
    return printed


@pytest.mark.parametrize("page", PAGES)
def test_a_page(scheduler, tmp_path, page):
    printed = follow(section(page), scheduler, tmp_path / "example")
    for text in PAGES[page]:
        assert text in printed


def test_the_python_client(scheduler, tmp_path):
    printed = follow(section("api.md", end="## The gRPC API"), scheduler, tmp_path / "example")
    assert "best: {'lr': '0.3'}\nlast point: 200 " in printed


def test_the_quick_start_with_nothing_set_up(tmp_path):
    laptop = Cluster(tmp_path / "home")
    try:
        printed = follow(section("quick-start.md"), laptop, tmp_path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.kill(int(Path(laptop.home, "personal/lock").read_text()), signal.SIGTERM)
        until(lambda: not processes_with("YARN_GPU_HOME", str(laptop.home)))
    assert "Started a personal scheduler" in printed
    assert "resumed after step 200" in printed
    assert list(tmp_path.glob("weights/step-400/weights.json"))


def test_grpcurl_with_tls_and_a_token(scheduler, tmp_path):
    need(shutil.which("grpcurl"), "grpcurl")
    page = section("api.md", "## The gRPC API", "### Go")
    printed = follow(page, scheduler, tmp_path / "example")
    assert "yarn_gpu.v1.SchedulerService" in printed
    assert '"text": "hello from rank 0"' in printed
    assert "JOB_STATE_SUCCEEDED" in printed


@pytest.mark.extended
def test_the_go_client_with_tls_and_a_token(scheduler, tmp_path):
    need(shutil.which("go"), "Go")
    for folder in ("proto", "examples/go-client"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("gen"))
    credentials = section("api.md", "## The gRPC API", "### grpcurl")
    printed = follow(credentials + section("api.md", "### Go"), scheduler, tmp_path)
    assert printed.endswith("\nhello from rank 0\n")

    def run(line, token):
        addresses = f"127.0.0.1:{frozen.getsockname()[1]}, {scheduler.endpoint.address}"
        env = {
            "YARN_GPU_ADDRESS": addresses,
            "YARN_GPU_TOKEN": token,
            "YARN_GPU_CERTIFICATE": str(tmp_path / "scheduler.pem"),
        }
        program = tmp_path / "examples/go-client/yarn-gpu-client"
        done = subprocess.run([program, line], env=env, capture_output=True, text=True)
        assert done.returncode == 1
        return done.stderr

    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert "RANK_FAILED" in run("exit 3", scheduler.endpoint.token)
        assert "Unauthenticated" in run("true", "wrong")
