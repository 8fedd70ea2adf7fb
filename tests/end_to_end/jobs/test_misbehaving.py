"""Ranks that flood, and ranks that die in the common ways."""

from pathlib import Path

import pytest
from harness import LocalCluster

from yarn_gpu.worker.logs.rate_limit import BYTES_PER_S

pytestmark = pytest.mark.slow

BURST_BYTES = 1 << 20
# Python runs this as a worker starts. A flood meets the limit sooner, and the kernel's count of
# kills is read from a folder that a job can write.
RIGGING = f"""
import pathlib, sys
if "yarn_gpu.worker" in sys.orig_argv:
    import yarn_gpu.worker.processes.procfs, yarn_gpu.worker.logs.rate_limit
    yarn_gpu.worker.processes.procfs.oom_kills.__defaults__ = (pathlib.Path("work"),)
    yarn_gpu.worker.logs.rate_limit.BURST_BYTES = {BURST_BYTES}
"""
FLOODS = """
    case $RANK in
      0) for step in $(seq 1000); do echo "step $step"; done
         until [ -e "$GATE" ]; do sleep 0.05; done; exit;;
      1) yes & ;;
      2) tr '\\0' x < /dev/zero & ;;
      3) cat /dev/urandom & ;;
    esac
    until [ -e "$GATE" ]; do sleep 0.05; done
    kill $!; wait; echo "last words" >&2
"""


@pytest.fixture(scope="module")
def rigged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rigged")
    (folder / "sitecustomize.py").write_text(RIGGING)
    with LocalCluster(folder / "home", env={"PYTHONPATH": str(folder)}) as cluster:
        yield cluster


def test_floods_hurt_no_other_rank_or_job_and_fill_no_disk(rigged, gate):
    cluster = rigged
    job = cluster.submit(FLOODS, ranks_per_worker=4, env={"GATE": str(gate)})
    logs = Path(cluster.until_state(job, "RUNNING")["folder"], "logs")

    def stored():
        try:
            return b"".join(chunk.read_bytes() for chunk in logs.rglob("*.jsonl"))
        except FileNotFoundError:
            return b""

    other = cluster.submit("echo fine")
    cluster.succeeds(other)
    assert cluster.lines(other) == ["fine"]
    cluster.until(job, lambda _: stored().count(b"prints more than the log takes") >= 3)
    gate.touch()
    cluster.succeeds(job)
    (attempt,) = cluster.client.get_job(job).attempts
    run_s = attempt.end_time.seconds + 1 - attempt.start_time.seconds
    data = stored()
    assert len(data) < 3 * (BURST_BYTES + (1 << 20) + run_s * BYTES_PER_S)
    assert data.count(b'"last words"') == 3
    assert data.count(b"characters were dropped here") >= 3
    assert cluster.lines(job, rank=0) == [f"step {step + 1}" for step in range(1000)]


def test_a_kill_that_the_kernel_counted_is_put_down_to_memory(rigged):
    command = "mkdir proc; echo oom_kill 1 > proc/vmstat; kill -KILL $$"
    status = rigged.until_state(rigged.submit(command, resources={"memory": "1GiB"}), "FAILED")
    assert status["reason"] == "OUT_OF_MEMORY"
    assert "Raise resources.memory, now 1GiB" in status["message"]


@pytest.mark.parametrize(
    ("command", "launcher", "advice"),
    [
        (["pyhton", "train.py"], "none", "The command pyhton was not found."),
        ("python -c 'import troch'", "mpi", "Its Python has no module troch."),
    ],
)
def test_status_gives_the_cause_and_the_next_step(cluster, command, launcher, advice):
    job = cluster.submit(command, launcher=launcher)
    cluster.until_state(job, "FAILED")
    assert advice in cluster.run("status", job).stdout


def test_endless_metric_names_are_dropped_and_training_goes_on(cluster):
    train = """
        from yarn_gpu import training
        run = training.attach(total_steps=1)
        run.log(loss=9)
        for number in range(100_000):
            run.log(**{f"rank_{run.rank}_sample_{number}": 1})
        run.log(loss=2, **{"x" * 2_000_000: 1})
        run.step_done(1)
        with run.checkpoint() as folder:
            (folder / f"{run.rank}").touch()
    """
    job = cluster.submit("python t.py", {"t.py": train}, workers=2, checkpoint={})
    metrics = cluster.succeeds(job)["progress"]["metrics"]
    assert (len(metrics), metrics["loss"]) == (100, 2)
    (said,) = cluster.lines(job, rank=1)
    assert "'rank_1_sample_99' and every further name are dropped" in said
