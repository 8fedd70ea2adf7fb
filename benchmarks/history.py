"""What a long history costs: a scheduler with 100,000 finished jobs beside a new one.

    .venv/bin/python benchmarks/history.py [--jobs N] [--rounds N]

The two take turns. In each round one is started, asked, and killed with SIGKILL. Calls go through
the client library, since the command line's own start-up would hide them. The new scheduler has
20 finished jobs, so that both lists are as long. The first round is discarded.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
from common import Report, options, parse, scratch_home
from past import long_past, record

from yarn_gpu.client import Client
from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.api_pb2 import DrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu.v1.usage_pb2 import ListUsageRequest
from yarn_gpu.v1.usage_pb2_grpc import UsageServiceStub
from yarn_gpu_scheduler.state.journal import Journal

CALLS = 15
LISTED = 20
SPEC = JobSpec(command="true", resources=ResourceRequest(gpus=1)).to_proto()


def main():
    parser = options(__doc__, rounds=5)
    parser.add_argument("--jobs", type=int, default=100_000)
    args = parse(parser, jobs=200)
    report = Report("history", args)
    with scratch_home() as scratch:
        new, old = Subject(scratch / "new", LISTED), Subject(scratch / "old", args.jobs)
        for number in range(1 if args.tiny else 0, args.rounds + 1):
            for subject in (new, old):
                subject.measure()
                if number == 0:
                    subject.samples.clear()
        size_mib = (old.state / "journal.db").stat().st_size >> 20
    for contender, subject in (("new", new), (f"{args.jobs:,} jobs", old)):
        for name, values in subject.samples.items():
            measure, _, unit = name.partition(", ")
            report.add(measure.capitalize(), contender, *values, unit=unit)
    report.details["journal_mib"] = size_mib
    report.finish(*report.samples)
    print(f"The journal has {size_mib} MiB.")


class Subject:
    def __init__(self, folder, jobs):
        self.state, self.config = folder / "state", folder / "scheduler.yaml"
        self.state.mkdir(parents=True)
        config = {"state_dir": "state", "backend": "local", "simulated_gpus": True}
        self.config.write_text(json.dumps({**config, "local": {"gpus": 4}}))
        with contextlib.closing(Journal(self.state / "journal.db")) as journal:
            # As many entries as a job that runs once leaves.
            record(journal, long_past(jobs), events=7)
        self.samples = defaultdict(list)

    def measure(self):
        client_file = self.state / "client.yaml"
        client_file.unlink(missing_ok=True)
        command = [Path(sys.executable).with_name("yarn-gpu"), "serve", "--config", self.config]
        started = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as scheduler:
            try:
                while not client_file.exists():
                    if scheduler.poll() is not None:
                        sys.exit(f"The scheduler exited with code {scheduler.returncode}.")
                    time.sleep(0.005)
                with Client(read_endpoint(client_file)) as client:
                    client.get_job("1")
                    self.samples["serves again, s"].append(time.perf_counter() - started)
                    self.ask(client)
                memory = psutil.Process(scheduler.pid).memory_info().rss
                self.samples["memory, MiB"].append(memory / 2**20)
            finally:
                scheduler.kill()

    def ask(self, client):
        def listed(*states):
            return list(itertools.islice(client.list_jobs(states, page_size=LISTED), LISTED))

        def invoke(stub, method, request):
            client.unary(getattr(client.stub(stub), method), request, timeout_s=3600)

        # So that the jobs only queue, and no launch competes for the processor.
        drain = DrainNodeRequest(node="simulated-1", reason="benchmark")
        invoke(SchedulerServiceStub, "DrainNode", drain)
        ended = (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED)
        for _ in range(CALLS):
            client.cancel(self.timed("submit", lambda: client.submit_message(SPEC)).id)
            self.timed("status", lambda: client.get_job("10"))
            self.timed("list", listed)
            self.timed("list by state", lambda: listed(*ended))
        self.timed(
            "usage of 30 days", lambda: invoke(UsageServiceStub, "ListUsage", ListUsageRequest())
        )

    def timed(self, name, call):
        started = time.perf_counter()
        result = call()
        self.samples[f"{name}, ms"].append(1000 * (time.perf_counter() - started))
        return result


if __name__ == "__main__":
    main()
