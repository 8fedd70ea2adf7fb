"""A scenario in which a job gives way. It runs on any cluster of 2 nodes with 4 GPUs each."""

from trainers import counter, steps, until_stepping


def submit_saver(cluster, **keys):
    job = counter(cluster, {"step_s": 0.05}, {"grace": "1m"}, **keys)
    until_stepping(cluster, job)
    return job


def resumed_whole(cluster, job):
    """It was stopped once, and goes on with no step lost or repeated. Returns both attempts."""
    until_stepping(cluster, job, attempt=2)
    status = cluster.status(job)
    before, after = status["attempts"]
    assert (before["end_reason"], after["end_reason"]) == ("PREEMPTED", None)
    for rank in range(status["workers"]):
        cluster.until(job, lambda _, rank=rank: steps(cluster, job, rank=rank, attempt=2))
        taken = steps(cluster, job, rank=rank)
        assert taken == list(range(1, len(taken) + 1))
    return before, after


def give_way(cluster, folder):
    """
    1. A job holds one node, so a gang that needs both waits.
    2. A later job that cannot save passes the gang and ends. One that can takes the idle node.
    3. The first job ends. The saver stops, the gang runs, and the saver goes on.
    """
    first = cluster.gated(folder / "first", resources={"gpus": 4})
    cluster.until_state(first, "RUNNING")
    gang = cluster.submit("true", workers=2, resources={"gpus": 4})
    cluster.succeeds(cluster.submit("true", resources={"gpus": 1}))
    saver = submit_saver(cluster, workers=2, resources={"gpus": 1})
    assert cluster.status(gang)["reason"] == "GPUS"

    (folder / "first").touch()
    [ran] = cluster.succeeds(gang)["attempts"]
    before, after = resumed_whole(cluster, saver)
    assert before["end_time"] < ran["start_time"] < ran["end_time"] < after["start_time"]
