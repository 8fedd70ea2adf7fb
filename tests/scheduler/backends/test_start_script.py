"""Before a worker's first contact: its node's Python, and the download of its runtime."""

import platform
import subprocess
import sys

import pytest
from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu_scheduler.backends.yarn import agent_archive, python_archive, start_script

NAME = f"python{sys.version_info.major}.{sys.version_info.minor}"
RIGHT = platform.python_version()


def start(tmp_path, python, module):
    (tmp_path / agent_archive.FOLDER).mkdir(exist_ok=True)
    (tmp_path / agent_archive.FOLDER / "__main__.py").write_text("import sys; print(sys.argv[1:])")
    command = ["/bin/sh", "-c", start_script.start_script(python and str(python), module)]
    env = {"PATH": str(tmp_path)}
    return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)


def program(path, version):
    """It answers the probe with `version`, and otherwise prints its own folder's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    script = f'[ "$1" = -V ] && echo Python {version} || echo {path.parent.name}'
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_the_operators_python_comes_first_then_the_shipped_one_and_then_the_nodes(tmp_path):
    shipped = program(tmp_path / python_archive.FOLDER / "bin" / NAME, RIGHT)
    chosen = program(tmp_path / "chosen/a $python", RIGHT)
    assert start(tmp_path, chosen, "yarn_gpu.master").stdout == "chosen\n"
    assert start(tmp_path, None, "yarn_gpu.master").stdout == "bin\n"
    # yarn.python names a path on the nodes, which an image need not have.
    assert start(tmp_path, "/no/python", "yarn_gpu.master").stdout == "bin\n"
    shipped.write_text("#!/bin/sh\nexit 127\n")
    assert start(tmp_path, None, "yarn_gpu.master").stdout == "['yarn_gpu.master']\n"


def test_the_start_script_runs_only_a_python_like_the_schedulers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    program(tmp_path / "python3", "3.6.8")
    master, worker = (start(tmp_path, None, f"yarn_gpu.{m}") for m in ("master", "worker"))
    assert f"python3 is 3.6 on {platform.machine()}." in master.stderr
    assert (worker.returncode, worker.stdout, worker.stderr) == (0, "", master.stderr)
    said = f"Application driver failed with exit code {master.returncode}, see logs"
    assert "cannot run the scheduler's Python 3." in start_script.explain_exit(said)
    assert start_script.explain_exit("Application driver failed with exit code 1, see logs") == ""


@pytest.mark.parametrize(
    ("image", "reason", "said"),
    [
        ("", "START_FAILED", "Node n1 cannot run Python 3.11 on x86_64"),
        ("team/train", "LAUNCH_FAILED", "The image team/train cannot run Python 3.11 on x86_64"),
    ],
)
def test_a_missing_python_is_the_nodes_fault_or_the_images(image, reason, said):
    rig = GangRig(2, spec={"runtime": {"image": image}})
    rig.handle(ContainerExited(1, "", missing_python="3.11 on x86_64"))
    rig.wait(40)
    assert (rig.reason, rig.outcome.HasField("worker")) == (reason, not image)
    assert rig.outcome.message.startswith(said)


@pytest.mark.parametrize(
    ("venv", "reason"), [("hdfs:///a.tgz", "LAUNCH_FAILED"), ("/uploaded", "START_FAILED")]
)
def test_an_archive_that_yarn_cannot_unpack_is_the_jobs_fault_unless_it_was_checked(venv, reason):
    rig = GangRig(2, spec={"runtime": {"venv": venv}})
    rig.handle(ContainerExited(1, "", bad_archive=True))
    rig.wait(40)
    assert rig.reason == reason


def test_a_download_may_outlast_the_start_timeout_but_not_for_ever():
    rig = GangRig(2, spec={"runtime": {"venv": "/venv"}})
    rig.report([0], "READY", ports=[1])
    rig.handle(ContainerGranted(1))
    rig.wait(1700)
    assert not rig.orders[0].stop
    rig.wait(200)
    assert rig.reason == "START_FAILED"


def test_a_gang_that_is_not_whole_gets_no_time_for_downloads():
    rig = GangRig(2, spec={"runtime": {"venv": "/venv"}})
    rig.handle(ContainerGranted(1))
    rig.wait(61)
    assert rig.reason == "NOT_GRANTED"
