"""Measures what one event costs the scheduler's core when the cluster is full and the queue long.

    python benchmarks/event_cost.py [--nodes 1000] [--waiting 1000 10000] [--policy NAME]...

It measures CPU time, without the journal. The seeded workload mixes gang sizes, priorities, users,
queues, time limits, and jobs that can and cannot save. A job is submitted for each that ends.
With --waited 2h, the queue is that old when the measuring begins, so nodes are reserved.
"""

import random
import statistics
import time
from collections import defaultdict, deque

import common

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Group
from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, Job, JobRequest, Outcome, State
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits, Settings
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.core.scheduler import Scheduler

NODE = Resources(8, 96, 768 << 10)
MASTER = Resources(0, 1, 512)
# Workers and the GPUs of each, with how common that is.
GANGS = {(1, 1): 50, (1, 2): 10, (1, 4): 10, (1, 8): 18, (2, 8): 6, (4, 8): 4, (16, 8): 2}
QUEUES = ("a", "b", "c")


class Load:
    def __init__(
        self, policy: str, nodes: int, checkpoint_share: float, elastic_share: float
    ) -> None:
        self.checkpoint_share, self.elastic_share = checkpoint_share, elastic_share
        queues = {name: QueueLimits(guaranteed_gpus=nodes) for name in QUEUES}
        self.core = Scheduler(Settings(master=MASTER, queues=queues), POLICIES[policy]())
        self.names = [f"n{number}" for number in range(nodes)]
        self.gpus = {n: tuple(Gpu(f"{n}/{i}") for i in range(NODE.gpus)) for n in self.names}
        self.chance, self.elastic_chance = random.Random(0), random.Random(1)
        self.now_s = 0.0
        self.submitted = 0
        self.replies: deque[ev.Event] = deque()
        self.costs_ms: dict[str, list[float]] = defaultdict(list)

    def handle(self, event: ev.Event) -> None:
        before_s = time.process_time()
        instructions = self.core.handle(event, self.now_s)
        self.costs_ms[type(event).__name__].append(1000 * (time.process_time() - before_s))
        for order in instructions:
            if isinstance(order, ev.StartApplication):
                name, job = order.allocation, self.core.jobs[order.allocation.job_id]
                nodes = job.allocations[-1].nodes
                self.replies += (
                    ev.MasterClaimed(name, "application", nodes[0]),
                    ev.WorkersGranted(name, tuple(range(job.workers))),
                    ev.GangReady(name, tuple(self.gpus[node] for node in nodes)),
                )
            elif isinstance(order, ev.SaveJob) and order.job.state == State.STOPPING:
                self.replies.append(ended(order.job, order.job.status.stop or EndReason.COMPLETED))

    def settle(self, event: ev.Event) -> None:
        self.handle(event)
        while self.replies:
            self.handle(self.replies.popleft())

    def submit(self) -> None:
        chance = self.chance
        self.submitted += 1
        ((workers, gpus),) = chance.choices(list(GANGS), list(GANGS.values()))
        owner = f"user-{chance.randrange(100)}"
        size = Resources(gpus, 8 * gpus, 65536 * gpus)
        is_elastic = workers > 1 and self.elastic_chance.random() < self.elastic_share
        request = JobRequest(
            (Group(workers, size, min_workers=workers // 2 if is_elastic else None),),
            queue=chance.choice(QUEUES),
            priority=int(chance.random() < 0.05),
            time_limit_s=chance.choice([None, chance.uniform(3600, 86400)]),
            can_save=chance.random() < self.checkpoint_share or is_elastic,
            grow_after_s=300 if is_elastic else None,
        )
        job = Job(str(self.submitted), self.submitted, owner, self.now_s, request)
        self.settle(ev.JobSubmitted(job))

    def poll(self) -> None:
        allocated = self.core.cluster.allocated
        nodes = [
            ev.NodeReport(name, NODE, allocated(name), rack=f"rack-{index // 40}")
            for index, name in enumerate(self.names)
        ]
        self.settle(ev.NodesSeen(tuple(nodes), self.now_s))

    def fill(self, waiting: int) -> None:
        while len(self.core.jobs) - len(self.core.cluster.holdings) < waiting:
            self.submit()


def ended(job: Job, reason: EndReason) -> ev.Event:
    name = ev.AllocationId(job.id, job.allocations[-1].number)
    return ev.AllocationEnded(name, Outcome(reason, "", exits_confirmed=True))


def measure(load: Load, waiting: int, seconds: int, waited_s: float) -> dict[str, list[float]]:
    load.poll()
    load.fill(waiting)
    load.now_s += waited_s
    load.settle(ev.TimePassed())
    load.costs_ms.clear()
    for second in range(seconds):
        load.now_s += 1
        load.settle(ev.TimePassed())
        job, _ = load.chance.choice(list(load.core.placed()))
        load.settle(ended(job, EndReason.COMPLETED))
        load.fill(waiting)
        if second % 2:
            load.poll()
    return load.costs_ms


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--waiting", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--policy", choices=POLICIES, action="append")
    parser.add_argument("--seconds", type=int, default=1000, help="simulated; one job ends in each")
    parser.add_argument("--waited", type=parse_duration_s, default=0, metavar="DURATION")
    parser.add_argument("--checkpoint-share", type=float, default=0.7)
    parser.add_argument("--elastic-share", type=float, default=0, help="of the gangs")
    parser.add_argument("--by-event", action="store_true", help="a row for each kind of event too")
    args = common.parse(parser, nodes=20, waiting=[30], seconds=10)
    report = common.Report("event_cost", args)
    for policy in args.policy or POLICIES:
        for waiting in args.waiting:
            load = Load(policy, args.nodes, args.checkpoint_share, args.elastic_share)
            by_event = measure(load, waiting, args.seconds, args.waited)
            rows = {policy: [cost for costs in by_event.values() for cost in costs]}
            for name, costs in (rows | by_event if args.by_event else rows).items():
                case = f"{name if name == policy else f'{policy}, {name}'}, {waiting:,} waiting"
                report.add("Events", case, len(costs), unit="events")
                report.add("Mean", case, statistics.fmean(costs), unit="ms")
                report.add(
                    "99th percentile", case, sorted(costs)[int(0.99 * len(costs))], unit="ms"
                )
                report.add("Worst", case, max(costs), unit="ms")
            report.save()
    report.finish("Mean", "99th percentile")


if __name__ == "__main__":
    main()
