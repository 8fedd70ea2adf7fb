"""Before a worker's first contact: its node's Python, and the download of its runtime."""

import subprocess
import sys

import pytest
from gang_harness import GangRig

from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu_scheduler.backends.yarn import agent_archive


def start(tmp_path, python, module, **env):
    (tmp_path / agent_archive.FOLDER).mkdir(exist_ok=True)
    (tmp_path / agent_archive.FOLDER / "__main__.py").write_text("import sys; print(sys.argv[1:])")
    command = ["/bin/sh", "-c", agent_archive.start_script(python, module)]
    return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)


def test_the_start_script_runs_only_a_python_like_the_schedulers(tmp_path):
    old = tmp_path / "old $python"
    old.write_text("#!/bin/sh\necho 3.6 on x86_64\n")
    old.chmod(0o755)
    assert start(tmp_path, sys.executable, "yarn_gpu.master").stdout == "['yarn_gpu.master']\n"

    master, worker = (start(tmp_path, str(old), f"yarn_gpu.{m}") for m in ("master", "worker"))
    assert f"{old} is 3.6 on x86_64." in master.stderr
    assert (worker.returncode, worker.stdout, worker.stderr) == (0, "", master.stderr)
    said = f"Application driver failed with exit code {master.returncode}, see logs"
    assert "has no Python 3." in agent_archive.explain_exit(said)
    assert agent_archive.explain_exit("Application driver failed with exit code 1, see logs") == ""

    # yarn.python names a path on the nodes, which an image need not have.
    in_image = start(tmp_path, str(old), "yarn_gpu.worker", YARN_CONTAINER_RUNTIME_TYPE="docker")
    assert in_image.stdout == "['yarn_gpu.worker']\n"


@pytest.mark.parametrize(
    ("image", "reason", "said"),
    [
        ("", "START_FAILED", "Node n1 has no Python 3.11 on x86_64"),
        ("team/train", "LAUNCH_FAILED", "The image team/train has no Python 3.11 on x86_64"),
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
