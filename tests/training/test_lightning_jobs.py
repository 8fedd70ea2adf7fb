"""Lightning scripts with no mention of yarn-gpu, as whole jobs on the local backend."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from harness import need
from lightning_attempts import ENV, PROGRAMS
from trainers import suspend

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


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        pytest.param("", {"workers": 2, "launcher": "torch"}, id="two workers"),
        pytest.param("2 ddp", {}, id="ddp", marks=pytest.mark.extended),
        pytest.param("2 ddp_spawn", {}, id="ddp_spawn", marks=pytest.mark.extended),
    ],
)
def test_a_script_that_is_suspended_in_mid_epoch_ends_as_if_never_stopped(
    cluster, uninterrupted, tmp_path, arguments, keys
):
    job = cluster.submit(
        f"python train.py 3 $((YARN_GPU_ATTEMPT == 1)) {arguments}",
        {"train.py": SCRIPT.read_text()},
        checkpoint={
            "every": "7 steps",
            "keep": 10,
            "best": {"metric": "val_loss", "direction": "min"},
        },
        env={"OMP_NUM_THREADS": "1"},
        **keys,
    )
    cluster.until_printed(job, "step 2 ")
    stop = suspend(cluster, job)["checkpoint"]["step"]
    assert 0 < stop < 36
    assert not any(line.startswith("weights") for line in cluster.lines(job))
    cluster.client.resume(job)
    status = cluster.succeeds(job)
    assert results(cluster.lines(job)) == uninterrupted
    assert (status["progress"]["step"], status["progress"]["total_steps"]) == (36, 36)
    assert [attempt["warnings"] for attempt in status["attempts"]] == [[], []]
    curves = {series.name: series for series in cluster.client.thinned_metrics(job).series}
    assert curves["val_loss"].steps == [12, 24, 36]
    assert curves["loss"].steps == list(range(1, 37))
    # Only the weights that earned a score have it.
    checkpoints = cluster.client.list_checkpoints(job).checkpoints
    scored = {each.step: "val_loss" in dict(each.metrics) for each in checkpoints}
    assert scored == {step: step % 12 == 0 for step in (stop, 7, 12, 14, 21, 24, 28, 35, 36)}
    outputs = Path(cluster.run("outputs", job, "--download", tmp_path).stdout.strip())
    assert f"weights {(outputs / 'weights.txt').read_text().strip()}" in uninterrupted
    assert [file.name for file in outputs.rglob("*.ckpt")] == ["epoch=2-step=36.ckpt"]
