"""Workers in a real image without Python, started by YARN's own Docker runtime and GPU plugin.

Bubblewrap takes the place of the Docker engine. See docker_executor.py.
"""

import json
import shlex
import shutil
import subprocess
import sys

import cuda_stub
import docker_executor
import environments
import pytest
import variants
from harness import ROOT, need
from sandbox_harness import Sandbox

pytestmark = [pytest.mark.hadoop, pytest.mark.extended, pytest.mark.timeout(900)]

NAME = "registry.example.com/train:1"
# The node's PATH leads to another `hostname`.
LOOKING_AROUND = """
    hostname
    command -v python3 || echo "no Python"
    head --bytes 100M /dev/zero > /dev/shm/batch && echo "room in /dev/shm"
    echo "$CUDA_VISIBLE_DEVICES" | tr , '\\n' | wc -l
    id -un > account.txt
"""


@pytest.fixture
def image(tmp_path):
    need(shutil.which("bwrap") and shutil.which("mmdebstrap"), "bubblewrap, mmdebstrap")
    root = tmp_path / "image"
    packages = ("--variant=essential", "--include=libstdc++6")
    subprocess.run(["mmdebstrap", "--quiet", *packages, "bookworm", root], check=True)
    (root / "opt/tools/bin").mkdir(parents=True)
    (root / "opt/tools/bin/hostname").write_text('#!/bin/sh\necho "the image\'s own"\n')
    (root / "opt/tools/bin/hostname").chmod(0o755)
    # Docker adds these two to every container.
    (root / ".dockerenv").touch()
    (root / "etc/hosts").touch()
    yield root
    shutil.rmtree(root)


def docker(image):
    def change(plan):
        folder = cuda_stub.build(plan.layout.data / "plugin")
        plan.files["yarn-site.xml"] |= {
            "yarn.nodemanager.runtime.linux.allowed-runtimes": "default,docker",
            "yarn.nodemanager.resource-plugins.gpu.docker-plugin": "nvidia-docker-v2",
        }
        key = "yarn.nodemanager.linux-container-executor.path"
        for number, node in enumerate(plan.nodes):
            words = [sys.executable, "-IS", docker_executor.__file__, image, folder]
            line = shlex.join(map(str, [*words, node.settings[key]]))
            (program := folder / f"docker-{number}").write_text(f'#!/bin/sh\nexec {line} "$@"\n')
            program.chmod(0o700)
            node.settings[key] = str(program)

    return change


def doctor(yarn, *settings):
    flags = ["--config", yarn.layout.root / "scheduler.yaml", "--test-gang", "--json"]
    flags += (word for setting in settings for word in ("--set", setting))
    done = yarn.run("doctor", *flags, env=yarn.hadoop_env, code=None)
    findings = json.loads(done.stdout)["findings"]
    print(*findings, sep="\n")
    return findings


def test_a_job_and_doctors_gang_run_in_an_image(image, tmp_path):
    with_mpi = environments.venv(tmp_path / "mpi")
    environments.install(with_mpi, "-c", ROOT / "constraints.txt", "mpich", "mpi4py")
    with Sandbox.started(variants=[variants.plugin, docker(image)]) as yarn:
        job = yarn.submit(LOOKING_AROUND, runtime={"image": NAME}, resources={"gpus": 2})
        yarn.until(job, lambda status: status["allocations"] and status["state"] != "STARTING")
        assert yarn.status(job)["attempts"], yarn.status(job)["allocations"][0]["message"]
        yarn.succeeds(job)
        assert yarn.lines(job) == ["the image's own", "no Python", "room in /dev/shm", "2"]
        fetched = yarn.run("outputs", job, "--download", tmp_path).stdout.strip()
        assert (tmp_path / fetched / "account.txt").read_text() == "nobody\n"

        # The sandbox has only loopback, over which UCX does not connect two containers.
        libfabric = "env.MPIR_CVAR_CH4_NETMOD=ofi"
        findings = doctor(yarn, f"runtime.image={NAME}", f"runtime.venv={with_mpi}", libfabric)
        # The first GPU of the first node is put into MIG mode.
        (yarn.layout.data / "plugin/answers/1.mig").write_text("1 1")
        with_mig = doctor(yarn, f"runtime.image={NAME}")
        whole = yarn.node_of("nodemanager-2")

    [failure] = (finding for finding in with_mig if finding["result"] == "FAILED")
    assert "GPU-1 is in MIG mode" in failure["message"]
    [cuda] = (finding["message"] for finding in with_mig if finding["check"] == "cuda")
    assert cuda == f"CUDA starts on every GPU that was tested on {whole}."
    assert [finding for finding in findings if finding["result"] != "OK"] == []
    said = {finding["check"]: finding["message"] for finding in findings}
    assert "got the right sum, 3, using mpi4py" in said["all-reduce"]
    assert said["cuda"].startswith("CUDA starts on every GPU")
    assert "run as nobody" in said["container-user"]
