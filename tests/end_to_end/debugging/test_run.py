"""`yarn-gpu run`, with and without a terminal."""

import signal
import subprocess

import pytest
from harness import until
from terminals import Terminal

pytestmark = pytest.mark.slow

PROGRAM = """
import os
answer = 6 * 7
if os.environ["RANK"] == "0":
    breakpoint()
raise SystemExit(answer - 42)
"""


def newest(cluster):
    return next(iter(cluster.client.list_jobs())).id


def test_output_and_exit_code_are_the_commands(cluster, tmp_path):
    (tmp_path / "note").write_text("from the snapshot\n")
    script = "cat note; echo $A $CUDA_VISIBLE_DEVICES >&2; exit 9"
    flags = ("--gpus", 2, "--memory", "1GiB", "--time-limit", "5m", "--set", "env.A=b")
    done = cluster.run("run", *flags, "--", "sh", "-c", script, cwd=tmp_path, code=9)
    assert done.stdout == "from the snapshot\n"
    status = cluster.status(newest(cluster))
    gpus = ",".join(gpu["uuid"] for gpu in status["attempts"][0]["workers"][0]["gpus"])
    assert f"\nb {gpus}\n" in done.stderr
    assert (status["spec"]["name"], status["worker_resources"]["memory_mib"]) == ("sh", 1024)


def test_it_says_why_it_waits_and_a_signal_cancels(cluster, tmp_path):
    def start():
        command = [cluster.program, "run", "--gpus", "4", "--workers", "2", "sleep", "9999"]
        return subprocess.Popen(
            command, env=cluster.env, cwd=tmp_path, stderr=subprocess.PIPE, text=True
        )

    with start() as first:
        jobs = [first.stderr.readline().split()[1].rstrip(":")]
        with start() as second:
            said = second.stderr.readline()
            assert "It needs 8 GPUs" in said
            jobs.append(said.split()[1].rstrip(":"))
            second.send_signal(signal.SIGHUP)
            assert second.wait(60) == 128 + signal.SIGHUP
        first.terminate()
        assert first.wait(60) == 128 + signal.SIGTERM
    for job in jobs:
        cluster.until_state(job, "CANCELLED")


def test_pdb_works_in_rank_0_of_a_gang(cluster, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    flags = ("--gpus", 2, "--launcher", "torch", "--pty")
    with Terminal(cluster, "run", *flags, "--", "python", "train.py", cwd=tmp_path) as terminal:
        terminal.expect("(Pdb) ")
        terminal.type("p answer, os.environ['WORLD_SIZE'], tuple(os.get_terminal_size())\r")
        terminal.expect("(42, '2', (100, 30))")
        terminal.type("answer = 45\rc\r")
        assert (terminal.exit_code(), terminal.is_restored) == (3, True)
    assert cluster.status(newest(cluster))["attempts"][0]["failure"]["exit_code"] == 3


def test_the_gpus_come_free_when_a_terminals_client_dies(cluster, tmp_path):
    flags = ("--gpus", 1, "--pty", "--", "bash", "--norc")
    with Terminal(cluster, "run", *flags, cwd=tmp_path) as terminal:
        terminal.expect("bash-")
        terminal.type("nohup sleep 9999 & echo ${CUDA_VISIBLE_DEVICES:0:4}-held\r")
        terminal.expect("GPU--held")
    cluster.until_state(job := newest(cluster), "CANCELLED")
    until(lambda: not cluster.ranks(job))


def test_bad_flags_are_refused(cluster, tmp_path):
    for flags, said in (
        (("--pty", "--set", "retries=1"), "one attempt"),
        (("--gpus", 1, "--device", 0), "runs a cluster"),
    ):
        assert said in cluster.run("run", *flags, "true", cwd=tmp_path, code=2).stderr
