"""Lightning scripts with no mention of yarn-gpu, as whole jobs on the local backend."""

import importlib.util
import subprocess
import sys

import pytest
from harness import need
from lightning_attempts import ENV, PROGRAMS
from trainers import suspend

from yarn_gpu.metrics.calls import get_metrics

pytestmark = pytest.mark.slow
SCRIPT = PROGRAMS / "lightning_plain.py"
RESULTS = ("step ", "weights ", "tested ")


def results(lines):
    return sorted(line for line in lines if line.startswith(RESULTS))


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """What two ranks print with no yarn-gpu."""
    need(importlib.util.find_spec("lightning"), "lightning")
    output = subprocess.check_output(
        [sys.executable, SCRIPT, "3", "0", "2"],
        cwd=tmp_path_factory.mktemp("plain"),
        env=ENV,
        text=True,
    )
    return results(output.splitlines())


@pytest.mark.xdist_group("lightning jobs")
@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        pytest.param("", {"workers": 2, "launcher": "torch"}, id="two workers"),
        pytest.param("2 ddp", {}, id="ddp", marks=pytest.mark.extended),
        pytest.param("2 ddp_spawn", {}, id="ddp_spawn"),
    ],
)
def test_a_script_that_is_suspended_in_mid_epoch_ends_as_if_never_stopped(
    cluster, uninterrupted, arguments, keys
):
    job = cluster.submit(
        f"python train.py 3 $((YARN_GPU_ATTEMPT == 1)) {arguments}",
        {"train.py": SCRIPT.read_text()},
        checkpoint={},
        env={"OMP_NUM_THREADS": "1"},
        **keys,
    )
    cluster.until_printed(job, "step 2 ")
    assert 0 < suspend(cluster, job)["checkpoint"]["step"] < 36
    assert not any(line.startswith("weights") for line in cluster.lines(job))
    cluster.client.resume(job)
    status = cluster.succeeds(job)
    assert results(cluster.lines(job)) == uninterrupted
    assert (status["progress"]["step"], status["progress"]["total_steps"]) == (36, 36)
    assert [attempt["warnings"] for attempt in status["attempts"]] == [[], []]
    curves = {series.name: series for series in get_metrics(cluster.client, job).series}
    assert curves["val_loss"].steps == [12, 24, 36]
    assert curves["loss"].steps == list(range(1, 37))
