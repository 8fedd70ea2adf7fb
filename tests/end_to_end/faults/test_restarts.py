"""Ranks that crash or hang, and start again in the containers that they hold."""

import importlib.util

import pytest
from harness import end_reasons, need
from trainers import counter, steps

pytestmark = pytest.mark.slow

IN_LOCKSTEP = """
    import os, time
    from mpi4py import MPI
    from yarn_gpu import training

    def read_batch():
        time.sleep(600)

    run = training.attach(total_steps=20)
    for step in range(run.step + 1, 21):
        if (step, run.rank, os.environ["YARN_GPU_ATTEMPT"]) == (13, 2, "1"):
            read_batch()
        MPI.COMM_WORLD.allreduce(step)
        print("step", step)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "state").write_text(str(step))
"""


# It does what a rank does under NCCL's watchdog, and does not use the training library.
WATCHED = """
    import os, sys, time

    def read_batch():
        os.mkdir(f"{os.environ['GATE']}/2")
        time.sleep(600)

    def all_reduce():
        os.mkdir(f"{os.environ['GATE']}/{os.environ['RANK']}")
        while len(os.listdir(os.environ["GATE"])) < 4:
            time.sleep(0.02)
        print("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(", file=sys.stderr)
        print("frame #0: c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout\\n" * 300, file=sys.stderr)
        os.abort()

    if os.environ["YARN_GPU_ATTEMPT"] == "1":
        (read_batch if os.environ["RANK"] == "2" else all_reduce)()
"""
UNDER_GLOO = """
    import datetime, os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    if (os.environ["YARN_GPU_ATTEMPT"], dist.get_rank()) == ("1", 1):
        time.sleep(600)
    dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group()
"""


def test_a_crashed_gang_resumes_in_its_own_containers(cluster, gate):
    wait = f"while step == 15 and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    crash = "(step, run.rank, run.resume_from) == (15, 1, None) and os.abort()"
    hold = "step == 16 and not run.resume_from and time.sleep(600)"
    params = {"steps": 20, "in_step": f"{wait}\n{crash}\n{hold}"}
    job = counter(cluster, params, {"every": "10 steps"}, workers=2, retries=1)
    cluster.until(job, lambda status: status["checkpoint"])
    gate.touch()
    status = cluster.succeeds(job)
    assert (end_reasons(status), len(status["allocations"])) == (["RANK_FAILED", "COMPLETED"], 1)
    assert status["attempts"][0]["failure"]["signal"] == "SIGABRT"
    assert steps(cluster, job, attempt=2, rank=1) == list(range(11, 21))


def test_a_restart_gets_a_fresh_working_folder_and_leaves_no_process_of_the_last(cluster):
    command = "ls; touch litter; (setsid sleep 600 &); [ $YARN_GPU_ATTEMPT = 2 ]"
    job = cluster.submit(command, retries=1)
    assert len(cluster.succeeds(job)["allocations"]) == 1
    assert (cluster.lines(job, attempt=2), cluster.ranks(job)) == (["job.yaml"], [])


def test_a_rank_that_stops_stepping_is_named_and_the_gang_restarts_without_a_retry(cluster):
    job = cluster.submit(
        # The rank that hangs has the library, but not our sitecustomize.
        "[ $RANK = 2 ] && PYTHONPATH=${PYTHONPATH%%:*}; python train.py",
        {"train.py": IN_LOCKSTEP},
        launcher="mpi",
        workers=2,
        resources={"gpus": 2},
        checkpoint={"every": "10 steps", "adapter": "none"},
        stall_timeout="5s",
    )
    status = cluster.succeeds(job)
    assert (end_reasons(status), len(status["allocations"])) == (["STALLED", "COMPLETED"], 1)
    stalled = status["attempts"][0]
    assert "Rank 2 on simulated-1 made no step for 5s after step 12." in stalled["message"]
    assert stalled["failure"]["last_lines"][-1].endswith("in read_batch: time.sleep(600)")
    for rank in range(4):
        assert any("in <module>" in line for line in cluster.lines(job, attempt=1, rank=rank))
    assert steps(cluster, job, attempt=2, rank=2) == list(range(11, 21))


def test_a_watchdogs_abort_is_a_stall_of_the_rank_that_the_others_waited_for(cluster, gate):
    gate.mkdir()
    keys = {"launcher": "torch", "workers": 2, "resources": {"gpus": 2}, "env": {"GATE": str(gate)}}
    job = cluster.submit("python train.py", {"train.py": WATCHED}, **keys)
    status = cluster.succeeds(job)
    assert (end_reasons(status), len(status["allocations"])) == (["STALLED", "COMPLETED"], 1)
    stalled = status["attempts"][0]
    assert "Rank 2 on simulated-1 seems to be the one that it waited for." in stalled["message"]
    assert any("in read_batch" in line for line in stalled["failure"]["last_lines"])
    assert any("in read_batch" in line for line in cluster.lines(job, attempt=1, rank=2))


@pytest.mark.extended
def test_a_real_timeout_under_torchrun_is_a_stall(cluster):
    need(importlib.util.find_spec("torch"), "torch")
    keys = {"workers": 2, "resources": {"gpus": 1}}
    job = cluster.submit("torchrun train.py", {"train.py": UNDER_GLOO}, **keys)
    status = cluster.succeeds(job)
    assert end_reasons(status) == ["STALLED", "COMPLETED"]
    failure = status["attempts"][0]["failure"]
    assert failure["rank"] == 1
    assert failure["last_lines"][-1].endswith("time.sleep(600)")


def test_a_fault_of_the_node_spends_no_retry_and_the_job_moves(cluster):
    error = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    command = f"[ $YARN_GPU_ATTEMPT = 2 ] || {{ echo '{error}'; exit 1; }}"
    status = cluster.succeeds(cluster.submit(command, resources={"gpus": 1}))
    assert end_reasons(status) == ["NODE_LOST", "COMPLETED"]
    assert "because of its node: a GPU is unavailable" in status["attempts"][0]["message"]
    assert len({attempt["workers"][0]["node"] for attempt in status["attempts"]}) == 2


def test_a_declared_long_phase_is_left_alone_until_its_own_timeout(cluster):
    def evaluating(timeout_s, for_s):
        phase = f"if (step, run.rank) == (2, 0):\n with run.long_phase({timeout_s}): "
        params = {"steps": 3, "in_step": f"{phase}time.sleep({for_s})"}
        return counter(cluster, params, stall_timeout="2s")

    patient, overdue = evaluating(None, 6), evaluating(1, 600)
    assert end_reasons(cluster.succeeds(patient)) == ["COMPLETED"]
    cluster.until(overdue, lambda status: "STALLED" in end_reasons(status))


def test_a_rank_that_dies_because_its_container_was_cleared_away_spends_no_retry(cluster):
    """A NodeManager that restarts does this to the containers that it had."""
    clear = 'cd .. && mv "$PWD" "$PWD-deleted"; exit 1'
    job = cluster.submit(f"[ $YARN_GPU_ATTEMPT = 2 ] || {{ {clear}; }}")
    status = cluster.succeeds(job)
    assert end_reasons(status) == ["NODE_LOST", "COMPLETED"]
    assert "lost its container's folder" in status["attempts"][0]["message"]
