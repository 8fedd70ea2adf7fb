"""Takes the active scheduler away under a stream of submits, and times the standby's takeover.

    .venv/bin/python benchmarks/failover.py [--kills 20] [--others 2] [--no-hadoop]

Two schedulers share a PostgreSQL. The active one is killed and its state folder deleted, frozen and
woken, cut off from the database only, or stopped for a handover; or PostgreSQL is restarted.
Meanwhile two jobs train and save, short jobs come and go, and a client follows a log.
"""

import contextlib
import itertools
import json
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import common
import grpc
from harness import ENDED, until
from postgres_harness import PostgresServer
from standby_harness import SchedulerPair

from yarn_gpu.base.threads import start_thread
from yarn_gpu.protocol.rpc.endpoint import open_channel
from yarn_gpu.spec import JobSpec
from yarn_gpu.v1 import api_pb2
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub

MEASURE = "Until it serves"
SUBMIT_EVERY_S = 0.3
SUBMITS_BETWEEN_FAULTS = 8
SIZE = {"gpus": 1, "cpus": 1, "memory": "1GiB"}


def main():
    parser = common.options(__doc__, sandbox=True)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--others", type=int, default=2, help="how many of each other fault")
    parser.add_argument("--lease", help="state_lease, if not the default")
    parser.add_argument("--no-hadoop", action="store_true", help="use the local backend")
    args = common.parse(parser, kills=1, others=1, lease="4s")
    if args.kills < 0 or args.others < 0 or not args.kills + args.others:
        parser.error("--kills and --others must give at least one fault")
    report = common.Report("failover", args)
    with schedulers(args) as pair, Workload(pair, long_jobs=1 if args.tiny else 2) as workload:
        # On YARN a start outlasts the lease, so it can overlap the takeover and shorten the run.
        faults = Faults(pair, workload, restart_at_once=not args.no_hadoop)
        others = [faults.freeze, faults.cut_off, faults.restart_database, faults.hand_over]
        plan = itertools.zip_longest([faults.kill] * args.kills, others * args.others)
        for fault in filter(None, itertools.chain(*plan)):
            workload.let_work(submits=1 if args.tiny else SUBMITS_BETWEEN_FAULTS)
            waited_s = faults.cause(fault)
            report.add(MEASURE, fault.__doc__, waited_s)
            print(f"{waited_s:5.1f} s  {fault.__doc__}", file=sys.stderr)
        problems = faults.problems + workload.audit()
        report.details |= workload.summary() | {"problems": problems}
        for name, waits_s in report.samples[MEASURE].items():
            report.target(f"Longest, {name}", max(waits_s), at_most=3 if "handover" in name else 15)
        report.finish(MEASURE)
        if problems:
            sys.exit("\n".join([pair.logs(), *problems]))
        print(*(f"{name}: {count}" for name, count in workload.summary().items()), sep="\n")
        print("No job was lost, doubled or restarted, and only active schedulers acknowledged.")


@contextlib.contextmanager
def schedulers(args):
    """A pair with an identity of its own. The sandbox's own scheduler stays idle."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yarn-gpu-")))
        keys = {"state_lease": args.lease} if args.lease else {}
        if not args.no_hadoop:
            yarn = stack.enter_context(common.hadoop_sandbox(args))
            theirs = json.loads((yarn.layout.root / "scheduler.yaml").read_text())
            job_root = f"{theirs['job_root']}-failover"
            keys |= {"backend": "yarn", "job_root": job_root, "env": yarn.hadoop_env}
        postgres = stack.enter_context(PostgresServer.started(scratch / "postgres"))
        yield stack.enter_context(SchedulerPair(scratch / "home", postgres, **keys)).start()


class Workload:
    """Submits jobs all the time through one client, and remembers what was acknowledged."""

    def __init__(self, pair, long_jobs):
        self.pair, self.client, self._long_jobs = pair, pair.client, long_jobs
        self._gate, self._witness = pair.home / "gate", pair.home / "witness"
        self._numbers, self._stopped = itertools.count(1), threading.Event()
        # The id of each acknowledged job, by its name.
        self.acknowledged = {}
        self.long, self.short, self.waiting, self.sampled = [], [], [], []

    def __enter__(self):
        script = {"rank.py": (common.HERE / "failover_rank.py").read_text()}
        for _ in range(self._long_jobs):
            command = ["python", "rank.py", str(self._gate)]
            self.long.append(self._submit(command, script, checkpoint={"every": "15 steps"}))
        self._follower = start_thread(
            lambda: [line.text for line in self.client.lines(self.long[0], follow=True)]
        )
        for job in self.long:
            self.pair.until_printed(job, "step")
        self._streams = [start_thread(self._keep_queueing), start_thread(self._keep_running)]
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._gate.touch()

    def let_work(self, submits):
        """Without this, one takeover could follow another before anything had happened."""
        wanted = len(self.waiting) + submits
        until(lambda: len(self.waiting) >= wanted or self._streams[0].done())

    def queue_one(self):
        """Submit a job that waits for the long ones, and return once that is acknowledged."""
        self.waiting.append(self._submit_short(after={"succeeded": self.long}))

    def _keep_queueing(self):
        while not self._stopped.wait(SUBMIT_EVERY_S):
            self.queue_one()

    def _keep_running(self):
        """One short job after another, so that faults fall into launches and ends."""
        while not self._stopped.is_set():
            self.short.append(self._submit_short())
            self.client.wait(self.short[-1])

    def _submit_short(self, **keys):
        """Each has a snapshot of its own, and writes that snapshot's text once for each run."""
        name = f"job-{next(self._numbers)}"
        return self._submit(f"cat name >> {self._witness}", {"name": f"{name}\n"}, name, **keys)

    def _submit(self, command, files, name=None, **keys):
        name = name or f"job-{next(self._numbers)}"
        file = self.pair.job_file(command, files, name=name, resources=SIZE, retries=0, **keys)
        self.acknowledged[name] = job = self.client.submit(file).id
        return job

    def audit(self):
        self._stopped.set()
        for stream in self._streams:
            stream.result(300)
        # The jobs that were acknowledged just before the first and the last kill also run.
        sampled = {*self.sampled[:1], *self.sampled[-1:]}
        for job in {*self.waiting} - sampled:
            self.client.cancel(job)
        for job in self.long:
            before = self.pair.status(job)["checkpoint"]
            self.pair.until(job, lambda now, before=before: now["checkpoint"] != before)
        self._gate.touch()
        problems = []
        for job in (*self.long, *self.short, *sampled):
            status = self.pair.until(job, lambda status: status["state"] in ENDED, 300)
            if (status["state"], len(status["attempts"])) != ("SUCCEEDED", 1):
                problems.append(f"Job {job} did not succeed in one attempt: {status}")
        listed = Counter((job.spec.name, job.id) for job in self.client.list_jobs())
        known = Counter(self.acknowledged.items())
        problems += [f"Job {job} was lost." for job in known - listed]
        problems += [f"Job {job} was doubled or never acknowledged." for job in listed - known]
        ran = sorted(self._witness.read_text().split())
        due = sorted(n for n, job in self.acknowledged.items() if job in {*self.short, *sampled})
        if ran != due:
            problems.append(f"These jobs ran: {ran}. These should have, once each: {due}.")
        followed = [line for line in self._follower.result(300) if line.startswith("step")]
        stored = [line for line in self.pair.lines(self.long[0]) if line.startswith("step")]
        if not followed == stored == [f"step {number + 1}" for number in range(len(stored))]:
            problems.append(f"The followed log has lost or repeated lines: {followed}")
        return problems

    def summary(self):
        return {"acknowledged": len(self.acknowledged), "short_jobs_run": len(self.short)}


