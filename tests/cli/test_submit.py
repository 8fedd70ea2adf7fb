import io
import json
import random
import signal
import tarfile

import pytest
from fake_scheduler import make_job

from yarn_gpu.client import discovery
from yarn_gpu.protocol.rpc.endpoint import write_endpoint


def test_the_id_is_alone_on_stdout(cli, scheduler, job_file):
    data = random.Random(0).randbytes(3 << 20)
    (job_file.parent / "data").write_bytes(data)
    result = cli("submit", job_file, "--set", "params.lr=1e-3")
    assert (result.returncode, result.stdout) == (0, "1-abcd\n")
    assert result.stderr == "Warning: Fewer GPUs than asked.\n"
    (request,) = scheduler.submits
    assert request.spec.params == {"lr": "1e-3"}
    with tarfile.open(fileobj=io.BytesIO(scheduler.snapshots[request.snapshot_id])) as archive:
        assert archive.extractfile("data").read() == data


def test_a_lost_reply_makes_no_second_job(cli, scheduler, job_file):
    scheduler.replies_to_lose = 2
    assert cli("submit", job_file).stdout == "1-abcd\n"
    assert (len(scheduler.submits), list(scheduler.jobs)) == (3, ["1-abcd"])
    assert cli("submit", job_file).stdout == "2-abcd\n"


def test_an_unsure_submit_says_how_to_repeat_it_safely(cli, scheduler, job_file):
    scheduler.replies_to_lose = 1000
    result = cli("submit", job_file)
    assert result.returncode == 3
    assert scheduler.submits[0].request_id in result.stderr


def test_secrets_come_from_the_environment(cli, scheduler, job_file, monkeypatch):
    job_file.write_text("command: env\nsecrets: [API_KEY]\n")
    monkeypatch.delenv("API_KEY", raising=False)
    result = cli("submit", job_file)
    assert (result.returncode, scheduler.submits) == (2, [])
    assert "API_KEY" in result.stderr

    monkeypatch.setenv("API_KEY", "hunter2")
    result = cli("submit", job_file, "--json")
    assert scheduler.submits[0].secrets == {"API_KEY": "hunter2"}
    assert "hunter2" not in result.stdout + result.stderr


def test_only_a_scheduler_on_this_machine_gets_the_path(cli, scheduler, job_file, monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", "/opt/env")
    cli("submit", job_file)
    sandbox = discovery.endpoint_file(discovery.Kind.SANDBOX)
    sandbox.parent.mkdir(parents=True)
    write_endpoint(sandbox, scheduler.endpoint)
    cli("submit", job_file)
    to_cluster, to_sandbox = (request.local_env for request in scheduler.submits)
    assert not to_cluster
    assert to_sandbox["CONDA_PREFIX"] == "/opt/env"
    assert "HOME" not in to_sandbox


def test_a_dry_run_needs_no_scheduler(cli, job_file, home):
    result = cli("submit", job_file, "--dry-run", "--json", "--set", "workers=3")
    assert (result.returncode, json.loads(result.stdout)["workers"]) == (0, 3)
    assert "workers: 1\n" in cli("submit", job_file, "--dry-run").stdout
    assert list(home.iterdir()) == []


def test_a_dry_run_checks_the_snapshot(cli, job_file):
    job_file.write_text("command: env\ntemplates: [missing.txt]\n")
    result = cli("submit", job_file, "--dry-run")
    assert result.returncode == 2
    assert "missing.txt" in result.stderr


def test_following_lasts_through_a_restart(spawn, scheduler, job_file):
    """One line is shown, the scheduler stops, the job prints more and fails, it comes back."""
    process = spawn("submit", job_file, "--follow")
    assert process.stdout.readline() == "1-abcd\n"
    assert process.stderr.readline().startswith("Warning")
    assert process.stderr.readline() == "Job 1-abcd: PENDING (NO_ROOM). It needs 4 GPUs.\n"
    scheduler.say("before")
    assert process.stdout.readline() == "[attempt 1 rank 0] before\n"

    scheduler.stop()
    assert process.stderr.readline().startswith("Lost the scheduler")
    scheduler.say("after")
    scheduler.put(make_job(state="FAILED", reason="NODE_LOST"))
    scheduler.start()

    assert process.stdout.read() == "[attempt 1 rank 0] after\n"
    assert process.stderr.read() == "Job 1-abcd: FAILED (NODE_LOST)\n"
    assert process.wait() == 1


def test_ctrl_c_only_detaches(spawn, scheduler, job_file):
    process = spawn("submit", job_file, "--follow")
    scheduler.wait_for_watcher()
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate()
    assert process.returncode == 130
    assert "yarn-gpu logs 1-abcd --follow" in stderr
    assert "yarn-gpu cancel 1-abcd" in stderr
    assert "Traceback" not in stderr
    assert scheduler.jobs["1-abcd"].reason == "NO_ROOM"


@pytest.mark.parametrize("reference", ["1:", ":best"])
def test_half_of_a_checkpoints_reference_is_refused(cli, scheduler, job_file, tmp_path, reference):
    """An unset shell variable leaves these, which must not mean the last checkpoint, or none."""
    for result in (
        cli("submit", job_file, "--from", reference),
        cli("checkpoints", reference, "--download", tmp_path),
    ):
        assert result.returncode == 2
        assert "Give JOB or JOB:CHECKPOINT" in result.stderr
    assert not scheduler.submits
