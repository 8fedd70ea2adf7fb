"""Small programs that checkpoint."""

# Prints each step it takes, and saves a shard for each rank. Params change how it behaves.
COUNTER = """
    import json, os, time
    from yarn_gpu import training

    run = training.attach()
    option = lambda name, default="0": run.params.get(name, default)
    total = int(option("steps", "1000000"))
    training.attach(total_steps=total)
    if run.resume_from:
        shards = {p.name: p.read_text() for p in sorted(run.resume_from.glob("shard-*"))}
        print("resumed", run.step, json.dumps(shards))
    for step in range(run.step + 1, total + 1):
        time.sleep(float(option("step_s", "0.02")))
        print("step", step)
        run.log(loss=abs(step - int(option("best_step"))))
        exec(option("in_step", ""))
        if run.step_done(step):
            with run.checkpoint() as folder:
                exec(option("in_save", ""))
                (folder / f"shard-{run.rank}").write_text(str(step))
    print("finished")
"""

# Fails if an earlier attempt's rank still holds its lock, in the folder that it is given.
ALONE = """
    import fcntl, os, sys, time
    lock = open(f"{sys.argv[1]}/lock-{os.environ['RANK']}", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print("up")
    while not os.path.exists(f"{sys.argv[1]}/gate"):
        time.sleep(0.05)
"""


def counter(cluster, params=None, checkpoint=None, **keys):
    params = {name: str(value) for name, value in (params or {}).items()}
    files = {"train.py": COUNTER}
    return cluster.submit(
        "python train.py", files, params=params, checkpoint=checkpoint or {}, **keys
    )


def steps(cluster, job, **filters):
    return [int(line[5:]) for line in cluster.lines(job, **filters) if line.startswith("step ")]


def names(cluster, job):
    return [checkpoint.name for checkpoint in cluster.client.list_checkpoints(job).checkpoints]


def until_stepping(cluster, job, attempt=1):
    def stepping(status):
        return len(status["attempts"]) == attempt and steps(cluster, job, attempt=attempt)

    cluster.until(job, stepping)


def until_step_is_reported(cluster, job):
    """Until then, the master cannot tell a script that uses the library from a plain command."""
    cluster.until(job, lambda status: status["progress"] and status["progress"]["step"])


def suspend(cluster, job):
    cluster.client.suspend(job)
    return cluster.until_state(job, "SUSPENDED")
