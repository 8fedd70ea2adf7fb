"""Commands that keep their own state in YARN_GPU_CHECKPOINT_DIR."""

import json
import subprocess
import sys

import pytest
from harness import ROOT
from trainers import names, suspend

pytestmark = pytest.mark.slow

COUNTS = """
cd "$YARN_GPU_CHECKPOINT_DIR"; echo "dir $YARN_GPU_CHECKPOINT_DIR"
n=$(cat count 2> /dev/null || echo 0)
trap 'echo $n > count; exit 0' USR1
while [ $n -lt 40 ]; do sleep 0.1; n=$((n + 1)); done
echo "counted $n"
"""


def files(cluster, job):
    checkpoint, pieces = cluster.client.download_checkpoint(job, "last")
    content = b"".join(pieces)
    found = {}
    for file in checkpoint.files:
        found[file.path], content = content[: file.size_bytes].decode(), content[file.size_bytes :]
    return found


def test_a_shell_loop_finishes_over_three_slices_and_one_that_never_advances_stops(cluster):
    policy = {"time_slice": "2s", "checkpoint": {"signal": "SIGUSR1"}}
    counts = cluster.submit(COUNTS, **policy)
    stuck = cluster.submit('echo same > "$YARN_GPU_CHECKPOINT_DIR/state"; sleep 600', **policy)
    assert len(cluster.succeeds(counts)["attempts"]) >= 3
    lines = [line for line in cluster.lines(counts) if not line.startswith("yarn-gpu")]
    assert (len(set(lines[:-1])), lines[-1]) == (1, "counted 40")
    status = cluster.until_state(stuck, "FAILED")
    assert (status["reason"], len(status["attempts"])) == ("NO_PROGRESS", 4)


def test_the_signal_reaches_the_program_behind_shells_but_not_its_loaders(cluster):
    program = """
        import os, signal, sys, time
        def save(*_):
            open(f"{os.environ['YARN_GPU_CHECKPOINT_DIR']}/{role}", "w").close()
            time.sleep(0.5)
            sys.exit(0)
        signal.signal(signal.SIGUSR2, save)
        role = "program" if os.fork() else "loader"
        os.write(1, b"up\\n")
        time.sleep(600)
    """
    job = cluster.submit(
        "sh -c 'python p.py; echo done' | cat",
        {"p.py": program},
        checkpoint={"signal": "usr2", "grace": "3s"},
    )
    cluster.until_printed(job, "up", 2)
    suspend(cluster, job)
    assert files(cluster, job) == {"program": ""}


def test_only_finished_files_are_stored_and_each_only_once(cluster, gate):
    command = (
        'cd "$YARN_GPU_CHECKPOINT_DIR"; echo 1 > first; exec 3> w.tmp; echo half >&3; echo up;'
        f"until [ -e {gate} ]; do sleep 0.05; done; echo 2 > second;"
        "trap '' TERM; sleep 600"
    )
    job = cluster.submit(command, checkpoint={"every": "1s", "keep": 1, "grace": "1s"})
    cluster.until(job, lambda _: names(cluster, job))
    assert files(cluster, job) == {"first": "1\n"}
    before = names(cluster, job)
    gate.touch()
    cluster.until(job, lambda _: names(cluster, job) != before)
    suspend(cluster, job)
    assert files(cluster, job) == {"first": "1\n", "second": "2\n"}
    first = cluster.client.download_checkpoint(job, "last")[0].files[0]
    assert first.stored_place.endswith("/save-2")


def test_a_command_that_dies_of_the_signal_keeps_what_it_had_just_finished(cluster):
    command = 'cd "$YARN_GPU_CHECKPOINT_DIR"; exec 3> open; echo 1 > state; echo up; sleep 600'
    job = cluster.submit(command, checkpoint={"grace": "4s"})
    cluster.until_printed(job, "up")
    suspend(cluster, job)
    assert files(cluster, job) == {"state": "1\n"}


def test_a_file_written_just_before_a_crash_is_not_trusted(cluster):
    command = (
        'cd "$YARN_GPU_CHECKPOINT_DIR"; touch -d "1 hour ago" old; echo half > new; kill -9 $$'
    )
    job = cluster.submit(command)
    cluster.until_state(job, "FAILED")
    assert files(cluster, job) == {"old": ""}


def test_a_handler_may_exit_with_any_code_and_an_unfinished_snapshot_folder_is_left_out(cluster):
    command = (
        'cd "$YARN_GPU_CHECKPOINT_DIR"; mkdir s-1 s-2; echo 1 > s-1/a; echo 2 > s-2/a;'
        "exec 3> s-2/b;"
        "trap 'echo saved > state; exit 138' USR1; echo up; while :; do sleep 0.05; done"
    )
    job = cluster.submit(command, checkpoint={"signal": "SIGUSR1", "pattern": "s-*", "grace": "6s"})
    cluster.until_printed(job, "up")
    suspend(cluster, job)
    assert files(cluster, job) == {"s-1/a": "1\n", "state": "saved\n"}


def test_state_written_before_a_failure_comes_back_for_the_retry(cluster):
    fail = 'echo kept > "$YARN_GPU_CHECKPOINT_DIR/state"; exit 1'
    command = f'cat "$YARN_GPU_RESUME_FROM/state" || {{ {fail}; }}'
    job = cluster.submit(command, retries=1)
    cluster.succeeds(job)
    assert cluster.lines(job, attempt=2)[-1] == "kept"


def test_the_caffe_like_example_trains_as_if_never_stopped(cluster, tmp_path):
    example = ROOT / "examples/solver"
    # No machine is fast enough to end this within one slice.
    endless = ("--set", "time_slice=2s", "--set", "params.max_iter=1000000000")
    job = cluster.run("submit", example / "job.yaml", *endless).stdout.strip()

    def iterations(**filters):
        lines = (line for line in cluster.lines(job, **filters) if line.startswith("Iteration"))
        return [int(line.split()[1].rstrip(",")) for line in lines]

    cluster.until(job, lambda status: len(status["attempts"]) >= 2 and iterations(attempt=2))
    status = suspend(cluster, job)
    assert status["attempts"][1]["resumed_from"]
    stored = files(cluster, job)
    states = (json.loads(stored[name]) for name in stored if name.endswith(".solverstate"))
    done = max(state["iter"] for state in states)
    assert iterations() == list(range(100, done + 1, 100))

    params = {**status["spec"]["params"], "max_iter": str(done)}
    solver = (example / "solver.prototxt").read_text()
    for name, value in params.items():
        solver = solver.replace(f"${{params.{name}}}", value)
    (tmp_path / "solver").write_text(solver)
    plain = [
        sys.executable,
        example / "solve.py",
        "train",
        "--solver=solver",
        "--snapshot_prefix=line",
    ]
    subprocess.run(plain, cwd=tmp_path, check=True, capture_output=True)
    model = f"line_iter_{done}.model"
    assert stored[model] == (tmp_path / model).read_text()
