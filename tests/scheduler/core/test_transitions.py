"""One table decides which state can follow which."""

import re
from pathlib import Path

import pytest
from core_harness import Rig

import yarn_gpu_scheduler
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.transitions import InvalidTransitionError, transition


def test_a_change_outside_the_table_is_refused_and_leaves_the_job_alone():
    rig = Rig()
    job = rig.run(1)
    rig.end(job)
    before = job.copy()
    with pytest.raises(InvalidTransitionError, match="1-job cannot go from SUCCEEDED to RUNNING"):
        transition(job, State.RUNNING)
    assert job == before


def test_no_other_module_assigns_a_state():
    assignment = re.compile(r"^\s*(\S+, )*(\S+\.)?status\.state(, \S+)* = ", re.MULTILINE)
    sources = Path(yarn_gpu_scheduler.__file__).parent.rglob("*.py")
    found = [path.name for path in sources if assignment.search(path.read_text())]
    assert found == ["transitions.py"]
