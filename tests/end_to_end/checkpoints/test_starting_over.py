"""Sliced jobs that save: one that never loads, and healthy ones whose steps look alike."""

import pytest

pytestmark = pytest.mark.slow

# The slice, and not the clock, ends its work: it takes ten steps and then waits to be stopped.
TRAIN = """
    import os, pathlib, sys, time

    state = pathlib.Path(os.environ["YARN_GPU_CHECKPOINT_DIR"], "state")
    attempt, kind = int(os.environ["YARN_GPU_ATTEMPT"]), sys.argv[1]
    done = int(state.read_text().split()[0]) if state.exists() and kind != "forgets" else 0
    if done >= 20:
        sys.exit()
    for step in range(done + 1, done + 11 - (kind == "forgets") * attempt):
        state.with_name("new").write_text(f"{step} {attempt}")
        state.with_name("new").replace(state)
        if kind == "epochs":
            print("step", (step - 1) % 5 + 1)
        else:
            print("step", step)
    time.sleep(600)
"""


def sliced(cluster, kind):
    return cluster.submit(
        f"python train.py {kind}",
        {"train.py": TRAIN},
        checkpoint={"keep": 1},
        time_slice="6s",
        metrics=[r"^step (?P<step>\d+)"],
    )


def test_a_job_that_never_loads_fails_early_and_keeps_its_furthest_save(cluster):
    job, healthy = sliced(cluster, "forgets"), sliced(cluster, "epochs")
    status = cluster.until_state(job, "FAILED")
    assert (status["reason"], len(status["attempts"])) == ("NO_PROGRESS", 2)
    assert "It starts over in every time slice" in status["message"]
    assert "Have the script load what it saved" in status["message"]
    kept = cluster.client.list_checkpoints(job).checkpoints
    assert [(each.attempt, each.logged_step) for each in kept] == [(2, 8), (1, 9)]
    assert len(cluster.succeeds(healthy)["attempts"]) >= 3
