"""Saves and restores on an HDFS of six DataNodes and two NameNodes, over HTTPS, while they fail."""

import hashlib
import io
import random

import pytest
import variants
from sandbox_harness import Sandbox
from trainers import COUNTER, steps, suspend, until_stepping

pytestmark = pytest.mark.hadoop

# The weights fill six blocks, so that nearly every copy involves each DataNode.
WEIGHTS = "__import__('random').Random({step}).randbytes(6 << 20)"
CHECK_WEIGHTS = f"""
    from yarn_gpu import training
    if (run := training.attach()).resume_from:
        saved = (run.resume_from / "weights").read_bytes()
        print("weights are right:", saved == {WEIGHTS.format(step="run.step")})
"""
LARGE = random.Random(0).randbytes(6 << 20)


@pytest.fixture(scope="module")
def _cluster():
    changes = [
        variants.https,
        variants.two_namenodes,
        variants.small_blocks,
        variants.impatient_datanodes,
    ]
    with Sandbox.started(nodes=1, datanodes=6, variants=changes) as cluster:
        yield cluster


@pytest.fixture
def yarn(_cluster):
    yield _cluster
    _cluster.restore()


def digest(content):
    return hashlib.sha256(content).hexdigest()


class Interrupted(io.BytesIO):
    """Calls `fault` once a third of it has been read."""

    def __init__(self, fault):
        super().__init__(LARGE)
        self._fault = fault

    def read(self, count):
        if self.tell() == len(LARGE) // 3:
            self._fault()
        return super().read(count)


def test_a_job_saves_and_resumes_with_a_dead_datanode_and_after_a_failover(yarn):
    save = f"(folder / 'weights').write_bytes({WEIGHTS.format(step='step')})"
    job = yarn.submit(
        "python train.py",
        {"train.py": CHECK_WEIGHTS + COUNTER},
        params={"step_s": "0.2", "steps": "1000000", "in_save": save},
        checkpoint={},
    )
    until_stepping(yarn, job)
    yarn.kill("datanode-1")
    yarn.fail_over()
    suspend(yarn, job)
    last = steps(yarn, job)[-1]
    # It holds replicas of the checkpoint.
    yarn.kill("datanode-2")
    yarn.run("resume", job, "--set", f"params.steps={last + 1}")
    assert len(yarn.succeeds(job)["attempts"]) == 2
    assert "weights are right: True" in yarn.lines(job)
    assert steps(yarn, job) == list(range(1, last + 2))


def test_every_file_is_written_and_read_with_a_dead_datanode(yarn):
    store = yarn.store("/dead")
    store.create("before", LARGE)
    yarn.kill("datanode-3")
    for number in range(4):
        store.create(f"large-{number}", LARGE)
        store.create(f"small-{number}", b"x")
    for name in store.names(""):
        assert digest(store.read(name)) == digest(b"x" if "small" in name else LARGE)
    assert len(store._names("")) == 9


def test_files_are_written_and_read_with_a_datanode_that_hangs(yarn):
    store = yarn.store("/hanging")
    store.create("before", LARGE)
    yarn.freeze("datanode-4")
    store.create("large", LARGE)
    store.create("small", b"x")
    for name, content in {"before": LARGE, "large": LARGE, "small": b"x"}.items():
        assert digest(store.read(name)) == digest(content)


def test_an_upload_goes_on_when_the_active_namenode_dies(yarn):
    def fail():
        yarn.kill(yarn.active_namenode)
        yarn.fail_over()

    store = yarn.store("/failover")
    store.create_from("large", Interrupted(fail))
    assert digest(store.read("large")) == digest(LARGE)
