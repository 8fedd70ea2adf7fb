"""Planned stops of jobs that use the library."""

import json
import random
import subprocess
import time

import pytest
from harness import BIN, ROOT, LocalCluster, end_reasons, until
from trainers import COUNTER, counter, names, steps, suspend, until_step_is_reported, until_stepping

pytestmark = pytest.mark.slow

# The digits example, with slow steps until the file $GATE exists. At full speed, a fast machine
# could finish it before the last stop.
PACED_DIGITS = """
import os, time, train

def paced(values, sum_over_ranks=train.sum_over_ranks):
    if not os.path.exists(os.environ["GATE"]):
        time.sleep(0.015)
    return sum_over_ranks(values)

train.sum_over_ranks = paced
train.main()
"""


def outlasting_slices(slices):
    """Params for a counter whose steps are far too slow to finish in its first slices."""
    in_step = f"int(os.environ['YARN_GPU_ATTEMPT']) <= {slices} and time.sleep(0.1)"
    return {"steps": 200, "step_s": 0, "in_step": in_step}


def test_ranks_of_unequal_speed_stopped_at_random_moments_all_save_one_step(cluster):
    in_step = "time.sleep(0.01 * run.rank)"
    job = counter(
        cluster, {"in_step": in_step}, {"every": "7 steps"}, workers=2, ranks_per_worker=2
    )
    moments = random.Random(0)
    for attempt in range(1, 9):
        until_stepping(cluster, job, attempt)
        time.sleep(moments.uniform(0, 0.3))
        last = suspend(cluster, job)["checkpoint"]["step"]
        for rank in range(4):
            assert steps(cluster, job, rank=rank) == list(range(1, last + 1))
        cluster.client.resume(job)
    shards = json.dumps({f"shard-{rank}": str(last) for rank in range(4)})
    cluster.until(job, lambda _: cluster.lines(job).count(f"resumed {last} {shards}") == 4)


