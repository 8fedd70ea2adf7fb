"""What a script says about its sizes and its batches reaches the scheduler and the next attempt."""

import pytest
from elastic_runs import SCRIPTS, ElasticRun
from trainers import suspend

pytestmark = pytest.mark.slow
BATCHES = """
    import os, sys, time
    from yarn_gpu import training

    run = training.attach()
    for step, _ in run.batches(int(sys.argv[1]), global_batch={batch}):
        print("step", step, "of", run.world_size)
        time.sleep(0.02)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "state").touch()
"""


def submit(cluster, batch, **keys):
    files = {"train.py": BATCHES.format(batch=batch)}
    keys = {"launcher": "torch", "params": {"size": "100"}, "checkpoint": {}, **keys}
    return cluster.submit("python train.py ${params.size}", files, **keys)


def test_an_attempt_at_a_size_that_is_not_usable_takes_no_step_and_waits_for_another(cluster, gate):
    whole_node = {"resources": {"gpus": 4}, "ranks_per_worker": 1}
    other = cluster.gated(gate, **whole_node)
    cluster.until_printed(other, "up")
    job = submit(cluster, "8 * run.world_size", workers=2, min_workers=1, elastic={}, **whole_node)
    status = cluster.until(job, lambda s: any(each["end_reason"] for each in s["attempts"]))
    [attempt] = status["attempts"]
    assert (attempt["end_reason"], status["checkpoint"]) == ("RESIZED", None)
    why = "only on 2 workers, because its global_batch depends on the world size (train.py, line 6)"
    assert why in " ".join(cluster.run("status", job).stdout.split())
    assert cluster.lines(job, rank=0) == []
    gate.touch()
    assert cluster.until_printed(job, "step")[0] == "step 1 of 2"
    assert len(cluster.status(job)["attempts"]) == 2


def test_a_resume_with_other_data_fails_and_a_new_job_may_go_on_with_it(cluster):
    job = submit(cluster, 8, retries=0)
    cluster.until_printed(job, "step")
    step = suspend(cluster, job)["checkpoint"]["step"]
    cluster.run("resume", job, "--set", "params.size=120")
    cluster.until_state(job, "FAILED")
    change = f"size was 100 and is now 120, so step {step} means another place in the data"
    assert change in cluster.lines(job, rank=0)[-1]
    files = {"train.py": BATCHES.format(batch=8)}
    job_file = cluster.job_file("python train.py 120", files, checkpoint={})
    new = cluster.run("submit", job_file, "--from", job).stdout.strip()
    assert cluster.until_printed(new, "step")[0] == f"step {step + 1} of 1"
    assert change in cluster.until_printed(new, "yarn-gpu: In run.batches")[0]


@pytest.mark.extended
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_job_shrinks_for_an_urgent_one_and_grows_back_with_no_step_lost(cluster, gate, name):
    ElasticRun(cluster, gate, name).assert_shrinks_and_grows()
