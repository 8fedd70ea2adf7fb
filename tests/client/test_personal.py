"""Starting the personal scheduler, with a stand-in for it first on the module path."""

import contextlib
import fcntl
import json
import os
import signal
from pathlib import Path

import pytest


@pytest.fixture
def stand_in(tmp_path_factory, monkeypatch, home):
    folder = tmp_path_factory.mktemp("modules")
    module = folder / "yarn_gpu_scheduler.py"
    module.write_text("from fake_scheduler import serve_personal\nserve_personal()\n")
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[1]}/support")
    yield module
    if starts(home):
        stop(home)


def starts(home):
    path = home / "personal" / "starts"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def stop(home):
    with contextlib.suppress(ProcessLookupError):
        os.kill(starts(home)[-1]["pid"], signal.SIGKILL)
    with open(home / "personal" / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def test_racing_submits_start_one_detached_scheduler(spawn, stand_in, job_file, home, monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "hunter2")
    monkeypatch.setenv("LC_TIME", "C")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(job_file.parent))
    processes = [spawn("submit", job_file, "--local") for _ in range(3)]
    # This would hang if the scheduler held a pipe.
    stdouts, stderrs = zip(*(process.communicate() for process in processes), strict=True)
    assert sorted(stdouts) == ["1-abcd\n", "2-abcd\n", "3-abcd\n"], stderrs
    assert "".join(stderrs).count("Started a personal scheduler") == 1
    (start,) = starts(home)
    assert start["session"] == start["pid"]
    assert Path(start["cwd"]).samefile(home / "personal")
    assert "SOME_SECRET" not in start["env"]
    assert start["env"]["LC_TIME"] == "C"


def test_other_commands_restart_it_quietly(spawn, stand_in, home):
    assert "Started a personal scheduler" in spawn("nodes", "--local").communicate()[1]
    stop(home)
    stdout, stderr = spawn("list", "--json").communicate()
    assert (json.loads(stdout)["jobs"], stderr, len(starts(home))) == ([], "", 2)


def test_a_failed_start_gives_the_cause(cli, stand_in, job_file):
    stand_in.write_text("raise SystemExit('the journal is damaged')")
    for _ in range(2):
        result = cli("submit", job_file, "--local")
        assert result.returncode == 3
        assert result.stderr.count("the journal is damaged") == 1
