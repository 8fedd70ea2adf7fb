import json
import subprocess
import sys

import pytest
from fake_scheduler import make_job

from yarn_gpu.client import discovery
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1 import api_pb2

GPU = {"uuid": "GPU-1", "model": "Fake", "simulated": True, "memory_mib": 0}
WORKER = {"node": "n1", "gpus": [GPU]}


def failed_job(**status):
    attempt = {
        "number": 1,
        "workers": [WORKER],
        "start_time": {"seconds": 1_700_000_000},
        "end_time": {"seconds": 1_700_000_090},
        "end_reason": "END_REASON_RANK_FAILED",
        "failure": {"rank": 3, "host": "n1", "last_lines": ["ValueError: boom"], **status},
    }
    return make_job(
        state="FAILED",
        reason="RANK_FAILED",
        attempts=[attempt],
        worker_resources={"gpus": 1, "cpus": 2, "memory_mib": 2048},
    )


def test_status_json_has_plain_values_and_every_key(cli, scheduler):
    scheduler.put(failed_job(exit_code=7))
    result = cli("status", "1", "--json")
    job = json.loads(result.stdout)
    assert result.returncode == 0
    assert (job["id"], job["state"], job["reason"]) == ("1-abcd", "FAILED", "RANK_FAILED")
    assert (job["message"], job["warnings"], job["end_time"]) == ("", [], None)
    assert job["worker_resources"] == {"gpus": 1, "cpus": 2, "memory_mib": 2048}
    assert job["spec"]["command"] == "python train.py"
    (attempt,) = job["attempts"]
    assert attempt["end_reason"] == "RANK_FAILED"
    assert attempt["start_time"] == "2023-11-14T22:13:20Z"
    unset = {"role": "", "role_index": 0, "helper": False, "first_rank": 0, "ranks": 0}
    assert attempt["workers"] == [{"index": 0, **WORKER, **unset}]
    assert (attempt["failure"]["exit_code"], attempt["failure"]["signal"]) == (7, None)


def test_end_reason_is_null_until_set_and_survives_a_newer_scheduler(cli, scheduler):
    scheduler.put(make_job(attempts=[{"number": 1, "end_reason": 99}, {"number": 2}]))
    attempts = json.loads(cli("status", "1", "--json").stdout)["attempts"]
    assert [attempt["end_reason"] for attempt in attempts] == ["UNKNOWN_99", None]


@pytest.mark.parametrize(
    ("status", "words"),
    [({"exit_code": 7}, "exited with code 7"), ({"signal": "SIGSEGV"}, "was killed by SIGSEGV")],
)
@pytest.mark.parametrize(("command", "code"), [("status", 0), ("wait", 1)])
def test_a_failed_rank_is_named(cli, scheduler, command, code, status, words):
    scheduler.put(failed_job(**status))
    result = cli(command, "1")
    assert result.returncode == code
    assert f"Rank 3 on n1 {words}" in result.stdout
    assert "ValueError: boom" in result.stdout


def test_simulated_gpus_are_labelled(cli, scheduler):
    scheduler.put(failed_job())
    scheduler.nodes = [api_pb2.Node(name="n1", total={"gpus": 4}, free={"gpus": 3}, simulated=True)]
    assert "Worker 0 on n1: 1 simulated GPU" in cli("status", "1").stdout
    assert "3/4 (simulated)" in cli("nodes").stdout


@pytest.mark.parametrize("args", [("status", "1"), ("list",), ("wait", "1")])
def test_users_text_cannot_drive_the_terminal(cli, scheduler, args):
    text = "a\x1b[2Jb\x9bc"
    spec = {"name": text, "shell": text}
    scheduler.put(make_job(state="FAILED", spec=spec, message=text, warnings=[text]))
    stdout = cli(*args).stdout
    assert r"a\x1b[2Jb\x9bc" in stdout
    assert stdout.replace("\n", "").isprintable()


def test_lists_cross_pages(cli, scheduler):
    for number in range(1, 26):
        scheduler.put(make_job(f"{number}-abcd", "FAILED" if number % 10 == 0 else "RUNNING"))
    scheduler.nodes = [api_pb2.Node(name=f"n{number}") for number in range(15)]

    def numbers(*flags):
        jobs = json.loads(cli("list", "--json", *flags).stdout)["jobs"]
        return [int(job["id"].partition("-")[0]) for job in jobs]

    assert numbers() == list(range(25, 5, -1))
    assert numbers("--all") == list(range(25, 0, -1))
    assert numbers("--state", "failed") == [20, 10]
    assert "--all" in cli("list").stderr
    assert len(json.loads(cli("nodes", "--json").stdout)["nodes"]) == 15


