"""Resumes from another checkpoint than the newest: by the owner's choice, and by falling back."""

import asyncio

import pytest
from trainers import counter, names, steps

from yarn_gpu import AsyncClient
from yarn_gpu.errors import BadInputError, YarnGpuError

pytestmark = pytest.mark.slow

# Its argument is a file that lists the steps whose checkpoints it fails to load.
FRAGILE = """
    import pathlib, sys
    from yarn_gpu import training

    run = training.attach()
    bad = pathlib.Path(sys.argv[1])
    if str(run.step) in bad.read_text().split():
        sys.exit(f"cannot load step {run.step}")
    for step in range(run.step + 1, 7):
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "weights").write_text(str(step))
        if step == 4 and not run.resume_from:
            sys.exit("the first attempt ends here")
"""

# The same without the library. Its first attempt saves a good state, and its second a bad one.
PLAIN = """
    cd "$YARN_GPU_CHECKPOINT_DIR"
    case $YARN_GPU_ATTEMPT in
      1) echo good > state; exit 1;;
      2) echo bad > state; exit 1;;
    esac
    grep good state
"""


def starts(status):
    return [attempt["resumed_from"] for attempt in status["attempts"]]


def test_a_job_goes_on_from_the_chosen_checkpoint_and_keeps_the_newer_ones(cluster):
    best = {"metric": "loss", "direction": "min"}
    job = counter(
        cluster, {"steps": 8, "best_step": 2}, {"every": "2 steps", "keep": 2, "best": best}
    )
    cluster.succeeds(job)
    assert names(cluster, job) == ["step-8", "step-6", "step-2"]
    assert (
        "It has step-8, step-6, step-2" in cluster.run("resume", f"{job}:step-4", code=None).stderr
    )
    for bad in ([f"{job}:"], [f"{job}:best", "--from-start"]):
        assert cluster.run("resume", *bad, code=None).returncode
    assert cluster.status(job)["state"] == "SUCCEEDED"

    cluster.run("resume", f"{job}:best", "--set", "params.steps=12", "--follow")
    assert steps(cluster, job, attempt=2) == list(range(3, 13))
    assert names(cluster, job) == ["step-12", "step-10", "step-8", "step-6", "step-2"]

    cluster.client.resume(job, overrides={"params.steps": 13})
    assert starts(cluster.succeeds(job)) == ["", "step-2", "step-12"]

    async def resume():
        async with AsyncClient(cluster.endpoint) as client:
            return await client.resume(f"{job}:step-6", overrides={"params.steps": 7})

    assert asyncio.run(resume()).checkpoint.name == "step-6"
    assert cluster.succeeds(job)["checkpoint"]["name"] == "step-7"
    assert {"step-13", "step-12", "step-8"} < set(names(cluster, job))


def test_a_finished_job_with_nothing_to_resume_from_runs_again_only_when_told(cluster, tmp_path):
    job = cluster.submit('echo "run $YARN_GPU_ATTEMPT" > "$YARN_GPU_OUTPUT_DIR/result"')
    cluster.succeeds(job)
    assert f"yarn-gpu resume {job} --from-start" in cluster.run("resume", job, code=1).stderr
    with pytest.raises(YarnGpuError) as refusal:
        cluster.client.resume(job, overrides={"retries": 1})
    assert refusal.value.reason == "NOTHING_TO_RESUME"
    cluster.run("resume", job, "--from-start", "--follow")
    for folder, options, text in [("new", [], "run 2\n"), ("old", ["--attempt", 1], "run 1\n")]:
        cluster.run("outputs", job, *options, "--download", tmp_path / folder)
        assert [path.read_text() for path in (tmp_path / folder).rglob("result")] == [text]


def test_from_the_start_a_job_loads_nothing_and_keeps_its_checkpoints(cluster):
    job = counter(cluster, {"steps": 4}, {"every": "1 steps", "keep": 1})
    cluster.succeeds(job)
    with pytest.raises(BadInputError, match="not both"):
        cluster.client.resume(f"{job}:last", from_start=True)
    assert not cluster.client.resume(job, from_start=True).HasField("checkpoint")
    assert starts(cluster.succeeds(job)) == ["", ""]
    assert steps(cluster, job, attempt=2) == [1, 2, 3, 4]
    assert names(cluster, job) == ["step-4-v1", "step-4"]


def fragile(cluster, bad, **keys):
    checkpoint = {"every": "2 steps", "keep": 2}
    return cluster.submit(
        f"python train.py {bad}", {"train.py": FRAGILE}, checkpoint=checkpoint, **keys
    )


def test_a_resume_that_fails_at_once_falls_back_with_no_retries(cluster, tmp_path):
    (bad := tmp_path / "bad").write_text("4")
    job = fragile(cluster, bad, retries=0)
    cluster.until_state(job, "FAILED")
    cluster.client.resume(job)
    assert starts(cluster.succeeds(job)) == ["", "step-4", "step-2"]
    said = "Attempt 2 failed right after it resumed from step-4, so the job falls back to step-2."
    assert said in cluster.run("status", job).stdout
    assert said in cluster.run("logs", job).stdout
    assert names(cluster, job) == ["step-6", "step-4-v1", "step-4"]


def test_a_job_that_fails_from_both_returns_to_the_newest_and_spends_a_retry(cluster, tmp_path):
    (bad := tmp_path / "bad").write_text("2 4")
    job = fragile(cluster, bad, retries=2)
    status = cluster.until_state(job, "FAILED")
    assert starts(status) == ["", "step-4", "step-2", "step-4"]
    assert status["checkpoint"]["name"] == "step-4"
    assert "so it returns to step-4" in status["attempts"][3]["warnings"][0]

    # With changed settings, the checkpoint is not the suspect.
    cluster.client.resume(job, overrides={"retries": 0})
    assert starts(cluster.until_state(job, "FAILED"))[4:] == ["step-4"]


def test_a_plain_command_falls_back_too(cluster):
    job = cluster.submit("bash run.sh", {"run.sh": PLAIN}, checkpoint={}, retries=2)
    status = cluster.succeeds(job)
    good, bad = (attempt["saved"] for attempt in status["attempts"][:2])
    assert starts(status) == ["", good, bad, good]
    assert bad in names(cluster, job)


def test_a_loss_that_is_not_finite_is_never_the_best(cluster):
    losses = "run.log(loss=float(['3', '-inf', '1', 'nan', '2'][step - 1]))"
    policy = {"every": "1 steps", "keep": 1, "best": {"metric": "loss", "direction": "min"}}
    job = counter(cluster, {"steps": 5, "in_step": losses}, policy)
    cluster.succeeds(job)
    assert names(cluster, job) == ["step-5", "step-3"]
    assert cluster.client.list_checkpoints(job).best == "step-3"


def test_a_sweeps_best_job_has_a_finite_value(cluster):
    sweep = cluster.submit(
        "echo loss ${params.loss}",
        metrics=[r"loss (?P<loss>\S+)"],
        sweep={
            "grid": {"loss": ["-inf", "nan", "2"]},
            "best": {"metric": "loss", "direction": "min"},
        },
    )
    cluster.run("wait", sweep)
    assert cluster.client.get_job(f"{sweep}/best").spec.params["loss"] == "2"
