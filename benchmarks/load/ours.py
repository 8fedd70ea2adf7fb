"""A scheduler process before a simulated cluster, and its users."""

import asyncio
import contextlib
import http.client
import itertools
import json
import os
import random
import sqlite3
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import grpc

from load.processes import running, until
from yarn_gpu.bundles import snapshot
from yarn_gpu.client import Client
from yarn_gpu.protocol.rpc import endpoint
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu.v1 import api_pb2, token_pb2, token_pb2_grpc
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu_scheduler.state.certificates import new_key_pair

USERS = 20
PROGRAM = Path(sys.executable).with_name("yarn-gpu")
_BENCHMARKS = Path(__file__).resolve().parents[1]


def spec(workers=1, gpus=1, **keys):
    resources = ResourceRequest(gpus=gpus)
    return JobSpec(command="python train.py", workers=workers, resources=resources, **keys)


class Ours:
    def __init__(self, folder, scheduler, manager):
        self.folder, self.scheduler, self._manager = folder, scheduler, manager
        # Each job that was acknowledged, with its user.
        self.jobs = []
        operator = endpoint.read_endpoint(folder / "state/client.yaml")
        with endpoint.open_channel(operator) as channel:
            create = token_pb2_grpc.TokenServiceStub(channel).CreateToken
            requests = (token_pb2.CreateTokenRequest(user=f"user-{n}") for n in range(USERS))
            tokens = [create(request, metadata=operator.metadata).secret for request in requests]
        self._users = [replace(operator, token=token) for token in tokens]
        self.job_file = folder / "work/job.yaml"
        self.job_file.parent.mkdir()
        self.job_file.write_text("command: python train.py\nresources: {gpus: 1}\n")
        self.job_file.with_name("train.py").write_text("print('training')\n")
        with tempfile.TemporaryFile() as archive:
            snapshot.pack(self.job_file.parent, archive)
            for user in self._users:
                with Client(user) as client:
                    self._snapshot_id = client.upload_snapshot(archive)
        (folder / "home").mkdir()
        endpoint.write_endpoint(folder / "home/client.yaml", self._users[0])
        self.env = {**os.environ, "YARN_GPU_HOME": f"{folder}/home"}

    def control(self, **changes):
        with contextlib.closing(http.client.HTTPConnection(self._manager, timeout=60)) as manager:
            manager.request("POST", "/control", json.dumps(changes))
            return json.load(manager.getresponse())

    def _running(self):
        if self.scheduler.poll() is not None:
            sys.exit("The scheduler has exited.")
        return self.control()

    def start_jobs(self, job, count, at_once=40):
        for started in range(0, count, at_once):
            wanted = self.control() + (more := min(at_once, count - started))
            self.submit([job], more, clients=min(more, USERS))
            until(lambda wanted=wanted: self._running() >= wanted, "masters to start")

    @contextlib.asynccontextmanager
    async def _connections(self, count):
        credentials, options = endpoint._settings(self._users[0])
        options.append(("grpc.use_local_subchannel_pool", 1))
        async with contextlib.AsyncExitStack() as stack:
            channels = []
            for _ in range(count):
                channel = grpc.aio.secure_channel(self._users[0].address, credentials, options)
                await (await stack.enter_async_context(channel)).channel_ready()
                channels.append(channel)
            yield channels

    def submit(self, specs, count, clients):
        """Seconds for `count` submits. Each client waits for one answer before it asks again."""
        messages = itertools.islice(itertools.cycle([each.to_proto() for each in specs]), count)
        work = enumerate(messages)

        async def keep_submitting(channel):
            stub = SchedulerServiceStub(channel)
            for number, message in work:
                user = self._users[number % USERS]
                request = api_pb2.SubmitJobRequest(
                    spec=message, snapshot_id=self._snapshot_id, request_id=uuid.uuid4().hex
                )
                # No two jobs are the same, so that nothing can be remembered between them.
                request.spec.params["seed"] = str(len(self.jobs) + number)
                reply = await stub.SubmitJob(request, metadata=user.metadata, timeout=120)
                self.jobs.append((reply.job.id, user))

        return asyncio.run(self._timed(keep_submitting, clients))

    def health_checks(self, count, clients):
        """Seconds for as many calls that do nothing but pass TLS, gRPC and the guard."""
        work, metadata = iter(range(count)), self._users[0].metadata

        async def keep_checking(channel):
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            for _ in work:
                await check(b"", metadata=metadata, timeout=120)

        return asyncio.run(self._timed(keep_checking, clients))

    async def _timed(self, keep_calling, clients):
        async with self._connections(clients) as channels:
            start_s = time.perf_counter()
            await asyncio.gather(*map(keep_calling, channels))
            return time.perf_counter() - start_s

    def status_latencies_s(self, seconds, a_second):
        """Calls come at random times and wait for no other, so a pause counts for all it delays."""

        async def ask(stub):
            job_id, user = random.choice(self.jobs)
            start_s = time.perf_counter()
            await stub.GetJob(api_pb2.GetJobRequest(job_id=job_id), metadata=user.metadata)
            return time.perf_counter() - start_s

        async def ask_all():
            async with self._connections(8) as channels:
                stubs = map(SchedulerServiceStub, channels)
                calls, start_s = [], time.monotonic()
                times_s = sorted(random.uniform(0, seconds) for _ in range(int(seconds * a_second)))
                for at_s, stub in zip(times_s, itertools.cycle(stubs)):
                    await asyncio.sleep(start_s + at_s - time.monotonic())
                    calls.append(asyncio.create_task(ask(stub)))
                return await asyncio.gather(*calls)

        return asyncio.run(ask_all())

    def jobs_of_first_user(self):
        """The one that `env` stands for."""
        return [job_id for job_id, user in self.jobs if user is self._users[0]]

    def count(self, state):
        with contextlib.closing(sqlite3.connect(self.folder / "state/journal.db")) as db:
            return db.execute("SELECT count(*) FROM jobs WHERE state = ?", (state,)).fetchone()[0]

    def kill_and_check(self):
        """Every job that was acknowledged is in the journal, and none came to harm."""
        self.scheduler.kill()
        self.scheduler.wait()
        with contextlib.closing(sqlite3.connect(self.folder / "state/journal.db")) as db:
            kept = {job_id for (job_id,) in db.execute("SELECT id FROM jobs")}
            query = "SELECT DISTINCT reason FROM history WHERE state IN ('STOPPING', 'FAILED')"
            harms = {reason for (reason,) in db.execute(query)} - {"PREEMPTED"}
        if lost := {job_id for job_id, _ in self.jobs} - kept:
            sys.exit(f"{len(lost)} acknowledged jobs are not in the journal.")
        if harms or "Traceback" in (self.folder / "scheduler.log").read_text():
            sys.exit(f"The scheduler did not bear the load: {harms or 'see its log'}.")


@contextlib.contextmanager
def started(folder, nodes):
    folder.mkdir()
    keys = new_key_pair()
    (folder / "certificate.pem").write_text(keys.certificate)
    (folder / "key.pem").write_text(keys.key)
    config = {
        "state_dir": "state",
        "job_root": "jobs",
        "access": {"trust_all_users": True},
        "listen": "127.0.0.1:0",
        "tls": {"certificate_file": "certificate.pem", "key_file": "key.pem"},
    }
    (folder / "scheduler.yaml").write_text(json.dumps(config))

    def module(name, *args):
        command = [sys.executable, "-m", f"load.{name}", *map(str, args)]
        return running(command, folder / f"{name}.log", os.environ, _BENCHMARKS)

    def wait_for(path, process):
        until(lambda: path.exists() or process.poll() is not None, path.name)
        if not path.exists():
            sys.exit(f"{process.args[2]} did not start.")
        return path.read_text()

    with module("cluster", nodes, folder / "manager") as cluster:
        manager = wait_for(folder / "manager", cluster)
        with module("scheduler", folder / "scheduler.yaml", manager) as scheduler:
            wait_for(folder / "state/client.yaml", scheduler)
            yield (ours := Ours(folder, scheduler, manager))
            ours.kill_and_check()
