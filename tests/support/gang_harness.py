"""The master's logic under a fake clock, with workers that report on cue."""

from datetime import timedelta

from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang.generations import Generations
from yarn_gpu.v1 import job_pb2, worker_pb2
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.master_pb2 import AllocationOrder, ClaimAllocationResponse


class GangRig:
    def __init__(self, workers=4, save_every_s=None, roles=(), **task):
        """`roles` has the role of each worker, if the job has any. "ps" is a helper."""
        slots = [{"node": f"n{index}", "ranks": 1, "first_rank": index} for index in range(workers)]
        for slot, role in zip(slots, roles, strict=False):
            slot.update(role=role, helper=role == "ps")
        claim = ClaimAllocationResponse(
            task=Task(slots=slots, **task),
            start_timeout=timedelta(seconds=60),
        )
        self.workers = range(workers)
        self.now_s = self.round = 0
        self.generations = Generations(claim, 0, save_every_s)
        self.reports = {}
        self.published = []
        self.order = AllocationOrder()
        self.handle(ev.FolderClaimed())

    @property
    def gang(self):
        return self.generations.gang

    def handle(self, event):
        instructions = self.generations.handle(event, self.now_s)
        for instruction in instructions:
            if isinstance(instruction, ev.Publish):
                self.published.append(instruction)
        return instructions

    def clean(self, workers=None):
        """They end their ranks, and find nothing in the checkpoint folder."""
        workers = self.workers if workers is None else workers
        self.report(workers, "CLEAN")
        if opened := list(self.orders[0].open_saves):
            self.report(workers, "CLEAN", saves=[{"id": opened[0], "phase": "SAVE_PHASE_DONE"}])
            self.handle(ev.Published(None))

    def report(self, workers, phase, **fields):
        for worker in workers:
            number = worker_pb2.WorkerPhase.Value(f"WORKER_PHASE_{phase}")
            self.reports[worker] = worker_pb2.WorkerReport(
                worker=worker, phase=number, round=self.round, **fields
            )
            self.handle(ev.WorkerReported(self.reports[worker], self.now_s))

    def wait(self, seconds, silent=(), scheduler=True):
        for _ in range(seconds):
            self.now_s += 1
            for worker in self.reports.keys() - set(silent):
                self.handle(ev.WorkerReported(self.reports[worker], self.now_s))
            if scheduler:
                self.handle(ev.LeaseRenewed(self.now_s))
                self.handle(ev.SchedulerOrdered(self.order))
            self.handle(ev.TimePassed())

    def command(self, **fields):
        self.order = AllocationOrder.FromString(self.order.SerializeToString())
        self.order.MergeFrom(AllocationOrder(**fields))
        self.handle(ev.SchedulerOrdered(self.order))

    def start(self, **fields):
        self.report(self.workers, "READY")
        self.order = AllocationOrder()
        self.command(attempt=self.round + 1, workers=[{} for _ in self.gang.report.ready], **fields)
        self.starts = [order.start for order in self.orders]
        self.report(self.workers, "RUNNING")
        return self

    @property
    def orders(self):
        return [self.gang.order_for(worker) for worker in self.workers]

    @property
    def outcome(self):
        return self.gang.report.outcome

    @property
    def reason(self):
        return job_pb2.EndReason.Name(self.outcome.reason).removeprefix("END_REASON_")
