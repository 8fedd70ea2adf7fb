"""Trainer scripts with no mention of yarn-gpu, as real jobs."""

import importlib.util
import os
from pathlib import Path

import pytest
from harness import need
from trainers import suspend

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).with_name("programs")
FILES = {"train.py": (PROGRAMS / "trainer_best.py").read_text()}


@pytest.fixture(autouse=True)
def _transformers():
    need(importlib.util.find_spec("transformers"), "transformers")


def numbers(cluster, job, start, **filters):
    lines = cluster.lines(job, **filters)
    return [float(line.split()[-1]) for line in lines if line.startswith(f"{start} ")]


def stop_past_the_best(cluster, job, output_dir):
    cluster.until_printed(job, f"weight {output_dir} 1.75")
    return suspend(cluster, job)["checkpoint"]["step"]


@pytest.mark.parametrize(
    ("program", "keys"),
    [
        ("PYTHONPATH=. torchrun", {"workers": 2}),
        pytest.param("accelerate launch", {"workers": 2}, marks=pytest.mark.extended),
        pytest.param(
            "python", {"launcher": "torch", "ranks_per_worker": 2}, marks=pytest.mark.extended
        ),
    ],
)
def test_a_job_stopped_past_its_best_step_takes_a_new_rate_and_ends_with_the_best_model(
    cluster, program, keys
):
    job = cluster.submit(
        f"{program} train.py out ${{params.rate}} 60",
        FILES,
        params={"rate": "0.25"},
        env={"SLOW": "1"},
        checkpoint={},
        **keys,
    )
    stop = stop_past_the_best(cluster, job, "out")
    cluster.run("resume", job, "--set", "params.rate=0.5")
    assert cluster.succeeds(job)["progress"]["step"] == 60
    weights = [min(step, stop) * 0.25 + max(0, step - stop) * 0.5 for step in range(60)]
    for rank in range(2):
        assert numbers(cluster, job, "weight", rank=rank) == weights
        assert numbers(cluster, job, "final", rank=rank) == [1]
    assert "out/checkpoint-4/model.safetensors" in cluster.run("outputs", job).stdout


def test_a_new_job_that_would_train_nothing_fails_and_says_how_to_take_the_weights(cluster):
    job_file = cluster.job_file("python train.py out 0.25 8", FILES, checkpoint={})
    first = cluster.run("submit", job_file).stdout.strip()
    cluster.succeeds(first)
    second = cluster.run("submit", job_file, "--from", first).stdout.strip()
    cluster.until_state(second, "FAILED")
    error = cluster.lines(second, rank=0)[-1]
    assert "is at step 8, and this job ends at step 8, so this job would train nothing" in error
    assert "To take only the weights" in error


@pytest.mark.extended
def test_two_programs_in_one_command_each_go_on_from_their_own_state(cluster):
    command = "python train.py first 0.25 6 && python train.py second 0.25 60"
    job = cluster.submit(command, FILES, env={"SLOW": "1"}, checkpoint={})
    assert stop_past_the_best(cluster, job, "second") > 6 + 7
    cluster.client.resume(job)
    progress = cluster.succeeds(job)["progress"]
    assert (progress["step"], progress["total_steps"]) == (66, 66)
    assert numbers(cluster, job, "weight first") == [step / 4 for step in range(6)]
    assert numbers(cluster, job, "weight second") == [step / 4 for step in range(60)]
    assert numbers(cluster, job, "final", attempt=2) == [1, 1]
    curves = {series.name: series for series in cluster.client.thinned_metrics(job).series}
    assert curves["eval_loss"].steps == [4, 6, *range(10, 67, 4)]


@pytest.mark.extended
def test_a_pretrained_model_stopped_twice_ends_as_if_never_stopped(cluster, tmp_path):
    """It downloads the model from the Hugging Face hub."""
    hub = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}

    def submit(pause_s):
        return cluster.submit(
            f"python train.py --pause {pause_s} && echo sum $(sha256sum model/model.safetensors)",
            {"train.py": (PROGRAMS / "trainer_pretrained.py").read_text()},
            launcher="torch",
            workers=2,
            env={**hub, "HF_HOME": str(tmp_path)},
            checkpoint={},
        )

    job = submit(1)
    for step in (4, 13):
        cluster.until_printed(job, f"step {step} ")
        assert suspend(cluster, job)["checkpoint"]["step"] < 27
        cluster.client.resume(job)
    endings = []
    for each in (job, submit(0)):
        cluster.succeeds(each)
        endings.append(
            [
                line
                for line in cluster.lines(each, rank=0)
                if line.startswith(("sum ", "evaluation "))
            ]
        )
    assert len(endings[0]) == 2
    assert endings[0] == endings[1]


@pytest.mark.extended
def test_the_check_for_an_empty_output_folder_passes_although_logs_came_back(cluster):
    # It writes a log into the folder, and none of the Trainer's own checkpoints.
    script = FILES["train.py"].replace("load_best_model_at_end=True", 'save_strategy="no"')
    script = script.replace("trainer.train()", 'open("out/log", "a").close(); trainer.train()')
    job = cluster.submit(
        "python train.py out 0.25 60", {"train.py": script}, env={"SLOW": "1"}, checkpoint={}
    )
    stop_past_the_best(cluster, job, "out")
    cluster.client.resume(job)
    cluster.succeeds(job)
    assert numbers(cluster, job, "weight") == [step / 4 for step in range(60)]
    listed = cluster.run("outputs", job).stdout
    assert "out/log" in listed
    assert "checkpoint-" not in listed
