"""What CUDA gets when a rank's Python, or its shell, puts numbers into CUDA_VISIBLE_DEVICES."""

import subprocess
import sys
from pathlib import Path

import pytest

import yarn_gpu.worker.setup

RANK_PATH = Path(yarn_gpu.worker.setup.__file__).with_name("rank_path")
OWN = "1=GPU-a,2=GPU-b,6=GPU-c"
# A child that inherits the environment sees what CUDA would.
PROGRAM = """
import os
CUDA = "CUDA_VISIBLE_DEVICES"
{}
print(os.environ.get(CUDA), flush=True)
os.execv("/usr/bin/env", ["env", "printenv", CUDA])
"""


def seen(statement, given="GPU-a,GPU-b,GPU-c", own=OWN, folder=""):
    """Returns what Python reads, and what CUDA reads."""
    env = {"PYTHONPATH": f"{RANK_PATH}:{folder}", "YARN_GPU_OWN_DEVICES": own}
    env |= {} if given is None else {"CUDA_VISIBLE_DEVICES": given}
    command = [sys.executable, "-c", PROGRAM.format(statement)]
    return tuple(subprocess.check_output(command, env=env, text=True).splitlines())


@pytest.mark.parametrize(
    ("written", "for_python", "for_cuda"),
    [
        ("GPU-b", "GPU-b", "GPU-b"),
        ("0", "0", "GPU-a"),
        ("2, 1", "2,1", "GPU-c,GPU-b"),
        ("1,-1,0", "1", "GPU-b"),
        ("0,1,2,3,4,5,6,7", "0,1,2", "GPU-a,GPU-b,GPU-c"),
        ("4,5", "1,2", "GPU-b,GPU-c"),
        ("6", "2", "GPU-c"),
        ("-1", "-1", "-1"),
        ("", "", ""),
    ],
)
def test_numbers_count_the_workers_own_gpus(written, for_python, for_cuda):
    assert seen("", given=written) == (for_python, for_cuda)
    assert seen(f"os.environ[CUDA] = {written!r}") == (for_python, for_cuda)


def test_without_the_variable_cuda_still_sees_only_the_workers_gpus():
    assert seen("", given=None)[1] == "GPU-a,GPU-b,GPU-c"
    assert seen("os.environ.clear()") == ("None", "GPU-a,GPU-b,GPU-c")


def test_a_job_without_gpus_gets_none_by_number():
    assert seen("os.environ.update({CUDA: '0'})", given="", own="") == ("", "")


def test_vllm_reads_nvmls_numbers_and_may_write_them_for_its_children(tmp_path):
    """A toy stands in for vLLM, which calls int() on each entry."""
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/envs.py").touch()
    (tmp_path / "vllm/__init__.py").write_text(
        "import os, vllm.envs\nids = list(map(int, os.environ['CUDA_VISIBLE_DEVICES'].split(',')))"
    )
    assert seen("import vllm", folder=tmp_path) == ("1,2,6", "GPU-a,GPU-b,GPU-c")
    assert seen("import vllm", given="0", folder=tmp_path) == ("1", "GPU-a")
    second = "import vllm; os.environ[CUDA] = str(vllm.ids[1])"
    assert seen(second, folder=tmp_path) == ("2", "GPU-b")
    child = "os.execve(sys.executable, [sys.executable, '-c', {!r}], os.environ.copy())"
    child = f"{second}; import sys; {child.format(PROGRAM.format(''))}"
    assert seen(child, folder=tmp_path) == ("2", "GPU-b")
