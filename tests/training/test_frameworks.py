"""The real frameworks, on CPUs, across two workers."""

import importlib.metadata
import importlib.util
import random
import subprocess
import time
from pathlib import Path

import pytest
from harness import BIN, ROOT, need
from trainers import suspend, until_step_is_reported

from yarn_gpu.worker.launchers.own_ranks import wrap_accelerate

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).with_name("programs")


def need_module(name):
    need(importlib.util.find_spec(name), name)


def submit(cluster, command, program, **keys):
    files = {"train.py": (PROGRAMS / f"{program}.py").read_text()}
    return cluster.submit(command, files, **{"workers": 2, "checkpoint": {}, **keys})


def said(cluster, job, word, **filters):
    lines = cluster.lines(job, **filters)
    return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]


def test_the_ddp_example_stopped_at_random_moments_ends_bit_for_bit_as_if_never_stopped(
    cluster, tmp_path
):
    need_module("torch")
    example = ROOT / "examples/ddp/job.yaml"
    job = cluster.run("submit", example, "--set", "params.steps=1000000").stdout.strip()
    moments, saved = random.Random(0), []
    for attempt in range(1, 4):
        if saved:
            cluster.client.resume(job)
        cluster.until_printed(job, "rank ", 2 * attempt)
        time.sleep(moments.uniform(0, 0.3))
        saved.append(suspend(cluster, job)["checkpoint"]["step"])
    total = saved[-1] + 20
    cluster.run("resume", job, "--set", f"params.steps={total}")
    whole = cluster.run("submit", example, "--set", f"params.steps={total}").stdout.strip()
    states = []
    for each in (job, whole):
        cluster.succeeds(each)
        found = cluster.run("checkpoints", each, "--download", tmp_path).stdout.strip()
        states.append((tmp_path / found / "state.pt").read_bytes())
    for rank in range(2):
        starts = [f"{rank} of 2 on cpu, after step {step}" for step in (0, *saved)]
        assert said(cluster, job, "rank", rank=rank) == starts
        assert said(cluster, job, "saving step", rank=rank) == [*map(str, saved), str(total)]
    # Adam counts its steps in the state, so none was lost or taken twice.
    assert states[0] == states[1]


@pytest.mark.extended
def test_shards_saved_in_two_private_folders_resume_on_three_workers(cluster):
    need_module("torch")
    job = submit(cluster, "python train.py", "sharded", launcher="torch")
    cluster.until_printed(job, "holds", 2)
    step = suspend(cluster, job)["checkpoint"]["step"]
    assert said(cluster, job, "holds") == ["2 [0, 0, 0]"] * 2
    assert len(set(said(cluster, job, "folder"))) == 2
    cluster.run("resume", job, "--set", "workers=3")
    cluster.until_printed(job, "holds", 5)
    for rank in range(3):
        shard = [2 * rank * step, (2 * rank + 1) * step]
        assert said(cluster, job, "holds", attempt=2, rank=rank) == [f"3 {shard}"]


@pytest.mark.extended
def test_fsdp_resumes_from_its_own_shards_and_the_one_with_the_replicated_values(cluster):
    need_module("torch")
    keys = {"launcher": "torch", "workers": 3, "checkpoint": {"restore": "own"}}
    job = submit(cluster, "python train.py", "own_shards", **keys)
    cluster.until(job, lambda status: status["progress"] and status["progress"]["step"])
    step = suspend(cluster, job)["checkpoint"]["step"]
    cluster.client.resume(job)
    cluster.until_printed(job, "resumed", 3)
    for rank in range(3):
        files = sorted({".metadata", "__0_0.distcp", f"__{rank}_0.distcp"})
        assert said(cluster, job, "resumed", rank=rank) == [f"{step} {files}"]


