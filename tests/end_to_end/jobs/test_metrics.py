"""Metrics and outputs of real jobs, as their owner sees them."""

import csv
import io
import json
import math
import shutil

import pytest
from harness import ROOT, read_tree

pytestmark = pytest.mark.slow

TRAIN = """
    import os, pathlib, time
    from yarn_gpu import training

    run, attempt = training.attach(total_steps=30), int(os.environ["YARN_GPU_ATTEMPT"])
    out = pathlib.Path(os.environ["YARN_GPU_OUTPUT_DIR"])
    (out / "same.txt").write_text(f"attempt {attempt}")
    (out / "own.txt").write_text(f"rank {run.rank}")
    if attempt == 1:
        (out / "early").mkdir()
        (out / "early/notes.txt").write_text("first")
        (out / "secret").symlink_to(os.__file__)
        run.log(step=0, **{"=once": -1})
    for step in range(run.step + 1, 31):
        run.log(loss={7: float("nan"), 8: float("inf")}.get(step, 100 * run.rank + step))
        if run.rank == 1:
            run.log(last_stage=step)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / str(run.rank)).touch()
        if (attempt, step) == (1, 15):
            print("waiting")
            while not os.path.exists(os.environ["GATE"]):
                run.log()
                time.sleep(0.05)
            raise SystemExit(3)
    run.log(score=0.5)
"""


def series_of(cluster, job, *flags):
    (found,) = json.loads(cluster.run("plot", job, "--json", *flags).stdout)["jobs"]
    return {series["name"]: series for series in found["series"]}


def test_curves_and_outputs_go_on_across_a_crash(cluster, gate, tmp_path):
    job = cluster.submit(
        "python t.py",
        {"t.py": TRAIN},
        workers=2,
        retries=1,
        checkpoint={"every": "10 steps"},
        env={"GATE": str(gate)},
    )
    cluster.until_printed(job, "waiting", 2)
    cluster.until(job, lambda status: status["checkpoint"])
    gate.touch()
    status = cluster.succeeds(job)
    assert status["progress"]["metrics"] == {
        "loss": 30,
        "last_stage": 30,
        "score": 0.5,
        "=once": -1,
        "step": 0,
    }

    series = series_of(cluster, job)
    assert series["loss"]["steps"] == series["last_stage"]["steps"] == list(range(1, 31))
    assert series["loss"]["values"] == [*range(1, 7), "NaN", "Infinity", *range(9, 31)]
    assert series["loss"]["attempts"] == [1] * 10 + [2] * 20
    assert (series["score"]["steps"], series["=once"]["steps"]) == ([30], [0])
    rows = list(csv.DictReader(io.StringIO(cluster.run("plot", job, "--csv").stdout)))
    assert (len(rows), rows[0]["metric"], float(rows[0]["value"])) == (62, "'=once", -1)
    assert math.isnan(float([row for row in rows if row["metric"] == "loss"][6]["value"]))
    assert "loss" in cluster.run("plot", job, "-m", "lo*").stdout
    assert "It has =once, last_stage" in cluster.run("plot", job, "-m", "los", code=1).stderr

    assert "secret was not kept: it is a link out" in status["attempts"][0]["warnings"][0]
    assert "secret was not kept" in cluster.run("outputs", job).stderr
    first = cluster.run("outputs", job, "--download", tmp_path).stdout.strip()
    assert read_tree(tmp_path / first) == {
        "same.txt": "attempt 2",
        "own.txt": "rank 0",
        "worker-1/own.txt": "rank 1",
        "early/notes.txt": "first",
    }
    second = cluster.run("outputs", job, "same.txt", "--attempt", 1, "--download", tmp_path)
    assert second.stdout.strip() != first
    assert read_tree(tmp_path / second.stdout.strip()) == {"same.txt": "attempt 1"}
    missing = cluster.run("outputs", job, "nothing", "--download", tmp_path, code=1)
    assert "no output 'nothing'" in missing.stderr


def test_the_solver_gets_its_curve_from_its_log(cluster, tmp_path):
    shutil.copytree(ROOT / "examples/solver", tmp_path / "solver")
    submitted = cluster.run("submit", tmp_path / "solver/job.yaml", "--set", "params.max_iter=300")
    status = cluster.succeeds(job := submitted.stdout.strip())
    loss = series_of(cluster, job)["loss"]
    printed = [float(line.split()[-1]) for line in cluster.lines(job) if "loss =" in line]
    assert (loss["steps"], loss["values"]) == ([100, 200, 300], printed)
    assert (status["progress"]["step"], status["progress"]["total_steps"]) == (300, 300)
    assert status["progress"]["metrics"] == {"loss": printed[-1]}


def test_a_cancelled_job_keeps_its_output_dir_and_outlives_a_catastrophic_pattern(cluster):
    job = cluster.submit(
        f"echo kept > results/a; echo {'a' * 60}!; echo 'loss 3'; echo 'loss 2'; sleep 600",
        output_dir="results",
        metrics=["(?P<slow>(a+)+)$", r"loss (?P<loss>\S+)"],
    )
    cluster.until(job, lambda status: status["progress"] and status["progress"]["metrics"])
    cluster.client.cancel(job)
    status = cluster.until_state(job, "CANCELLED")
    (attempt,) = status["attempts"]
    assert "gave up metrics[0]" in attempt["warnings"][0]
    loss = series_of(cluster, job)["loss"]
    assert (loss["steps"], loss["values"]) == ([1, 2], [3, 2])
    (file,) = json.loads(cluster.run("outputs", job, "--json").stdout)["files"]
    assert (file["path"], file["size_bytes"]) == ("a", 5)
