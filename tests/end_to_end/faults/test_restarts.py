"""Ranks that crash or hang, and start again in the containers that they hold."""

import pytest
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


def ends(status):
    return [attempt["end_reason"] for attempt in status["attempts"]]


def test_a_crashed_gang_resumes_in_its_own_containers(cluster):
    # The pause lets the save of step 10 be published.
    crash = "(step, run.rank, run.resume_from) == (15, 1, None) and (time.sleep(2), os.abort())"
    hold = "step == 16 and not run.resume_from and time.sleep(600)"
    params = {"steps": 20, "in_step": f"{crash}; {hold}"}
    job = counter(cluster, params, {"every": "10 steps"}, workers=2, retries=1)
    status = cluster.succeeds(job)
    assert (ends(status), len(status["allocations"])) == (["RANK_FAILED", "COMPLETED"], 1)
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
    assert (ends(status), len(status["allocations"])) == (["STALLED", "COMPLETED"], 1)
    stalled = status["attempts"][0]
    assert "Rank 2 on simulated-1 made no step for 5s after step 12." in stalled["message"]
    assert stalled["failure"]["last_lines"][-1].endswith("in read_batch: time.sleep(600)")
    for rank in range(4):
        assert any("in <module>" in line for line in cluster.lines(job, attempt=1, rank=rank))
    assert steps(cluster, job, attempt=2, rank=2) == list(range(11, 21))


def test_a_declared_long_phase_is_left_alone_until_its_own_timeout(cluster):
    def evaluating(timeout_s, for_s):
        phase = f"if (step, run.rank) == (2, 0):\n with run.long_phase({timeout_s}): "
        params = {"steps": 3, "in_step": f"{phase}time.sleep({for_s})"}
        return counter(cluster, params, stall_timeout="2s")

    patient, overdue = evaluating(None, 6), evaluating(1, 600)
    assert ends(cluster.succeeds(patient)) == ["COMPLETED"]
    cluster.until(overdue, lambda status: "STALLED" in ends(status))


def test_a_rank_that_dies_because_its_container_was_cleared_away_spends_no_retry(cluster):
    """A NodeManager that restarts does this to the containers that it had."""
    clear = 'cd .. && mv "$PWD" "$PWD-deleted"; exit 1'
    job = cluster.submit(f"[ $YARN_GPU_ATTEMPT = 2 ] || {{ {clear}; }}")
    status = cluster.succeeds(job)
    assert ends(status) == ["NODE_LOST", "COMPLETED"]
    assert "lost its container's folder" in status["attempts"][0]["message"]
