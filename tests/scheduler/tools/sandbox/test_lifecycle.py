"""Up and down, with a stand-in scheduler so that each test takes a moment."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import until

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.tools import sandbox
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons, cause_in
from yarn_gpu_scheduler.tools.sandbox.folders import Layout

# It runs one job in a session of its own, and tells the test both ids.
SERVING = """
import json, os, pathlib, subprocess, sys, time
state = pathlib.Path(json.load(open(sys.argv[1]))["state_dir"])
state.mkdir(exist_ok=True)
job = subprocess.Popen(["sleep", "600"], start_new_session=True)
(state / "pids").write_text(f"{os.getpid()} {job.pid}")
(state / "client.yaml").touch()
time.sleep(600)
"""


class Sandbox:
    def __init__(self, tmp_path):
        self.folder = tmp_path / "a földer's name"
        self.scheduler_source = tmp_path / "yarn_gpu_scheduler.py"
        self.scheduler_source.write_text(SERVING)
        self.env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
        self.client_config = self.folder / "scheduler" / "client.yaml"
        self.said = []

    def up(self, hadoop=None, **shape):
        sandbox.up(
            self.folder,
            hadoop=hadoop,
            trust_all_users=bool(hadoop),
            env=self.env,
            progress=self.said.append,
            **shape,
        )
        return self.processes()

    def down(self, delete=False):
        return sandbox.down(self.folder, delete=delete, progress=self.said.append)

    def processes(self):
        pids = (self.folder / "scheduler" / "pids").read_text().split()
        return [psutil.Process(int(pid)) for pid in pids]


@pytest.fixture
def box(tmp_path):
    box = Sandbox(tmp_path)
    yield box
    box.down()


def kill(process):
    process.kill()
    until(lambda: not process.is_running())


def test_down_ends_what_up_started(box):
    processes = box.up(nodes=3, gpus=1)
    assert box.folder.stat().st_mode & 0o777 == 0o700
    assert json.loads((box.folder / "scheduler.yaml").read_text()) == {
        "state_dir": str(box.folder / "scheduler"),
        "listen": "127.0.0.1:0",
        "backend": "local",
        "simulated_gpus": True,
        "local": {"nodes": 3, "gpus": 1, "cpus": 16, "memory": "32GiB"},
    }
    assert box.down() is True
    assert [process.is_running() for process in processes] == [False, False]
    assert not box.client_config.exists()
    assert (box.folder / "logs" / "scheduler.log").exists()
    assert box.down() is False


def test_simultaneous_ups_start_one_sandbox(box):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: box.up(), range(2))
    assert first == second
    assert box.said[-1] == "The sandbox is already up: 2 nodes of 4 simulated GPUs, without Hadoop"


def test_another_shape_is_refused_and_nothing_ends(box):
    processes = box.up()
    with pytest.raises(YarnGpuError, match=r"already up with 2 nodes.*asked for 3.*sandbox down"):
        box.up(nodes=3)
    assert box.processes() == processes


def test_a_sandbox_that_lost_a_daemon_does_not_pass_for_whole(box):
    box.up()
    daemons = Daemons(Layout(box.folder))
    daemons.start("datanode", ["sleep", "600"], box.env)
    kill(daemons.process("datanode"))
    with pytest.raises(YarnGpuError, match="only partly up: its datanode has ended"):
        box.up()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_down_ends_a_job_whose_scheduler_was_killed(box):
    scheduler, job = box.up()
    kill(scheduler)
    assert box.down() is True
    assert not job.is_running()


def test_a_process_that_ignores_sigterm_is_killed(box):
    box.scheduler_source.write_text(f"import signal; signal.signal(15, signal.SIG_IGN)\n{SERVING}")
    processes = box.up()
    box.down()
    assert [process.is_running() for process in processes] == [False, False]


def test_after_a_reboot_up_starts_again_and_spares_the_new_owner_of_an_id(box):
    for process in box.up():
        kill(process)
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            record = box.folder / "pids" / "scheduler.daemon"
            record.write_text(json.dumps({**json.loads(record.read_text()), "pid": stranger.pid}))
            box.up(nodes=1)
            assert box.said[-1].startswith("The sandbox is up: 1 node")
            assert stranger.poll() is None
        finally:
            stranger.kill()


def test_a_daemon_that_dies_is_reported_with_its_cause(box):
    box.scheduler_source.write_text("raise OSError('the disk is full')")
    with pytest.raises(YarnGpuError) as raised:
        box.up()
    assert str(raised.value) == (
        "The sandbox's scheduler ended while starting: OSError: the disk is full\n"
        f"Its log is {box.folder}/logs/scheduler.log"
    )
    assert box.down() is False


def test_the_cause_in_a_java_log_is_the_innermost():
    log = (
        "12:00 ERROR NodeManager: Error starting NodeManager\n"
        "org.apache.hadoop.yarn.webapp.WebAppException: Error starting http server\n"
        "\tat org.apache.hadoop.yarn.webapp.WebApps.start(WebApps.java:1)\n"
        "Caused by: java.net.BindException: Address already in use\n"
        "12:00 INFO NodeManager: SHUTDOWN_MSG:\n"
    )
    assert cause_in(log) == "java.net.BindException: Address already in use"


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"hadoop": "3.4"}, "all three numbers"),
        ({"hadoop": "../3.4.1"}, "not a Hadoop 3 release"),
        ({"hadoop": "3.4.1"}, "the path contains ' '.*Set YARN_GPU_HOME"),
    ],
)
def test_bad_input_is_refused(box, shape, message):
    with pytest.raises(BadInputError, match=message):
        box.up(**shape)


def test_environment_needs_a_running_hadoop(box):
    with pytest.raises(YarnGpuError, match="No sandbox is up"):
        sandbox.environment(box.folder)
    box.up()
    with pytest.raises(YarnGpuError, match="started with --no-hadoop"):
        sandbox.environment(box.folder)


def test_results_outlast_a_down_a_reboot_and_a_failed_start_until_they_are_deleted(box):
    box.up()
    (result := box.folder / "scheduler" / "result").write_text("kept")
    box.down()
    assert "--delete" in box.said[-1]
    with pytest.raises(BadInputError):
        box.up(hadoop="3.4.1")
    assert any("other kinds of sandbox (no-hadoop)" in line for line in box.said)
    box.scheduler_source.write_text("raise OSError('the disk is full')")
    with pytest.raises(YarnGpuError, match="the disk is full"):
        box.up()
    box.scheduler_source.write_text(SERVING)
    for process in box.up(nodes=3):
        kill(process)
    box.up()
    assert result.read_text() == "kept"
    box.down()
    assert box.down(delete=True) is False
    assert not list(box.folder.rglob("result"))


def test_the_jobs_that_the_first_release_left_behind_are_kept(box):
    (job := box.folder / "scheduler" / "jobs" / "1-bcdfg").mkdir(parents=True)
    box.up()
    assert job.is_dir()
