"""How long a job's ranks are idle in a resize, and in a suspend and a resume.

    .venv/bin/python benchmarks/resize.py [--rounds N] [--no-hadoop]

An elastic job has both nodes. Each round suspends and resumes it, takes one node for another job,
and cancels that job. The time runs from rank 0's last step until its first in the next attempt,
less the time for which the job was left suspended. A resume that comes at once can still take over
the job's containers, so a later one is timed too.
"""

import itertools
import random
import shutil
import sys
import time
from pathlib import Path

from common import Report, either_cluster, options, parse, scratch_home
from stepping_job import SteppingJob

from yarn_gpu import CheckpointPolicy, Elastic, JobSpec, ResourceRequest
from yarn_gpu.client import Client, discovery

IDLE = "Ranks idle"
PAUSES_S = {"suspend, and resume at once": 0, "suspend, and resume later": 3}


def main():
    parser = options(__doc__, rounds=5, sandbox=True)
    parser.add_argument("--no-hadoop", action="store_true")
    args = parse(parser)
    report = Report("resize", args)
    with (
        scratch_home() as folder,
        either_cluster(args),
        Client(discovery.locate().endpoint) as client,
    ):
        shutil.copy(Path(__file__).with_name("checkpoint_ranks.py"), folder)
        node = ResourceRequest(gpus=next(client.list_nodes()).total.gpus)
        spec = JobSpec(
            command=f"exec {sys.executable} checkpoint_ranks.py steps 0.05",
            workdir=str(folder),
            workers=2,
            min_workers=1,
            resources=node,
            # By then YARN has taken the other job's container back, as it has after the default.
            elastic=Elastic(grow_after_s=3),
            checkpoint=CheckpointPolicy(every="20 steps"),
        )
        job = SteppingJob(client, client.submit(spec).id)
        for _ in range(args.rounds):
            for name, pause_s in PAUSES_S.items():
                client.suspend(job.id)
                job.until(lambda status: status["state"] == "SUSPENDED")
                time.sleep(paused_s := pause_s and pause_s + random.random())
                client.resume(job.id)
                report.add(IDLE, name, idle_s(job, workers=2) - paused_s)
            other = client.submit(JobSpec(command="sleep 600", workdir=str(folder), resources=node))
            report.add(IDLE, "shrink", idle_s(job, workers=1))
            client.cancel(other.id)
            report.add(IDLE, "grow", idle_s(job, workers=2))
        client.cancel(job.id)
        client.wait(job.id)
    for change, name in itertools.product(("shrink", "grow"), PAUSES_S):
        ratio = report.median(IDLE, change) / report.median(IDLE, name)
        report.target(f"To {change}, over: {name}", ratio, at_most=1)
    report.finish(IDLE)


def idle_s(job, workers):
    """Waits for the next attempt, which must have `workers` and go on at the next step."""
    status = job.until_next_attempt_saves()
    last, first = job.steps(job.attempt - 1)[-1], job.steps(job.attempt)[0]
    if (status["workers"], first["step"]) != (workers, last["step"] + 1):
        raise SystemExit(f"{status['workers']} workers went on at {first}, after {last}.")
    # Otherwise each kind of change would always meet YARN's heartbeats at the same moment.
    time.sleep(random.random())
    return first["time"] - last["time"]


if __name__ == "__main__":
    main()
