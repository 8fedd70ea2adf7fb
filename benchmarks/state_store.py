"""Submits a second on PostgreSQL beside SQLite, and a takeover with a long history.

    .venv/bin/python benchmarks/state_store.py [--finished N] [--waiting N] [--submits N]

It starts a PostgreSQL of its own, which waits for the disk at each commit as SQLite does. The two
schedulers take turns at the same submits, from one caller and from many. Their only node is
drained, so that the jobs only queue. Then a history is moved from SQLite to PostgreSQL, and the
active scheduler is ended beside a standby. That is timed until a submit succeeds again.
"""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import grpc
from common import Report, options, parse, scratch_home, yarn_gpu
from harness import free_port, until
from past import long_past, past_job, record
from postgres_harness import PostgresServer
from state_stores import active_store, empty_state

from yarn_gpu.client import Client
from yarn_gpu.protocol.rpc.endpoint import join_endpoints, read_endpoint
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu.v1.api_pb2 import GetJobRequest, SubmitJobRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.core.model.jobs import State

SPEC = JobSpec(command="true", resources=ResourceRequest(gpus=1)).to_proto()
CALLERS = {"One caller": 1, "32 callers": 32}
ENDINGS = {"Takeover after a kill": (signal.SIGKILL, 15), "Planned handover": (signal.SIGTERM, 3)}


def main():
    parser = options(__doc__, rounds=3)
    parser.add_argument("--finished", type=int, default=100_000)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--submits", type=int, default=1000, help="in each round")
    parser.add_argument("--only", choices=("submits", "takeover"))
    parser.add_argument("--lease", default="6s")
    args = parse(parser, finished=200, waiting=20, submits=40, lease="3s")
    report = Report("state_store", args)
    with scratch_home() as scratch, PostgresServer.started(scratch / "postgres") as server:
        if server.sql("SHOW fsync") != "on":
            sys.exit("This PostgreSQL does not wait for the disk, so its figures would flatter it.")
        for name, measure in (("submits", submits), ("takeover", takeover)):
            if args.only in (None, name):
                (folder := scratch / name).mkdir()
                shared = {**empty_state(server.new_database(), folder), "state_lease": args.lease}
                measure(folder, shared, args, report)
    report.finish(*report.samples)


def submits(folder, shared, args, report):
    schedulers = {
        "SQLite": Scheduler(folder, "sqlite"),
        "PostgreSQL": Scheduler(folder, "pg", shared),
    }
    with contextlib.ExitStack() as stack:
        for scheduler in schedulers.values():
            scheduler.write()
            stack.enter_context(scheduler.running())
            asyncio.run(submit_many(scheduler.endpoint(), 20, 4))
        for _ in range(args.rounds):
            for measure, callers in CALLERS.items():
                for name, scheduler in schedulers.items():
                    rate = asyncio.run(submit_many(scheduler.endpoint(), args.submits, callers))
                    report.add(measure, name, rate, unit="submits/s")
    for measure in CALLERS:
        ratio = report.median(measure, "SQLite") / report.median(measure, "PostgreSQL")
        report.target(f"{measure}: SQLite's rate over PostgreSQL's", ratio, at_most=2)


async def submit_many(endpoint, count, callers):
    async def keep_submitting():
        for _ in work:
            request = SubmitJobRequest(spec=SPEC, request_id=uuid.uuid4().hex)
            await stub.SubmitJob(request, metadata=endpoint.metadata, timeout=120)

    async with grpc.aio.insecure_channel(endpoint.address) as channel:
        await channel.channel_ready()
        stub, work, began_s = SchedulerServiceStub(channel), iter(range(count)), time.perf_counter()
        await asyncio.gather(*(keep_submitting() for _ in range(callers)))
        return count / (time.perf_counter() - began_s)


def takeover(folder, shared, args, report):
    active, standby = Scheduler(folder, "first"), Scheduler(folder, "second", shared)
    active.write(long_past(args.finished), waiting_jobs(args.finished + 1, args.waiting))
    began_s = time.perf_counter()
    yarn_gpu("backup", "--move", "--config", active.path, folder / "backup")
    active = Scheduler(folder, "first", shared)
    yarn_gpu("restore", "--config", active.path, folder / "backup")
    report.add("Move to PostgreSQL", "", time.perf_counter() - began_s)
    with contextlib.ExitStack() as stack:
        stack.enter_context(active.running())
        for measure, (number, most_s) in ENDINGS.items():
            stack.enter_context(standby.running())
            endpoint = join_endpoints([active.endpoint(), standby.endpoint()])
            with Client(endpoint) as client:
                client.submit_message(SPEC)
                began_s = time.perf_counter()
                active.process.send_signal(number)
                # Until it has stopped listening, it could still answer.
                until(lambda active=active: not active.answers())
                client.submit_message(SPEC)
                report.add(measure, "", time.perf_counter() - began_s)
            report.target(f"{measure}, s", report.median(measure, ""), at_most=most_s)
            active.process.wait()
            active, standby = standby, active


def waiting_jobs(first, count):
    for number in range(first, first + count):
        job = past_job(number, state=State.PENDING, owner=f"user{number % 50}", end_s=time.time())
        job.allocations, job.attempts = [], []
        yield job


class Scheduler:
    def __init__(self, folder, name, shared=None):
        self.path, self._state = folder / f"{name}.yaml", folder / name
        config = {
            "state_dir": name,
            "job_root": "jobs",
            "backend": "local",
            "simulated_gpus": True,
            "local": {"gpus": 4},
            "listen": f"127.0.0.1:{free_port()}",
            "access": {"max_jobs_per_user": 10**6, "max_calls_per_user": 10**6},
        }
        self.path.write_text(json.dumps(config | (shared or {})))
        self._address = config["listen"]

    def write(self, *histories):
        """Give it a drained node and these jobs, before it starts."""
        with active_store(load_config(self.path)) as store:
            store.journal.save_drain("simulated-1", "The jobs only queue.")
            for jobs in histories:
                record(store.journal, jobs)

    @contextlib.contextmanager
    def running(self):
        (client_file := self._state / "client.yaml").unlink(missing_ok=True)
        command = [Path(sys.executable).with_name("yarn-gpu"), "serve", "--config", self.path]
        with (
            self.path.with_suffix(".log").open("ab") as log,
            subprocess.Popen(command, stderr=log) as self.process,
        ):
            process = self.process
            try:
                until(lambda: client_file.exists() or process.poll() is not None)
                if not client_file.exists():
                    sys.exit(self.path.with_suffix(".log").read_text())
                yield
            finally:
                process.kill()

    def endpoint(self):
        endpoints = read_endpoint(self._state / "client.yaml").each()
        return next(each for each in endpoints if each.address == self._address)

    def answers(self):
        endpoint = self.endpoint()
        with grpc.insecure_channel(endpoint.address) as channel, contextlib.suppress(grpc.RpcError):
            request = GetJobRequest(job_id="1")
            return SchedulerServiceStub(channel).GetJob(
                request, metadata=endpoint.metadata, timeout=1
            )
        return None


if __name__ == "__main__":
    main()
