"""Training data on real HDFS: copied to the nodes, read in place, and passed along a pipeline."""

import importlib.util
import os
import re
import shutil

import parquet_jobs
import pytest
from harness import ROOT, need

pytestmark = pytest.mark.hadoop


def cached(yarn):
    """By path, the inode and the time of each file of data in the nodes' caches."""
    files = yarn.layout.data.glob("nodemanager-*/usercache/*/yarn-gpu-data/*/??/*")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_folders_and_globs_are_cached_on_each_node_until_a_file_changes(yarn):
    store = yarn.store("/folders")
    for path in ("a/1.txt", "a/deep/$odd #2.txt", "b/3.txt", "b/4.csv"):
        store.create(path, path[-5].encode())
    files = {"all": "hdfs:///folders", "some": "hdfs:///folders/{a,b}/*.txt"}
    file = yarn.job_file(
        "echo $(cat all/a/deep/* all/b/4.csv) $(cd some && find . -type f | sort)",
        runtime={"files": files},
        workers=2,
        ranks_per_worker=1,
        resources={"gpus": 4},
    )
    for url, cause in (("none/", "no such file or folder"), ("*/*.tsv", "nothing matches it")):
        wrong = f"runtime.files.all=hdfs:///folders/{url}"
        assert cause in yarn.run("submit", file, "--set", wrong, code=2).stderr

    before = cached(yarn)
    yarn.succeeds(job := yarn.run("submit", file).stdout.strip())
    assert yarn.lines(job) == ["24 ./a/1.txt ./b/3.txt"] * 2
    first = cached(yarn)
    assert len(first.keys() - before.keys()) == 2 * 4
    # The new file has the old size, and lies two folders down.
    store.remove("a/deep/$odd #2.txt")
    store.create("a/deep/$odd #2.txt", b"5")
    yarn.succeeds(job := yarn.run("submit", file).stdout.strip())
    assert yarn.lines(job) == ["54 ./a/1.txt ./b/3.txt"] * 2
    assert len(cached(yarn).items() - first.items()) == 2


def test_an_unchanged_script_reads_sparks_parquet_in_place(yarn):
    store = yarn.store("/clicks")
    for path, content in parquet_jobs.spark_files().items():
        store.create(path, content)
    job = yarn.submit(
        f"{parquet_jobs.PYTHON} read.py hdfs:///clicks", {"read.py": parquet_jobs.READ}
    )
    yarn.succeeds(job)
    assert parquet_jobs.got(yarn, job) == parquet_jobs.GOT


def test_the_example_pipeline_is_queued_at_once_and_evaluates_the_best_model(yarn, tmp_path):
    """Its first job downloads a model from the Hugging Face hub."""
    need(importlib.util.find_spec("transformers"), "transformers")
    example = shutil.copytree(ROOT / "examples/pipeline", tmp_path / "pipeline")
    hub = [f"--set=env.{k}={v}" for k, v in os.environ.items() if k.startswith(("HF_", "SSL_"))]
    prepare = yarn.run("submit", example / "prepare.yaml", *hub).stdout.strip()
    sweep = yarn.run("submit", example / "tune.yaml").stdout.strip()
    evaluate = yarn.run("submit", example / "evaluate.yaml").stdout.strip()
    waiting = yarn.status(evaluate)
    assert (waiting["reason"], sweep in waiting["message"]) == ("AFTER", True)

    yarn.succeeds(prepare)
    jobs = [yarn.succeeds(job.id) for job in yarn.client.list_jobs() if job.sweep_id == sweep]
    losses = {j["spec"]["params"]["lr"]: j["progress"]["metrics"]["validation_loss"] for j in jobs}
    yarn.succeeds(evaluate)
    [(loss, accuracy)] = re.findall(
        r"20 reviews: loss (\S+), accuracy (\S+)", "\n".join(yarn.lines(evaluate))
    )
    # The other model has learnt next to nothing, and its loss is still near log 2.
    assert losses["0.0003"] < 0.5 < 0.6 < losses["0.000001"], losses
    assert (float(loss) < 0.5, float(accuracy) >= 0.9) == (True, True), (loss, accuracy)
