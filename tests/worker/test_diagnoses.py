"""Real failures where they can be caused, and otherwise the words that the real programs use."""

import subprocess
import sys

import pytest

from yarn_gpu.v1.job_pb2 import END_REASON_OUT_OF_MEMORY
from yarn_gpu.worker.processes.procfs import oom_kills
from yarn_gpu.worker.ranks.diagnoses import diagnose
from yarn_gpu.worker.ranks.faults import memory_fault, rank_fault
from yarn_gpu.worker.ranks.node_faults import node_fault_in
from yarn_gpu.worker.ranks.timeouts import DYING_S, CollectiveTimeouts

TORCH_OOM = (
    "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a "
    "total capacity of 79.15 GiB of which 1.02 GiB is free."
)
TORCHRUN_REPORT = [
    "Traceback (most recent call last):",
    *['  File "run.py", line 1, in main'] * 12,
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
    *["=" * 60, "train.py FAILED", "-" * 60, "Failures:"],
    *["[1]:", "  time : now", "  host : n1", "  rank : 1", "  exitcode : 1 (pid: 5)"] * 7,
]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("pyhton train.py", "The command pyhton was not found. Nodes do not have your PATH"),
        ("sh -c 'pyhton a'", "The command pyhton was not found."),
        ("exec ./trian.sh", "trian.sh was not found. Check that it is in the workdir"),
        ("echo true > a.sh; ./a.sh", "./a.sh cannot be run. Make it executable"),
        ("printf '#!/bin/sh\\r\\n' > a.sh; chmod +x a.sh; ./a.sh", "Windows line end"),
        ("printf '#!/usr/bin/env sh\\r\\n' > a.sh; chmod +x a.sh; ./a.sh", "Windows line end"),
        ("printf 'true\\r\\n' > a.sh; bash a.sh", "Windows line end"),
        ("$PYTHON trian.py", "trian.py. Check that it is in the workdir"),
        ("$PYTHON -c 'import troch.nn'", "Its Python has no module troch. Add it"),
        ("$PYTHON -m troch", "Its Python has no module troch. Add it"),
        ("$PYTHON -c 'import ctypes; ctypes.CDLL(\"libcudnn.so.99\")'", "library libcudnn.so.99"),
        ("echo a > /dev/full", "A disk is full."),
        ('$PYTHON -c \'open("/dev/full", "wb", 0).write(b"a")\'', "A disk is full."),
        ("ulimit -v 500000; $PYTHON -c 'bytearray(1 << 30)'", "the main memory"),
        ("ulimit -n 20; $PYTHON -c '[open(\"/dev/null\") for _ in range(99)]'", "ulimit -n"),
        ("cat nothing", None),
        ("echo \"No module named 'apex'\"; $PYTHON -c 1/0", None),
        ("echo \"No module named 'apex'\"; seq 30; exit 1", None),
    ],
)
def test_a_real_failure(tmp_path, command, advice):
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=tmp_path,
        env={"PYTHON": sys.executable, "PATH": "/usr/bin:/bin"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    said = diagnose(done.returncode, done.stdout.splitlines())
    assert done.returncode
    assert advice in said if advice else not said


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        ([TORCH_OOM], "Its GPU ran out of memory."),
        ([TORCH_OOM, *TORCHRUN_REPORT], "Its GPU ran out of memory."),
        (["ValueError: bad shape", *TORCHRUN_REPORT], None),
        (["RuntimeError: CUDA error: out of memory", *["frame #1: c10::"] * 60], "Its GPU ran out"),
        (["F0101 syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)"], "Its GPU ran"),
        (
            ["RuntimeError: unable to write to file </torch_1_2>: No space left on device"],
            "/dev/shm",
        ),
        (
            [
                "torch.distributed.DistBackendError: NCCL error, unhandled system error",
                "Last error:",
                "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
            ],
            "locked memory",
        ),
        (["ibvwrap.c:115 NCCL WARN Call to ibv_reg_mr failed"], "locked memory"),
        (["UCX ERROR ibv_create_cq(cqe=4096) failed: Cannot allocate memory"], "locked memory"),
        (["Call to ibv_reg_mr_iova2 failed with error Invalid argument"], None),
        (["OSError: [Errno 122] Disk quota exceeded"], "quota"),
        (["RuntimeError: CUDA error: invalid device ordinal"], "LOCAL_RANK"),
        (["Last error:", "Cuda failure 101 'invalid device ordinal'"], "one worker for each node"),
        (["ValueError: invalid literal for int() with base 10: 'GPU-8932f937'"], "expects numbers"),
    ],
)
def test_what_a_framework_says(lines, advice):
    said = diagnose(1, lines)
    assert advice in said if advice else not said


NOT_READY = (
    "UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Did you run "
    "some cuda functions before calling NumCudaDevices()? Error 802: system not yet initialized"
)
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([NOT_READY, "ValueError: ProcessGroupNCCL is only supported with GPUs"], "Fabric Manager"),
        (["RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"], "exclu"),
        (["cudaError: all CUDA-capable devices are busy or unavailable"], "exclusive"),
        ([ECC, *TORCHRUN_REPORT], "hardware fault"),
        ([ECC, "ValueError: bad shape"], None),
        (["RuntimeError: CUDA error: an illegal memory access was encountered"], None),
        ([TORCH_OOM], None),
    ],
)
def test_a_fault_of_the_node_is_told_from_the_jobs_own(lines, cause):
    said = node_fault_in(lines)
    assert cause in said if cause else not said


def test_a_libcuda_that_the_job_brought_is_not_blamed_on_the_node():
    lines = ["Error 803: system has unsupported display driver / cuda driver combination"]
    assert not node_fault_in(lines)
    assert "compat folder" in diagnose(1, lines)


def test_a_rank_is_a_victim_for_a_while_after_its_collective_has_timed_out():
    now_s = 0
    timeouts = CollectiveTimeouts(lambda: now_s)
    timeouts.hear(0, "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=47")
    timeouts.hear(1, "RuntimeError: Timed out waiting 1800000ms for recv operation to complete")
    timeouts.hear(2, "Timed out waiting for the data server, and the watchdog restarts it")
    assert timeouts.victims == {0, 1}
    now_s = DYING_S
    assert timeouts.victims == set()


def test_the_kernel_is_blamed_only_for_a_rank_that_lost_a_process():
    loader = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."
    for code, lines in [(-9, []), (137, []), (None, []), (1, [loader])]:
        fault = memory_fault(2, "n1", code, lines, 4096)
        assert (fault.reason, fault.failure.rank) == (END_REASON_OUT_OF_MEMORY, 2)
        assert "Raise resources.memory, now 4GiB" in fault.message
    assert memory_fault(2, "n1", 1, ["ValueError: bad shape"], 4096) is None
    assert "dmesg" in rank_fault(2, "n1", -9, []).message


@pytest.mark.parametrize(
    ("groups", "counter", "count"),
    [
        ("0::/yarn/c1", "yarn/c1/memory.events", 3),
        ("4:memory:/yarn/c1\n1:cpu:/\n0::/", "memory/yarn/c1/memory.oom_control", 3),
        ("0::/hidden", "other/memory.events", 50),
    ],
)
def test_kills_are_counted_in_the_cgroup_if_it_tells(tmp_path, groups, counter, count):
    files = {
        "proc/self/cgroup": groups,
        "proc/vmstat": "pgfault 9\noom_kill 50\n",
        f"sys/fs/cgroup/{counter}": "oom_kill_disable 0\noom 9\noom_kill 3\noom_group_kill 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert oom_kills(tmp_path) == count
