"""Failures, damage, retention, and starting again with changes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, LocalCluster, need, until
from trainers import COUNTER, counter, names, steps, suspend, until_stepping

pytestmark = pytest.mark.slow

FIRST = "os.environ['YARN_GPU_ATTEMPT'] == '1'"


def until_holding(folder, *wanted):
    """A master removes its temporary files after it has reported the job's end."""
    until(lambda: set(os.listdir(folder)) == set(wanted), 60, lambda: os.listdir(folder))


def test_a_rank_killed_halfway_through_its_shard_resumes_from_the_last_complete_checkpoint(
    cluster, gate
):
    # The ranks are not in lockstep, so they wait until both have saved step 20.
    wait = f"while step == 30 and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    half = "(folder / 'shard-1').write_text('3'); os.kill(os.getpid(), 9)"
    die = f"if {FIRST} and run.rank == 1 and step == 30: {half}"
    params = {"steps": 40, "in_step": wait, "in_save": die}
    job = counter(cluster, params, {"every": "10 steps"}, workers=2, retries=1)
    cluster.until(job, lambda _: "step-20" in names(cluster, job))
    gate.touch()
    status = cluster.succeeds(job)
    first, second = status["attempts"]
    assert (first["failure"]["signal"], second["resumed_from"]) == ("SIGKILL", "step-20")
    assert cluster.lines(job, attempt=2)[0] == "yarn-gpu: Resuming from checkpoint step-20."
    assert steps(cluster, job, attempt=2, rank=0) == list(range(21, 41))
    assert sorted(os.listdir(f"{status['folder']}/checkpoints")) == [
        "step-20",
        "step-30",
        "step-40",
    ]


def test_files_left_before_attaching_never_displace_a_checkpoint_and_errors_hide_secrets(cluster):
    stray = 'touch "$YARN_GPU_CHECKPOINT_DIR/args"; [ $YARN_GPU_ATTEMPT != 2 ] && python t.py'
    params = {"steps": "30", "in_save": f"assert not ({FIRST} and step == 20), os.environ['KEY']"}
    policy = {"every": "10 steps", "keep": 1}
    file = cluster.job_file(
        stray, {"t.py": COUNTER}, params=params, checkpoint=policy, retries=2, secrets=["KEY"]
    )
    job = cluster.run("submit", file, env={"KEY": "s3cr3t"}).stdout.strip()
    status = cluster.succeeds(job)
    assert [attempt["resumed_from"] for attempt in status["attempts"]] == ["", "step-10", "step-10"]
    assert "rank 0 raised AssertionError: ***" in status["attempts"][0]["warnings"][0]


