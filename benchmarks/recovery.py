"""How soon a dead worker is noticed, and a crashed gang is training again.

    .venv/bin/python benchmarks/recovery.py [--rounds N] [--no-hadoop]

A gang of 2 workers saves every few steps. Each round kills one of its processes.
"""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
from common import Report, is_ours, is_worker, options, parse, sandbox, scratch_home, yarn_gpu
from stepping_job import SteppingJob

from yarn_gpu.client import Client, discovery


def main():
    parser = options(__doc__, rounds=5)
    parser.add_argument("--no-hadoop", action="store_true")
    args = parse(parser)
    report = Report("recovery", args)
    with (
        scratch_home() as scratch,
        sandbox(*["--no-hadoop"] * args.no_hadoop),
        Client(discovery.locate().endpoint) as client,
    ):
        job, rounds = SteppingJob(client, submit(scratch)), range(args.rounds)
        for total_s, own_s in (crash_a_rank(job) for _ in rounds):
            report.add("From a rank's crash", "until all ranks step again", total_s)
            report.add("From a rank's crash", "less their own start-up", total_s - own_s)
        # A frozen worker is given up only after `silence_timeout`, 45 s by default.
        losses = {"killed": signal.SIGKILL} | ({} if args.tiny else {"frozen": signal.SIGSTOP})
        for name, number in losses.items():
            noticed_s = [lose_a_worker(job, number) for _ in rounds]
            report.add("Until status shows it", f"a {name} worker", *noticed_s)
    report.finish(*report.samples)


def submit(scratch):
    (folder := scratch / "job").mkdir()
    shutil.copy(Path(__file__).with_name("checkpoint_ranks.py"), folder)
    job = {
        "command": "STARTED=$(date +%s.%N) exec python checkpoint_ranks.py steps 0.05",
        "workers": 2,
        "resources": {"gpus": 1},
        "retries": 100,
        "checkpoint": {"every": "20 steps"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return yarn_gpu("submit", folder / "job.yaml")


def ranks():
    return [p for p in psutil.process_iter() if is_ours(p, "checkpoint_ranks.py")]


def crash_a_rank(job):
    """Returns the time until all ranks step again, and how much of it their own start took."""
    victim = ranks()[0]
    killed_s = time.time()
    victim.kill()
    job.until_next_attempt_saves()
    started_s = max(float(rank.environ()["STARTED"]) for rank in ranks())
    stepped_s = max(job.steps(job.attempt, rank)[0]["time"] for rank in range(2))
    return stepped_s - killed_s, stepped_s - started_s


def lose_a_worker(job, signal_number):
    """Returns the time until the job's status shows the loss."""
    worker = next(p for p in psutil.process_iter() if is_worker(p))
    sent_s = time.time()
    os.kill(worker.pid, signal_number)
    job.until(lambda status: status["state"] != "RUNNING")
    noticed_s = time.time() - sent_s
    job.until_next_attempt_saves()
    return noticed_s


if __name__ == "__main__":
    main()
