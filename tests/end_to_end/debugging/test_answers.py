"""What the scheduler makes of masters and workers that are silent or wrong."""

import pytest
from harness import LocalCluster

from yarn_gpu.v1.debug_pb2 import Frame, Stack, StackGroup
from yarn_gpu.v1.gang_pb2 import WorkerStacks
from yarn_gpu_scheduler.api.stacks import Grouping
from yarn_gpu_scheduler.core.model.gangs import Group, slots_on
from yarn_gpu_scheduler.core.model.resources import Resources

# Python runs this as a worker starts.
IMPATIENT = """
import sys
if "yarn_gpu.worker" in sys.orig_argv:
    import yarn_gpu.worker.processes.shims
    yarn_gpu.worker.processes.shims.TERMINAL_WAIT_S = 0.1
"""


def at(function, *ranks):
    return StackGroup(ranks=ranks, stack=Stack(frames=[Frame(function=function)]))


def test_a_worker_speaks_once_for_its_own_ranks_and_within_bounds():
    grouping = Grouping(slots_on([Group(4, Resources(0, 1, 1), ranks_per_worker=2)], ["node"] * 4))
    grouping.add(WorkerStacks(worker=0, groups=[at("a", 0, 1), at("not its own", 2)]))
    grouping.add(WorkerStacks(worker=0, groups=[at("again", 0)]))
    grouping.add(WorkerStacks(worker=9, groups=[at("no such worker", 18)]))
    grouping.add(WorkerStacks(worker=1, groups=[at("a", 2), at("x" * (4 << 20), 3)]))
    assert not grouping.complete.is_set()
    assert [
        (g.ranks, g.stack.missing or g.stack.frames[0].function) for g in grouping.groups()
    ] == [
        ([0, 1, 2], "a"),
        ([3], "The answer has no room for more stacks."),
        ([4, 5, 6, 7], "Its worker did not answer."),
    ]


@pytest.mark.slow
def test_a_rank_gives_up_on_its_terminal(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IMPATIENT)
    with LocalCluster(tmp_path / "home", env={"PYTHONPATH": str(tmp_path)}) as cluster:
        alone = cluster.submit("true", env={"YARN_GPU_PTY": "1"})
        cluster.until_state(alone, "FAILED")
        assert "No terminal came" in cluster.lines(alone)[-1]
