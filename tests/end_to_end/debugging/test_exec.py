"""`exec` and `stacks`, all on one job."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from harness import LocalCluster, processes_with, until
from people import audited, with_token
from terminals import Terminal

from yarn_gpu.client import debugging
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.api.debugging import MAX_SESSIONS_PER_JOB

pytestmark = pytest.mark.slow

TRAIN = """
import os, time

def wartet_für_daten():
    print("up", os.environ["CUDA_VISIBLE_DEVICES"]); time.sleep(9999)  # hunter2-hunter2

def waits_for_peers():
    print("up", os.environ["CUDA_VISIBLE_DEVICES"]); time.sleep(9999)

if os.environ["RANK"] == "0" and not os.fork():
    time.sleep(9999)
(wartet_für_daten if os.environ["RANK"] == "1" else waits_for_peers)()
"""
COMMAND = "if [ $RANK = 3 ]; then echo up; sleep 9999; else python train.py; fi"
# Leaves the process group, ignores a hang-up, and is found again by its variable.
STUBBORN = "trap '' HUP TERM; export MARK={}; setsid sleep 9999 & echo ready; sleep 9999"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("exec") / "home") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def owner(site):
    return with_token(site, "owner")


@pytest.fixture(scope="module")
def job(owner):
    keys = {"workers": 2, "ranks_per_worker": 2, "resources": {"gpus": 2}, "secrets": ["KEY"]}
    file = owner.job_file(COMMAND, {"train.py": TRAIN}, **keys)
    job = owner.run("submit", file, env={"KEY": "hunter2-hunter2"}).stdout.strip()
    owner.until_printed(job, "up", 4)
    return job


def start(owner, job, script, **pipes):
    command = [owner.program, "exec", job, "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
    return subprocess.Popen(command, env=owner.env, **pipes)


def test_a_command_has_a_ranks_variables_and_folder(site, owner, job):
    script = 'echo $RANK $CUDA_VISIBLE_DEVICES $KEY "[$YARN_GPU_WORKER_SOCKET]" *; kill -9 $$'
    done = owner.run("exec", job, "--worker", 1, "--", "sh", "-c", script, code=137)
    gpus = owner.lines(job, rank=2)[0].split()[1]
    assert done.stdout == f"2 {gpus} hunter2-hunter2 [] job.yaml train.py\n"
    assert audited(site, action="OpenSession", caller="owner", job_id=job, outcome="OK", worker="1")
    assert audited(site, action="AttachSession", caller="owner", job_id=job, outcome="OK")
    assert "No such file" in owner.run("exec", job, "--", "no-such", code=127).stderr


def test_bytes_pass_unchanged_and_input_ends(owner, job):
    data = os.urandom(3 << 20)
    process = start(owner, job, r"cat; printf '\377\0' >&2; exit 7")
    assert (*process.communicate(data, timeout=120), process.returncode) == (data, b"\xff\0", 7)


def test_only_the_owner_gets_in(site, owner, job):
    other = with_token(site, "other")
    for person in (site, other):
        with pytest.raises(YarnGpuError) as refused:
            debugging.open_session(person.client, job, 0, ["true"], None)
        assert refused.value.reason == "NOT_OWNER"
    assert len(audited(site, action="OpenSession", outcome="NOT_OWNER", job_id=job)) == 2
    session = debugging.open_session(owner.client, job, 0, ["true"], None)
    for person in (site, other):
        with pytest.raises(YarnGpuError, match="no such session"):
            debugging.attach(person.client, session, iter(()), print)
    assert debugging.attach(owner.client, session, iter(()), print) == 0
    with pytest.raises(YarnGpuError, match="no such session"):
        debugging.attach(owner.client, session, iter(()), print)


@pytest.mark.parametrize(
    ("worker", "argv", "said"),
    [(2, ["true"], "no worker 2"), (0, [], "Give a command"), (0, ["a\0"], "NUL")],
)
def test_bad_requests_are_refused(owner, job, worker, argv, said):
    with pytest.raises(YarnGpuError, match=said):
        debugging.open_session(owner.client, job, worker, argv, None)


def test_a_stalled_client_holds_back_a_flood_and_its_death_ends_all(site, owner, job):
    scheduler = psutil.Process(site.scheduler.pid)
    before = scheduler.memory_info().rss
    with open("/dev/zero") as zeros:
        client = start(owner, job, f"({STUBBORN.format('flood')}) & MARK=yes yes", stdin=zeros)
    flood = until(lambda: processes_with("MARK", "yes"))[0]
    counts = []

    def is_held():
        counts.append(flood.io_counters().write_chars)
        return len(counts) >= 10 and counts[-10] == counts[-1] > 1 << 16

    until(is_held)
    assert counts[-1] < 100 << 20
    assert scheduler.memory_info().rss - before < 100 << 20
    # Stacks travel on the heartbeats' streams, which the flood must not block.
    assert debugging.stacks(owner.client, job).groups[0].stack.frames
    assert processes_with("MARK", "flood")
    with client:
        client.kill()
    until(lambda: not processes_with("MARK", "flood") and not processes_with("MARK", "yes"), 30)


def test_a_shell_works_on_a_terminal(owner, job):
    with Terminal(owner, "exec", job, "--pty", "--", "bash", "--norc") as terminal:
        terminal.expect("bash-")
        terminal.type("echo $TERM $(stty size)\r")
        terminal.expect("vt100 30 100")
        terminal.resize(50, 132)
        terminal.type("stty size; sh -c 'echo $((6 * 7)); exec sleep 9999'\r")
        terminal.expect("50 132\r\n42")
        terminal.type("\x03")
        terminal.expect("bash-")
        assert not terminal.is_restored
        terminal.type("exit\r")
        assert (terminal.exit_code(), terminal.is_restored) == (130, True)


def test_a_signal_restores_the_terminal(owner, job):
    with Terminal(
        owner, "exec", job, "--pty", "--", "sh", "-c", STUBBORN.format("pty")
    ) as terminal:
        terminal.expect("ready")
        terminal.process.terminate()
        assert (terminal.exit_code(), terminal.is_restored) == (128 + signal.SIGTERM, True)
    until(lambda: not processes_with("MARK", "pty"))


def test_piped_input_ends_on_a_terminal_too(owner, job):
    command = [owner.program, "exec", job, "--pty", "--", "bash", "--norc"]
    done = subprocess.run(command, env=owner.env, input=b"(exit 5)\n", timeout=90)
    assert done.returncode == 5


def test_stacks_group_ranks_and_leave_them_running(site, owner, job):
    groups = json.loads(site.run("stacks", job, "--json").stdout)["groups"]
    found = [
        (group["ranks"], [frame["function"] for frame in stack["frames"]], stack["child"])
        for group in groups
        for stack in [group["stack"]]
    ]
    assert found == [
        ([0, 2], ["<module>", "waits_for_peers"], False),
        ([1], ["<module>", "wartet_für_daten"], False),
        ([3], [], False),
        ([0], ["<module>"], True),
    ]
    text = owner.run("stacks", job).stdout
    assert text.startswith('Ranks 0, 2:\n  File "train.py", line 12, in <module>\n    (wartet')
    assert "sleep: no Python" in text
    assert "hunter2" not in text
    assert [each["end_reason"] for each in owner.status(job)["attempts"]] == [None]


def test_sessions_are_bounded_and_end_with_the_attempt(owner, job):
    """It comes last, because it cancels the job that the other tests share."""
    with start(owner, job, STUBBORN.format("last").replace("HUP ", "")) as client:
        assert client.stdout.readline() == b"ready\n"
        for _ in range(MAX_SESSIONS_PER_JOB - 1):
            debugging.open_session(owner.client, job, 0, ["true"], None)
        assert "which is the limit" in owner.run("exec", job, "--", "true", code=1).stderr
        owner.client.cancel(job)
        assert client.wait(90) != 0
    owner.client.wait(job)
    assert not processes_with("MARK", "last")
    assert "is CANCELLED" in owner.run("stacks", job, code=1).stderr