def test_a_full_volume_fails_the_save_but_not_the_training_or_the_last_checkpoint(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    mount = ("unshare", "--map-root-user", "--mount", "sh", "-ec")
    wrapper = (*mount, 'mount -t tmpfs -o size=3m none "$0"; exec "$@"', str(volume))
    need(shutil.which("unshare") and not subprocess.call([*wrapper, "true"]), "a mount namespace")
    with LocalCluster(tmp_path / "home", wrapper=wrapper, storage_timeout="1s") as cluster:
        big = "(folder / 'big').write_bytes(bytes(2_000_000))"
        job = counter(cluster, {"in_save": big}, {"every": "10 steps", "dir": str(volume)})

        def failures(status):
            return [w for a in status["attempts"] for w in a["warnings"] if "The save at" in w]

        [first, *_] = failures(cluster.until(job, failures))
        assert f"needs 2MiB, and {volume} has 1MiB free" in first
        assert "Its last checkpoint is step-10." in suspend(cluster, job)["message"]
        cluster.client.resume(job)
        cluster.until_printed(job, "resumed 10")


def test_damaged_checkpoints_are_skipped_with_a_message_and_never_for_a_silent_fresh_start(cluster):
    job = counter(cluster, {"steps": 30}, {"every": "10 steps"}, workers=2)
    folder = Path(cluster.succeeds(job)["folder"], "checkpoints")
    (folder / "step-30/shard-1").write_text("xx")
    (folder / "step-20/shard-0").unlink()
    assert (
        "damaged"
        in cluster.run("checkpoints", job, "--download", folder.parent / "d", code=1).stderr
    )
    cluster.client.resume(job)
    attempt = cluster.succeeds(job)["attempts"][1]
    assert attempt["warnings"] == [
        "Checkpoint step-30 is damaged: shard-1 does not match its checksum. It was skipped.",
        "Checkpoint step-20 is damaged: shard-0 is missing. It was skipped.",
    ]
    assert names(cluster, job) == ["step-30-v1", "step-20-v1", "step-10"]
    shutil.rmtree(folder)
    cluster.client.resume(job)
    status = cluster.until_state(job, "FAILED")
    assert (status["reason"], len(status["attempts"])) == ("CHECKPOINT_FAILED", 2)


def test_ten_requeues_leave_the_two_newest_and_unrelated_files(cluster, tmp_path):
    (tmp_path / "step-0").mkdir()
    (tmp_path / "notes.txt").touch()
    job = counter(cluster, checkpoint={"keep": 2, "dir": str(tmp_path)})
    (tmp_path / f".partial-{job}-1-step-5-0").mkdir()
    (tmp_path / ".partial-9-other-1-step-5-0").mkdir()
    saved = []
    for attempt in range(1, 11):
        until_stepping(cluster, job, attempt)
        saved.append(suspend(cluster, job)["checkpoint"]["name"])
        if attempt < 10:
            cluster.client.resume(job)
    assert names(cluster, job) == saved[:-3:-1]
    until_holding(tmp_path, *saved[-2:], "step-0", "notes.txt", ".partial-9-other-1-step-5-0")


def test_the_best_outlives_retention(cluster, tmp_path):
    policy = {"every": "10 steps", "keep": 1, "best": {"metric": "loss", "direction": "min"}}
    job = counter(cluster, {"steps": 50, "best_step": 21, "step_s": 0}, policy)
    cluster.succeeds(job)
    listing = json.loads(cluster.run("checkpoints", job, "--json").stdout)
    assert (names(cluster, job), listing["best"]) == (["step-50", "step-20"], "step-20")
    fetch = ("checkpoints", f"{job}:best", "--download", tmp_path)
    paths = [Path(cluster.run(*fetch).stdout.strip()) for _ in range(2)]
    assert [(path.name, (path / "shard-0").read_text()) for path in paths] == [
        ("step-20", "20"),
        ("step-20-v1", "20"),
    ]


def test_two_jobs_in_one_folder_neither_harm_nor_resume_each_other(cluster, tmp_path):
    policy = {"every": "10 steps", "keep": 1, "dir": str(tmp_path)}
    first = counter(cluster, {"steps": 10}, policy)
    cluster.succeeds(first)
    second, third = (counter(cluster, {"steps": 20}, policy) for _ in range(2))
    for job in (second, third):
        cluster.succeeds(job)
        assert steps(cluster, job)[0] == 1
    until_holding(tmp_path, "step-10", "step-20", "step-20-v1")
    assert names(cluster, first) == ["step-10"]


def test_a_finished_job_is_extended_with_new_code_at_another_size(cluster):
    file = cluster.job_file("python t.py", {"t.py": COUNTER}, params={"steps": "5"}, workers=2)
    job = cluster.run("submit", file).stdout.strip()
    cluster.succeeds(job)
    (file.parent / "t.py").write_text('print("new code")\n' + (file.parent / "t.py").read_text())
    changes = ("--set", "params.steps=8", "--set", "workers=3", "--set", "resources.gpus=2")
    followed = cluster.run("resume", job, *changes, "--update-code", "--follow").stdout
    assert "[attempt 1" not in followed
    assert cluster.lines(job, rank=2) == [
        "new code",
        'resumed 5 {"shard-0": "5", "shard-1": "5"}',
        *(f"step {step}" for step in (6, 7, 8)),
        "finished",
    ]
    folder = Path(cluster.status(job)["folder"])
    assert len(os.listdir(folder / "snapshots")) == 2
    frozen = [
        json.loads((folder / name).read_text())["spec"] for name in ("job.json", "job-v1.json")
    ]
    assert [spec["workers"] for spec in frozen] == [2, 3]


def test_a_new_job_starts_from_a_copy_of_anothers_checkpoint(cluster):
    source = counter(cluster, {"steps": 20, "step_s": 0}, {"every": "10 steps"})
    folder = cluster.succeeds(source)["folder"]
    file = cluster.job_file("python t.py", {"t.py": COUNTER}, params={"steps": "12"})
    assert (
        "It has step-20, step-10."
        in cluster.run("submit", file, "--from", f"{source}:no", code=1).stderr
    )
    job = cluster.run("submit", file, "--from", f"{source}:step-10").stdout.strip()
    cluster.succeeds(job)
    assert (steps(cluster, job), names(cluster, job)) == ([11, 12], ["step-12", "step-10"])
    shutil.rmtree(folder)
    cluster.run("checkpoints", f"{job}:step-10", "--download", file.parent)


def test_the_job_may_have_another_python_with_other_libraries(cluster, tmp_path):
    """Its protobuf and grpc would break ours, and ours must not reach it."""
    found = [*Path(sys.base_prefix).parent.glob("3.*/bin/python3"), Path("/usr/bin/python3")]
    usable = "import sys; sys.exit(sys.version_info < (3, 8))"
    python = next(
        p for p in sorted(found, key=str, reverse=True) if not subprocess.call([p, "-c", usable])
    )
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    for name in ("grpc.py", "msgspec.py", "google/protobuf.py", "google/__init__.py"):
        (tmp_path / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lib" / name).write_text("__version__ = '0.1'")
    env = {"PATH": f"{tmp_path}/venv/bin:/usr/bin:/bin", "PYTHONPATH": str(tmp_path / "lib")}
    in_step = "import grpc, google.protobuf as p; assert grpc.__version__ == p.__version__ == '0.1'"
    job = counter(cluster, {"steps": 3, "in_step": in_step}, env=env, workers=2)
    assert cluster.succeeds(job)["checkpoint"]["name"] == "step-3"


def test_outside_yarn_gpu_the_script_runs_and_overwrites_nothing(tmp_path):
    script = """
from yarn_gpu import training
run = training.attach(total_steps=run_to)
for step in range(run.step + 1, run_to + 1):
    if run.step_done(step):
        with run.checkpoint() as folder:
            (folder / "first").write_text(str(run.resume_from))
"""
    env = {"PYTHONPATH": str(ROOT)}
    resumed = {**env, "YARN_GPU_RESUME_FROM": "checkpoints/step-3"}
    for run_to, variables in ((3, env), (3, env), (5, resumed)):
        command = [sys.executable, "-S", "-c", f"run_to = {run_to}{script}"]
        subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    saved = {path.parent.name: path.read_text() for path in tmp_path.glob("checkpoints/*/first")}
    assert saved == {"step-3": "None", "step-3-v1": "None", "step-5": "checkpoints/step-3"}
