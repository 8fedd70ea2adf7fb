"""What checkpointing costs, and what it saves.

    .venv/bin/python benchmarks/checkpoints.py [--rounds N] [--gigabytes N] [--no-hadoop]

Runs on a sandbox of its own: on YARN with checkpoints on HDFS, or with --no-hadoop on a local path.
"""

import contextlib
import json
import random
import shutil
import time
from pathlib import Path

import psutil
from common import Report, is_worker, options, parse, sandbox, scratch_home, yarn_gpu
from stepping_job import printed, status_when

from yarn_gpu.client import Client, discovery

STEP_S = 0.05
EVERY_STEPS = 100


def main():
    parser = options(__doc__, rounds=7)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--no-hadoop", action="store_true")
    args = parse(parser, gigabytes=0.01)
    report = Report("checkpoints", args)
    with (
        scratch_home() as scratch,
        sandbox(*["--no-hadoop"] * args.no_hadoop),
        Client(discovery.locate().endpoint) as client,
    ):
        bench = Bench(scratch, client, report)
        bench.step_done(1000 if args.tiny else 100_000)
        bench.stops(args.rounds, 10 if args.tiny else EVERY_STEPS)
        bench.memory(args.gigabytes)
    report.finish("A stop", "Steps lost", "Worker's peak memory")


class Bench:
    def __init__(self, scratch, client, report):
        self.client, self.report = client, report
        self.folder = scratch / "job"
        self.gate = scratch / "gate"
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("checkpoint_ranks.py"), self.folder)

    def submit(self, *words, **keys):
        job = {"command": ["python", "checkpoint_ranks.py", *map(str, words)], **keys}
        (self.folder / "job.yaml").write_text(json.dumps(job))
        return yarn_gpu("submit", self.folder / "job.yaml")

    def until(self, job, state):
        return status_when(self.client, job, lambda status: status["state"] == state)

    def step_done(self, calls):
        job = self.submit("step_done", calls, checkpoint={})
        self.until(job, "SUCCEEDED")
        calls_us = [1e6 * line["call_s"] for line in printed(self.client, job)]
        self.report.add("One call", "step_done", *calls_us, unit="us")

    def stops(self, rounds, every):
        """Each round suspends a gang of 2 workers at a random moment."""
        policy = {"every": f"{every} steps"}
        job = self.submit("steps", STEP_S, workers=2, resources={"gpus": 4}, checkpoint=policy)
        moments = random.Random(0)
        totals, saves, overheads, lost, lost_if_cut = [], [], [], [], []
        for attempt in range(1, rounds + 1):
            self.until(job, "RUNNING")
            while not printed(self.client, job, attempt=attempt):
                time.sleep(0.1)
            time.sleep(moments.uniform(0, every * STEP_S))
            # Just before, so that it is what a kill at this moment would have left.
            stored = self.client.get_job(job).checkpoint.step
            asked_s = time.time()
            self.client.suspend(job)
            status = self.until(job, "SUSPENDED")
            totals.append(time.time() - asked_s)
            lines = printed(self.client, job, attempt=attempt, rank=0)
            saved = status["checkpoint"]["step"]
            at_boundary_s = next(line["time"] for line in lines if line["step"] == saved)
            in_progress_s = min(line["time"] for line in lines if line["time"] > asked_s) - asked_s
            saves.append(asked_s + status["save_time"] - at_boundary_s)
            overheads.append(totals[-1] - in_progress_s - saves[-1])
            lost.append(lines[-1]["step"] - saved)
            lost_if_cut.append(sum(x["time"] < asked_s and x["step"] > stored for x in lines))
            if attempt < rounds:
                self.client.resume(job)
        add = self.report.add
        add("A stop", "from the request until the GPUs are free", *totals)
        add("A stop", "the save, until it is published", *saves)
        add("A stop", "beyond that and the step in progress", *overheads)
        add("Steps lost", "to a stop", *lost, unit="steps")
        add("Steps lost", f"to a kill, saving every {every}", *lost_if_cut, unit="steps")

    def memory(self, gigabytes):
        job = self.submit("big", gigabytes, checkpoint={}, env={"GATE": str(self.gate)})
        for verb in ("upload", "download"):
            peak_bytes = self.peak_of_worker()
            self.until(job, "SUCCEEDED")
            case = f"{gigabytes:g} GB {verb}"
            self.report.add("Worker's peak memory", case, peak_bytes / 1e6, unit="MB")
            if verb == "upload":
                self.gate.unlink()
                self.client.resume(job)
        assert printed(self.client, job) == [{"restored_bytes": int(gigabytes * 1e9)}]

    def peak_of_worker(self):
        """The kernel's own high-water mark, read until the worker has gone."""
        peak_kib, worker = 0, None
        while worker is None:
            time.sleep(0.02)
            worker = next((p for p in psutil.process_iter() if is_worker(p)), None)
        self.gate.touch()
        with contextlib.suppress(OSError, IndexError):
            while True:
                status = Path(f"/proc/{worker.pid}/status").read_text()
                peak_kib = int(status.partition("VmHWM:")[2].split()[0])
                time.sleep(0.05)
        return peak_kib * 1024


if __name__ == "__main__":
    main()