def test_a_trainer_attached_by_hand_takes_each_step_once_and_keeps_the_best(cluster):
    need_module("transformers")
    metric = "eval_score"
    policy = {"every": "7 steps", "keep": 10, "best": {"metric": metric, "direction": "min"}}
    job = submit(
        cluster, "python train.py", "transformers_train", launcher="torch", checkpoint=policy
    )
    cluster.until_printed(job, "batch", 2 * 23)
    stop = suspend(cluster, job)["checkpoint"]["step"]
    assert 10 < stop < 20
    cluster.client.resume(job)
    progress = cluster.succeeds(job)["progress"]
    assert (progress["step"], progress["total_steps"]) == (30, 30)
    assert {"loss", metric} <= progress["metrics"].keys()
    curves = {series.name: series for series in cluster.client.thinned_metrics(job).series}
    assert (curves[metric].steps, curves[metric].values) == ([10, 20, 30], [10, 0, 10])
    assert (curves["loss"].steps[-1], set(curves["loss"].attempts)) == (30, {1, 2})
    assert said(cluster, job, "world") == ["2"] * 4
    for rank in range(2):
        steps = [int(line.split()[-1]) for line in said(cluster, job, "batch", rank=rank)]
        assert steps == sorted([*range(30)] * 2)
        assert said(cluster, job, "validated", rank=rank) == ["10", "20", "30"]
    first, second = said(cluster, job, "weights")
    assert first == second
    checkpoints = cluster.client.list_checkpoints(job).checkpoints
    scores = {each.step: dict(each.metrics).get(metric) for each in checkpoints}
    assert scores == {**dict.fromkeys([7, 14, 21, 28, stop]), 10: 10, 20: 0, 30: 10}


def stop_and_resume_a_sum(cluster, job):
    cluster.until_printed(job, "world", 2)
    # A stop waits only a few seconds for the first step, in which TensorFlow builds its graph.
    until_step_is_reported(cluster, job)
    step = suspend(cluster, job)["checkpoint"]["step"]
    cluster.client.resume(job)
    cluster.until_printed(job, "world", 4)
    assert said(cluster, job, "world") == ["2 0 0"] * 2 + [f"2 {step} {2 * step}"] * 2
    assert cluster.status(job)["attempts"][0]["warnings"] == []


@pytest.mark.parametrize(
    "line", ["torchrun", pytest.param("accelerate launch", marks=pytest.mark.extended)]
)
def test_an_unmodified_launch_line_spans_the_workers_stops_and_resumes(cluster, line):
    program = line.split()[0]
    need((BIN / program).exists(), program)
    stop_and_resume_a_sum(cluster, submit(cluster, f"{line} train.py {program}", "summing"))


def test_accelerate_is_told_of_every_gpu_and_the_commands_own_flags_come_last(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/accelerate").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "bin/accelerate").chmod(0o700)
    gang = {"NNODES": 2, "NODE_RANK": 1, "NPROC_PER_NODE": 4, "MASTER_ADDR": "a", "MASTER_PORT": 5}
    env = {"PATH": "bin", **{f"PET_{name}": str(value) for name, value in gang.items()}}
    wrap_accelerate(env, tmp_path, tmp_path / "wrappers")
    line = "accelerate env; accelerate launch --use_fsdp train.py"
    assert subprocess.check_output(line, shell=True, env=env, text=True).splitlines() == [
        "env",
        "launch --num_machines 2 --machine_rank 1 --num_processes 8 --same_network "
        "--main_process_ip a --main_process_port 5 --deepspeed_multinode_launcher standard "
        "--gpu_ids all --use_fsdp train.py",
    ]


def test_tensorflow_with_its_own_protobuf_and_grpcio_mirrors_stops_and_resumes(cluster):
    python = ROOT / ".venv/tensorflow/bin/python"
    need(python.exists(), "TensorFlow, from scripts/setup all")
    job = submit(cluster, [str(python), "train.py"], "mirrored", launcher="tensorflow")
    stop_and_resume_a_sum(cluster, job)
    versions = said(cluster, job, "versions")[0].split()
    for package, theirs in zip(("protobuf", "grpcio"), versions, strict=True):
        assert theirs != importlib.metadata.version(package)
