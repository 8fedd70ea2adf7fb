"""What doctor makes of a node's facts, and of an all-reduce."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cuda_stub
import environments
import msgspec
import pytest
from harness import ROOT

from yarn_gpu.v1.job_pb2 import Gpu
from yarn_gpu_scheduler.tools.doctor import gang, gang_checks, node_facts
from yarn_gpu_scheduler.tools.doctor.trial import Facts, NodeReport, Reduction, Trial


@pytest.fixture(scope="module")
def look(tmp_path_factory):
    """Runs the real `node_facts` as a worker with two GPUs would, and may change what it found."""
    driver = cuda_stub.build(tmp_path_factory.mktemp("driver"))

    def run(cuda="0", limit="", kind="GPU", **changes):
        env = {"CUDA_STUB": cuda, "LD_LIBRARY_PATH": str(driver), "CUDA_VISIBLE_DEVICES": "a,b"}
        script = "import json, node_facts; print(json.dumps(node_facts.facts()))"
        command = ["bash", "-c", f'{limit}\nexec "$@"', "bash", sys.executable, "-S", "-c", script]
        said = subprocess.check_output(
            command, cwd=Path(node_facts.__file__).parent, env=os.environ | env
        )
        facts = msgspec.convert(json.loads(said) | changes, Facts)
        gpus = [Gpu(uuid=f"{kind}-{name}") for name in "ab"]
        return Trial([NodeReport("n1", gpus, facts.python, [], {}, [facts])])

    return run


def said(findings):
    [finding] = findings
    fixes = (f"{fix.setting}={fix.value}" for fix in finding.fixes)
    return " ".join([finding.result, finding.message, *fixes])


@pytest.mark.parametrize(
    ("cuda", "result", "words", "library"),
    [
        ("0", "OK", "CUDA starts on every GPU", "nccl"),
        ("802", "FAILED", "nvidia-fabricmanager", "gloo"),
        ("100", "FAILED", "MIG mode may have no instances", "gloo"),
        ("999", "FAILED", "on n1 (error 999)", "gloo"),
        ("0 46 3", "FAILED", "busy or unavailable", "gloo"),
        ("0 0 3", "WARNING", "Exclusive_Process", "nccl"),
        ("0 0 0 1", "FAILED", "fewer GPUs", "gloo"),
    ],
)
def test_cuda_is_started_on_each_gpu(look, cuda, result, words, library):
    trial = look(cuda, has_torch=True)
    assert said(gang_checks.cuda(trial)).startswith(result)
    assert words in said(gang_checks.cuda(trial))
    assert gang._choose_library(trial.nodes)[0] == library


def test_nccl_is_not_tried_on_a_mig_instance(look):
    trial = look(kind="MIG", has_torch=True)
    assert gang._choose_library(trial.nodes) == ("gloo", "it does not support MIG")


def test_a_limit_on_locked_memory_matters_only_beside_an_rdma_device(look):
    limited = look(limit="ulimit -l 64", has_rdma=True)
    assert said(gang_checks.locked_memory(limited)).startswith("FAILED A rank may lock 64KiB on n1")
    assert said(gang_checks.locked_memory(limited)).endswith("LimitMEMLOCK=infinity")
    limited.image = "train"
    assert "default-ulimits" in said(gang_checks.locked_memory(limited))
    for fine in (look(has_rdma=False), look(has_rdma=True, lockable_bytes=None)):
        assert said(gang_checks.locked_memory(fine)).startswith("OK")


def test_a_small_dev_shm_is_found(look):
    assert "WARNING /dev/shm holds 64MiB" in said(gang_checks.shared_memory(look(shm_bytes=2**26)))


@pytest.mark.parametrize(
    ("sums", "words"),
    [
        ([[3, 3], [3, 3]], "OK 2 ranks in 2 workers on n1 got the right sum, 3,"),
        # This is what ranks get that each believe that they are alone.
        ([[1, 1], [2, 2]], "FAILED 2 ranks in 2 workers on n1 got the sum 1 instead of 3"),
        ([[3, 3], [3, float("nan")]], "FAILED 2 ranks in 2 workers on n1 got the sum nan"),
        ([[3, 3]], "FAILED Of 2 ranks in 2 workers on n1, only 1 printed"),
    ],
)
def test_every_ranks_sum_is_checked(look, sums, words):
    trial = look()
    trial.reductions.append(Reduction(["n1"], 2, 2, "torch", sums))
    assert said(gang_checks.all_reduce(trial)).startswith(words)


def all_reduce(cluster, *settings, code=0):
    flags = (word for setting in settings for word in ("--set", setting))
    report = json.loads(cluster.run("doctor", "--test-gang", "--json", *flags, code=code).stdout)
    [found] = (finding for finding in report["findings"] if finding["check"] == "all-reduce")
    return f"{found['result']} {found['message']}"


@pytest.mark.slow
def test_the_all_reduce_uses_mpi_in_an_environment_without_torch(cluster, tmp_path):
    prefix = environments.venv(tmp_path / "venv")
    environments.install(prefix, "-c", ROOT / "constraints.txt", "mpich", "mpi4py")
    assert all_reduce(cluster, f"runtime.installed={prefix}").endswith(
        "got the right sum, 3, using mpi4py with MPICH on CPUs. NCCL was not tried, because the "
        "job's python3 has no torch."
    )


@pytest.mark.slow
def test_a_failed_all_reduce_has_its_diagnosis_and_its_error(cluster, tmp_path):
    error = "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
    prefix = environments.venv(tmp_path / "venv")
    (environments.site(prefix) / "torch.py").write_text(f"raise RuntimeError({error!r})")
    found = all_reduce(cluster, f"runtime.venv={prefix}", code=1)
    assert found.startswith("FAILED The all-reduce failed on ")
    assert "limit on locked memory" in found
    assert found.endswith(error)
