"""Metrics and outputs on real HDFS, from workers that run from the runtime's archive."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.hadoop

TRAIN = """
    import os, pathlib
    from yarn_gpu import training

    run = training.attach()
    for step in range(1, 50_001):
        run.log(loss=9 if step == 777 else 1)
        run.step_done(step)
    print("score 0.5")
    for name in ("model é.bin", "at 12:30", "at 12%3A30"):
        pathlib.Path(os.environ["YARN_GPU_OUTPUT_DIR"], name).write_text(name)
"""


def test_curves_and_outputs_come_back_even_under_names_that_hdfs_refuses(yarn, tmp_path):
    job = yarn.submit("python train.py", {"train.py": TRAIN}, metrics=[r"score (?P<score>\S+)"])
    status = yarn.succeeds(job)
    assert status["progress"]["metrics"] == {"loss": 1, "score": 0.5}
    loss, score = yarn.client.thinned_metrics(job).series
    assert (loss.total_points, max(loss.values), score.values) == (50_000, 9, [0.5])
    folder = Path(yarn.run("outputs", job, "--download", tmp_path).stdout.strip())
    assert [file.read_text() == file.name for file in folder.iterdir()] == [True] * 3
