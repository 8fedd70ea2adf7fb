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

from yarn_gpu.client import Client, discovery
from yarn_gpu.protocol.plain import to_plain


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
        gang, rounds = Gang(scratch, client), range(args.rounds)
        for total_s, own_s in (gang.crash() for _ in rounds):
            report.add("From a rank's crash", "until all ranks step again", total_s)
            report.add("From a rank's crash", "less their own start-up", total_s - own_s)
        # A frozen worker is given up only after `silence_timeout`, 45 s by default.
        losses = {"killed": signal.SIGKILL} | ({} if args.tiny else {"frozen": signal.SIGSTOP})
        for name, number in losses.items():
            report.add(
                "Until status shows it", f"a {name} worker", *(gang.lose(number) for _ in rounds)
            )
    report.finish(*report.samples)


class Gang:
    def __init__(self, scratch, client):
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
        self.client, self.attempt = client, 0
        self.job = yarn_gpu("submit", folder / "job.yaml")
        self.until_saved()

    def until(self, condition):
        for status in map(to_plain, self.client.watch(self.job)):
            if condition(status):
                return status
        raise SystemExit(status["message"])

    def until_saved(self):
        self.attempt += 1
        self.until(lambda status: (status["checkpoint"] or {}).get("attempt") == self.attempt)

    def ranks(self):
        return [p for p in psutil.process_iter() if is_ours(p, "checkpoint_ranks.py")]

    def crash(self):
        victim = self.ranks()[0]
        killed_s = time.time()
        victim.kill()
        self.until_saved()
        started_s = max(float(rank.environ()["STARTED"]) for rank in self.ranks())
        stepped_s = max(map(self.first_step_s, range(2)))
        return stepped_s - killed_s, stepped_s - started_s

    def first_step_s(self, rank):
        batches = self.client.logs(self.job, attempt=self.attempt, rank=rank)
        texts = (line.text for batch in batches for line in batch)
        return json.loads(next(text for text in texts if text.startswith("{")))["time"]

    def lose(self, number):
        worker = next(p for p in psutil.process_iter() if is_worker(p))
        sent_s = time.time()
        os.kill(worker.pid, number)
        self.until(lambda status: status["state"] != "RUNNING")
        noticed_s = time.time() - sent_s
        self.until_saved()
        return noticed_s


if __name__ == "__main__":
    main()
