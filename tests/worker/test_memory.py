"""The worker's own measure of memory, on real processes."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from yarn_gpu.worker.processes.memory import Pace, used_by

MIB, GIB = 1 << 20, 1 << 30
SIZE = 64 * MIB
PROGRAM = """
import mmap, os, sys, tempfile
SIZE = {size}
def mapped(folder, **how):
    file = tempfile.TemporaryFile(dir=folder)
    file.truncate(SIZE)
    return mmap.mmap(file.fileno(), SIZE, **how)
def write(): held[::4096] = b"y" * (SIZE // 4096)
def read(): held[::4096]
held = {held}
{before}
for _ in range(3):
    if not os.fork():
        break
{after}
os.write(1, b"ready\\n")
sys.stdin.read()
"""


@contextlib.contextmanager
def four_processes(folder, **parts):
    command = [sys.executable, "-S", "-c", PROGRAM.format(size=SIZE, **parts)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, **pipes) as parent:
        assert [parent.stdout.readline() for _ in range(4)] == [b"ready\n"] * 4
        yield [parent.pid, *(child.pid for child in psutil.Process(parent.pid).children())]
        parent.communicate()


@pytest.mark.parametrize(
    ("held", "before", "after", "copies"),
    [
        ("bytearray(SIZE)", "write()", "read()", 1),
        ("bytearray(SIZE)", "write()", "write()", 4),
        ("mmap.mmap(-1, SIZE)", "write()", "write()", 1),
        ("mapped('/dev/shm')", "write()", "read()", 1),
        ("mapped('.')", "read()", "read()", 0),
        ("mapped('.', access=mmap.ACCESS_COPY)", "write()", "read()", 1),
        ("mmap.mmap(-1, 16 * SIZE, mmap.MAP_PRIVATE)", "", "", 0),
    ],
    ids=["forked", "copied", "shared", "shm", "file", "changed file", "untouched"],
)
def test_each_page_that_cannot_be_dropped_counts_once(tmp_path, held, before, after, copies):
    with four_processes(tmp_path, held=held, before=before, after=after) as pids:
        assert copies * SIZE <= used_by(pids) < copies * SIZE + 24 * MIB
    assert used_by(pids) == 0


def measurements(node_bytes, cost_s, seconds):
    """The times at which a job that uses 60 of its 100 GiB is measured."""
    pace, times = Pace(100 * GIB), []
    for now_s in range(seconds):
        if pace.is_due(now_s, node_bytes(now_s)):
            pace.measured(now_s, node_bytes(now_s), 60 * GIB, cost_s)
            times.append(now_s)
    return times


@pytest.mark.parametrize("cost_s", [0.01, 3])
@pytest.mark.parametrize("churn", [0, 50 * GIB])
def test_measuring_takes_under_half_a_percent_of_a_core_however_busy_the_node(cost_s, churn):
    times = measurements(lambda now_s: now_s % 2 * churn, cost_s, 20_000)
    assert 0.002 < len(times) * cost_s / 20_000 < 0.005


def test_a_job_that_is_slow_to_measure_is_measured_as_soon_as_it_could_be_over():
    """Another job frees 200 GiB at 50 s. From 100 s on, this one takes 1 GiB a second."""

    def node_bytes(now_s):
        return (200 * (now_s < 50) + max(0, now_s - 100)) * GIB

    assert measurements(node_bytes, 3, 150) == [0, 141]
