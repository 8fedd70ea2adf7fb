"""The core under a fake clock, with its promises checked after every event."""

import dataclasses
from collections import Counter

import msgspec

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model import messages
from yarn_gpu_scheduler.core.model.gangs import Group
from yarn_gpu_scheduler.core.model.jobs import (
    EndReason,
    Gpu,
    Job,
    JobRequest,
    JobStatus,
    Outcome,
    State,
)
from yarn_gpu_scheduler.core.model.node_health import NodeHealth
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.state.journal_records import decode_job, encode_job

NODE = Resources(4, 16, 32768)


def new_job(id, number, owner, submit_s, **fields):
    """Each of `fields` goes to the job's one group, its request, its status, or the job itself."""
    if "groups" not in fields:
        names = [f.name for f in dataclasses.fields(Group) if f.name in fields]
        fields["groups"] = (Group(**{name: fields.pop(name) for name in names}),)
    request, status = (
        part(**{f.name: fields.pop(f.name) for f in dataclasses.fields(part) if f.name in fields})
        for part in (JobRequest, JobStatus)
    )
    return Job(id, number, owner, submit_s, request, status, **fields)


class Rig:
    def __init__(
        self, nodes=2, node=NODE, policy="gpu-fifo", facts=None, reserve_after=None, **settings
    ):
        """`facts` has, by node, more fields of its report."""
        self.policy, self.facts = policy, facts or {}
        self.reserve_after = reserve_after
        self.core = Scheduler(Settings(**settings), self._new_policy())
        self.now_s = 0.0
        self.jobs = []
        # What the journal would hold of the nodes.
        self.drains, self.health = {}, {}
        self.totals = {f"n{number + 1}": node for number in range(nodes)}
        self.see()

    def _new_policy(self):
        policy = POLICIES[self.policy]()
        if self.reserve_after is not None:
            policy.reserve_after = self.reserve_after
        return policy

    def handle(self, event):
        instructions = self.core.handle(event, self.now_s)
        for order in instructions:
            if isinstance(order, ev.SaveDrain):
                self.drains[order.node] = order.reason
            elif isinstance(order, ev.SaveHealth):
                self.health[order.node] = order.health and msgspec.json.encode(order.health)
        owners = Counter(
            gpu.uuid
            for job in self.jobs
            if job.attempt
            for gpus in job.attempt.gpus
            for gpu in gpus
        )
        assert all(count == 1 for count in owners.values()), f"a GPU has two owners after {event}"
        for name, total in self.totals.items():
            assert self.core.cluster.allocated(name).gpus <= total.gpus, f"{name} is overbooked"
        for job in self.jobs:
            # As the service does when a job is read.
            job.status.reason, job.status.message = self.core.waiting_reason(job)
            if job.allocation and not job.request.is_elastic:
                assert job.workers in job.worker_counts
            assert job.state != State.PENDING or job.reason, f"{job.id} waits with no reason"
        return instructions

    def see(self, **used):
        nodes = [
            ev.NodeReport(name, total, used.get(name, Resources()), **self.facts.get(name, {}))
            for name, total in self.totals.items()
        ]
        return self.handle(ev.NodesSeen(tuple(nodes), self.now_s))

    def wait(self, seconds):
        self.now_s += seconds
        return self.handle(ev.TimePassed())

    def restart(self):
        """Make a new core from the jobs' stored records. The decoded copies replace `jobs`."""
        self.jobs = [decode_job(encode_job(job), "journal.db") for job in self.jobs]
        unfinished = [job for job in self.jobs if not job.state.ended]
        drains = {node: reason for node, reason in self.drains.items() if reason}
        health = {n: msgspec.json.decode(r, type=NodeHealth) for n, r in self.health.items() if r}
        policy = self._new_policy()
        self.core = Scheduler(self.core.settings, policy, unfinished, (), drains, health)
        self.see()

    def job(self, gpus, workers=1, cpus=1, memory_mib=1024, owner="user", **fields):
        number = len(self.jobs) + 1
        if "groups" not in fields:
            fields.update(workers=workers, size=Resources(gpus, cpus, memory_mib))
        return new_job(f"{number}-job", number, owner, self.now_s, **fields)

    def submit(self, gpus, **fields):
        job = self.job(gpus, **fields)
        self.jobs.append(job)
        self.handle(ev.JobSubmitted(job))
        return job

    def name(self, job):
        return ev.AllocationId(job.id, job.allocations[-1].number)

    def claim(self, job, node=None):
        name = self.name(job)
        self.handle(ev.MasterClaimed(name, f"app-{name}", node or job.allocation.nodes[0]))

    def start(self, job, **models):
        self.claim(job)
        self.handle(ev.WorkersGranted(self.name(job), tuple(range(job.workers))))
        visible = tuple(
            tuple(
                Gpu(f"{node}/{index}", models.get(node, ""))
                for index in range(self.totals[node].gpus)
            )
            for node in job.allocation.nodes
        )
        self.handle(ev.GangReady(self.name(job), visible))
        return job

    def run(self, gpus, **fields):
        return self.start(self.submit(gpus, **fields))

    def end(self, job, reason=EndReason.COMPLETED, confirmed=True):
        outcome = Outcome(reason, f"{reason}.", exits_confirmed=confirmed)
        return self.handle(ev.AllocationEnded(self.name(job), outcome))

    def stopping(self):
        return [job for job in self.jobs if job.state == State.STOPPING]

    def let_stop(self):
        """Every job that was asked to stop saves and exits."""
        for job in self.stopping():
            self.end(job, job.status.stop)

    def warnings(self, job):
        return messages.warnings(job, job.workers, self.core.settings)

    def why(self, job):
        return self.core.explain(job, self.now_s)