class Faults:
    """Each fault returns the seconds until a new submit is acknowledged. Its docstring names it."""

    def __init__(self, pair, workload, restart_at_once):
        self.pair, self.workload, self._restart_at_once = pair, workload, restart_at_once
        self.problems, self.caused = [], []

    def cause(self, fault):
        for scheduler in self.pair.schedulers:
            if scheduler.process.poll() is not None:
                scheduler.start()
        active, _ = self.pair.settled()
        self.workload.queue_one()
        waited_s = fault(active)
        self.caused.append(fault)
        return waited_s

    def kill(self, active):
        """killed, with its state folder"""
        self.workload.sampled.append(self.workload.waiting[-1])
        since_s = time.monotonic()
        active.lose_host()
        if self._restart_at_once:
            active.start()
        return self._until_served(since_s)

    def hand_over(self, active):
        """planned handover"""
        since_s = time.monotonic()
        active.process.terminate()
        # Until it has closed its port, it might acknowledge the submit itself.
        until(lambda: active.process.poll() is not None or not self._answers(active))
        waited_s = self._until_served(since_s)
        if code := active.process.wait(60):
            self.problems.append(f"A scheduler that handed over exited with {code}.")
        return waited_s

    def freeze(self, active):
        """frozen"""
        with self._stub(active) as stub:
            self._list_nodes(stub).result()
            since_s = time.monotonic()
            active.process.send_signal(signal.SIGSTOP)
            waited_s = self._until_served(since_s)
            calls = [self._submit_to(stub), self._list_nodes(stub)]
            # The calls must be waiting in its socket when it wakes.
            time.sleep(0.2)
            active.process.send_signal(signal.SIGCONT)
            self._expect_refusals(calls, "that was woken")
        return waited_s

    def cut_off(self, active):
        """cut off from the database"""
        with self._stub(active) as stub:
            since_s = time.monotonic()
            active.relay.stall()
            call = self._submit_to(stub)
            waited_s = self._until_served(since_s)
            active.relay.resume()
            self._expect_refusals([call], "that was cut off")
        return waited_s

    def restart_database(self, active):
        """PostgreSQL restarted"""
        with self._stub(active) as stub:
            since_s = time.monotonic()
            self.pair.postgres.stop(crash=self.restart_database in self.caused)
            self._expect_refusals([self._submit_to(stub)], "without a database")
        self.pair.postgres.start()
        return self._until_served(since_s)

    def _until_served(self, since_s):
        self.workload.queue_one()
        return time.monotonic() - since_s

    @contextlib.contextmanager
    def _stub(self, scheduler):
        """A connection to this one scheduler, with none of the client's retries."""
        with open_channel(replace(self.pair.endpoint, address=scheduler.address)) as channel:
            yield SchedulerServiceStub(channel)

    def _answers(self, scheduler):
        with self._stub(scheduler) as stub:
            return self._list_nodes(stub).exception() is None

    def _list_nodes(self, stub):
        return self._call(stub.ListNodes, api_pb2.ListNodesRequest())

    def _submit_to(self, stub):
        spec = JobSpec(command="true", name="refused").to_proto()
        return self._call(stub.SubmitJob, api_pb2.SubmitJobRequest(spec=spec))

    def _call(self, method, request):
        return method.future(request, metadata=self.pair.endpoint.metadata, timeout=120)

    def _expect_refusals(self, calls, which):
        for call in calls:
            if call.code() != grpc.StatusCode.UNAVAILABLE:
                self.problems.append(f"A scheduler {which} answered {call.code().name}.")


if __name__ == "__main__":
    main()