def test_logs_are_tagged(cli, scheduler):
    scheduler.put(make_job())
    scheduler.say("zero")
    scheduler.say("one", rank=1)
    scheduler.say("launcher", rank=None)
    assert cli("logs", "1").stdout.splitlines() == [
        "[attempt 1 rank 0] zero",
        "[attempt 1 rank 1] one",
        "[attempt 1 worker 0] launcher",
    ]
    assert cli("logs", "1", "--rank", 1).stdout == "[attempt 1 rank 1] one\n"
    lines = [json.loads(line) for line in cli("logs", "1", "--json").stdout.splitlines()]
    assert [(line["rank"], line["stream"]) for line in lines] == [
        (0, "STDOUT"),
        (1, "STDOUT"),
        (None, "STDOUT"),
    ]


def test_a_closed_pipe_and_an_ascii_terminal_are_no_errors(spawn, scheduler, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    scheduler.put(make_job())
    for _ in range(5000):
        scheduler.say("é" * 50)
    process = spawn("logs", "1")
    assert process.stdout.readline().startswith(r"[attempt 1 rank 0] \xe9")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_cancel_reports_the_end(cli, scheduler):
    scheduler.put(make_job())
    scheduler.put(make_job("2-abcd", "SUCCEEDED"))
    assert cli("cancel", "1").stdout == "Job 1-abcd: CANCELLED\n"
    assert cli("cancel", "2").stdout == "Job 2-abcd had already ended: SUCCEEDED.\n"
    assert (cli("wait", "1").returncode, cli("wait", "2", "--timeout", 0).returncode) == (1, 0)


@pytest.mark.parametrize(
    ("args", "code", "reason"),
    [
        (("status", "9"), 1, "NOT_FOUND"),
        (("status",), 2, "USAGE"),
        (("status", ""), 2, "USAGE"),
        (("stats", "1"), 2, "USAGE"),
        (("logs", "1", "--rank", "-1"), 2, "USAGE"),
        (("wait", "1", "--timeout", "nan"), 2, "USAGE"),
        (("wait", "1", "--timeout", "0"), 4, "WAIT_TIMED_OUT"),
        (("wait", "1", "--timeout", "0.3"), 4, "WAIT_TIMED_OUT"),
        (("sandbox", "up", "--hadoop", "3.4.1", "--no-hadoop"), 2, "USAGE"),
    ],
)
def test_failures_are_json_too(cli, scheduler, args, code, reason):
    scheduler.put(make_job())
    result = cli(*args, "--json")
    assert (result.returncode, json.loads(result.stdout)["error"]["reason"]) == (code, reason)
    plain = cli(*args)
    assert (plain.returncode, plain.stdout) == (code, "")
    assert "Error: " in plain.stderr


def test_status_imports_nothing_heavy(scheduler):
    scheduler.put(make_job())
    command = [sys.executable, "-X", "importtime", "-m", "yarn_gpu", "status", "1"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "grpc" in imported
    assert not imported & {"yaml", "msgspec", "cryptography", "pathspec", "yarn_gpu_scheduler"}


def test_with_local_the_commands_that_a_message_suggests_have_it_too(cli, monkeypatch):
    def refuse(*_):
        raise YarnGpuError(
            "Run `yarn-gpu resume 1-bcdfg`, `yarn-gpu list --local` or `yarn-gpu init`."
        )

    monkeypatch.setattr("yarn_gpu.client.Client.explain", refuse)
    said = "Run `yarn-gpu resume 1-bcdfg --local`, `yarn-gpu list --local` or `yarn-gpu init`."
    assert said in cli("why", "1", "--local").stderr
    assert "`yarn-gpu resume 1-bcdfg`" in cli("why", "1").stderr


@pytest.mark.parametrize("command", [("status",), ("wait",), ("logs",), ("logs", "--follow")])
def test_with_local_so_do_the_commands_in_a_jobs_message(cli, scheduler, monkeypatch, command):
    location = discovery.locate()
    monkeypatch.setattr(discovery, "locate", lambda local: location)
    scheduler.put(make_job(state="FAILED", message="Run `yarn-gpu resume 1-abcd`."))
    result = cli(*command, "1", "--local")
    assert "Run `yarn-gpu resume 1-abcd --local`." in result.stdout + result.stderr
