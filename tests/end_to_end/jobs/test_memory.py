"""A worker's limits on memory. The local backend gets those that a YARN container would have."""

import resource

import pytest
from harness import LocalCluster, until

from yarn_gpu.worker.processes.memory import LIMIT_VARIABLE

pytestmark = pytest.mark.slow

# Each loader's copy fits, but all of them together do not.
COPYING_LOADERS = """
    import os, time
    held = bytearray(b"x") * (100 << 20)
    os.fork(), os.fork()
    held[::4096] = b"y" * (len(held) // 4096)
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    home = tmp_path_factory.mktemp("limited") / "home"
    wrapper = ("bash", "-c", 'ulimit -S -l 0; exec "$@"', "bash")
    with LocalCluster(home, wrapper=wrapper, env={LIMIT_VARIABLE: "256"}) as cluster:
        yield cluster


def test_a_worker_over_its_memory_is_ended_before_the_rest_of_its_line_runs(limited):
    command = "[ $RANK = 0 ] && sleep 600; python train.py; echo went on"
    job = limited.submit(command, {"train.py": COPYING_LOADERS}, workers=2)
    status = limited.until_state(job, "FAILED")
    assert status["reason"] == "OUT_OF_MEMORY"
    assert "Worker 1 on " in status["message"]
    assert "more than its 256MiB" in status["message"]
    assert limited.lines(job) == []
    until(lambda: not limited.ranks(job))


def test_a_rank_may_lock_as_much_memory_as_the_hard_limit_allows(limited):
    job = limited.submit("ulimit -S -l")
    limited.succeeds(job)
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    assert limited.lines(job) == ["unlimited" if hard < 0 else str(hard >> 10)]