@pytest.mark.extended
def test_the_mpi_example_stopped_at_random_moments_ends_bit_for_bit_as_if_never_stopped(
    cluster, gate, tmp_path
):
    example, epochs = ROOT / "examples/digits", "60"
    env = {**cluster.env, "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
    plain = [BIN / "mpiexec", "-n", "4", "python", example / "train.py", "--epochs", epochs]
    subprocess.run(plain, env=env, cwd=tmp_path, check=True, capture_output=True)
    [expected] = (tmp_path / "checkpoints").glob("step-*")

    paced = json.dumps(["python", "-c", PACED_DIGITS, "--epochs", epochs])
    changes = ("--set", f"command={paced}", "--set", f"env.GATE={gate}")
    job = cluster.run("submit", example / "job.yaml", *changes).stdout.strip()
    moments, saved = random.Random(0), []
    for attempt in range(1, 7):
        cluster.until(job, lambda status, n=attempt: len(status["attempts"]) == n)
        # Every third stop comes while the ranks are still starting.
        if attempt % 3:
            cluster.until(
                job, lambda _, n=attempt: any("loss" in x for x in cluster.lines(job, attempt=n))
            )
        time.sleep(moments.uniform(0, 0.1))
        saved.append(suspend(cluster, job)["attempts"][-1]["saved"])
        cluster.client.resume(job)
    gate.touch()
    assert end_reasons(cluster.succeeds(job)) == ["SUSPENDED"] * 6 + ["COMPLETED"]
    assert len(set(saved) - {""}) >= 4
    found = tmp_path / cluster.run("checkpoints", job, "--download", tmp_path).stdout.strip()
    assert found.name == expected.name
    assert (found / "state.npy").read_bytes() == (expected / "state.npy").read_bytes()


def test_a_slow_saver_frees_its_gpus_once_saved_and_one_that_ignores_the_request_is_killed(cluster):
    gpus = {"resources": {"gpus": 4}}
    slow = counter(cluster, {"in_save": "time.sleep(3)"}, {"grace": "1h"}, **gpus)
    deaf = counter(cluster, {"in_step": "step == 2 and time.sleep(3600)"}, {"grace": "2s"}, **gpus)
    for job in (slow, deaf):
        cluster.until_printed(job, "step 2")
        cluster.client.suspend(job)
    saved, killed = (cluster.until_state(job, "SUSPENDED", 30) for job in (slow, deaf))
    assert saved["checkpoint"]["step"] == steps(cluster, slow)[-1]
    assert saved["save_time"] >= 3
    assert killed["checkpoint"] is None
    assert "The grace ran out" in killed["attempts"][0]["warnings"][0]
    assert cluster.ranks(deaf) == []
    assert [node.free.gpus for node in cluster.client.list_nodes()] == [4, 4]


def test_slices_take_turns_under_one_id_spend_no_retry_and_repeat_no_step(cluster):
    whole = {"workers": 2, "resources": {"gpus": 4}}
    job = counter(cluster, outlasting_slices(2), time_slice="2s", **whole)
    other = cluster.submit("true", **whole)
    status = cluster.succeeds(job)
    assert end_reasons(status) == ["TIME_SLICE"] * (len(status["attempts"]) - 1) + ["COMPLETED"]
    assert len(status["attempts"]) >= 3
    assert steps(cluster, job, rank=1) == list(range(1, 201))
    assert cluster.status(other)["end_time"] < status["attempts"][1]["start_time"]
    assert (status["progress"]["step"], status["progress"]["metrics"]) == (200, {"loss": 200})


def test_at_its_time_limit_a_job_saves_fails_and_can_be_given_more(cluster):
    job = counter(cluster, time_limit="5s")
    status = cluster.until_state(job, "FAILED")
    last = steps(cluster, job)[-1]
    assert (status["reason"], status["checkpoint"]["step"]) == ("TIME_LIMIT", last)
    assert "--set time_limit" in cluster.run("resume", job, code=1).stderr
    more = ("--set", "time_limit=1h", "--set", f"params.steps={last + 5}")
    cluster.run("resume", job, *more, "--follow")
    assert steps(cluster, job) == list(range(1, last + 6))


def test_a_queue_imposes_its_slice(tmp_path):
    with LocalCluster(tmp_path / "home", queues={"default": {"time_slice": "2s"}}) as cluster:
        saves, cannot = counter(cluster, outlasting_slices(1)), cluster.submit("sleep 600")
        assert end_reasons(cluster.succeeds(saves))[0] == "TIME_SLICE"
        status = cluster.until_state(cannot, "FAILED")
        assert (status["reason"], "no `checkpoint`" in status["warnings"][0]) == (
            "TIME_LIMIT",
            True,
        )


def test_a_slice_ends_on_time_while_the_scheduler_is_away(tmp_path):
    with LocalCluster(tmp_path / "home") as cluster:
        job = counter(cluster, outlasting_slices(1), time_slice="3s")
        until_stepping(cluster, job)
        cluster.kill()
        until(lambda: not cluster.containers("yarn_gpu.master"))
        cluster.start()
        first = cluster.succeeds(job)["attempts"][0]
        assert (first["end_reason"], first["saved"][:5]) == ("TIME_SLICE", "step-")
        assert steps(cluster, job) == list(range(1, 201))


def test_rank_0_alone_may_enter_the_block(cluster):
    script = """
        from mpi4py import MPI
        from yarn_gpu import training
        import time
        run = training.attach()
        for step in range(run.step + 1, 10**6):
            time.sleep(0.02)
            MPI.COMM_WORLD.barrier()
            print("step", step)
            if run.step_done(step) and run.rank == 0:
                with run.checkpoint() as folder:
                    (folder / "model").write_text(str(step))
    """
    job = cluster.submit(
        "python a.py", {"a.py": script}, launcher="mpi", workers=2, checkpoint={"every": "5 steps"}
    )
    cluster.until(job, lambda _: names(cluster, job))
    assert suspend(cluster, job)["checkpoint"]["step"] == steps(cluster, job, rank=1)[-1]


def test_the_rest_of_a_shell_line_runs_only_when_training_has_ended(cluster):
    command = "python train.py && echo released"
    job = cluster.submit(command, {"train.py": COUNTER}, checkpoint={}, params={"steps": "100000"})
    until_stepping(cluster, job)
    last = suspend(cluster, job)["checkpoint"]["step"]
    assert "released" not in cluster.lines(job)
    cluster.run("resume", job, "--set", f"params.steps={last + 1}", "--follow")
    assert cluster.lines(job)[-2:] == ["finished", "released"]


def test_another_process_that_attaches_under_a_ranks_number_blocks_no_save(cluster, gate):
    # A printed line could land in the middle of one of the rank's.
    attached = f"open({str(gate)!r}, 'w')"
    loader = f"import time, yarn_gpu.training as t; t.attach(); {attached}; time.sleep(600)"
    in_step = f"step == 1 and __import__('subprocess').Popen(['python', '-c', {loader!r}])"
    job = counter(cluster, {"in_step": in_step})
    until(gate.exists)
    assert suspend(cluster, job)["checkpoint"]["step"] == steps(cluster, job)[-1]


def test_saves_by_time_and_on_request_while_training_goes_on(cluster):
    timed, asked = counter(cluster, checkpoint={"every": "1s"}, workers=2), counter(cluster)
    cluster.until(timed, lambda _: len(names(cluster, timed)) >= 2)
    until_step_is_reported(cluster, asked)
    name = cluster.run("checkpoints", asked, "--save").stdout.strip()
    status = cluster.status(asked)
    assert (names(cluster, asked), status["state"]) == ([name], "RUNNING")
    assert status["grace"] == pytest.approx(30 + 3 * status["save_time"])
    assert status["unsaved"] < 30


def test_a_job_that_cannot_save_is_not_suspended(cluster, gate):
    job = cluster.gated(gate)
    cluster.until_printed(job, "up")
    assert "would lose its work" in cluster.run("suspend", job, code=1).stderr
    assert "cancel it, which loses its work" in cluster.run("resume", job, code=1).stderr
