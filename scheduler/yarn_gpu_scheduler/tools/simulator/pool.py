"""Stands in for YARN and the masters during a replay."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from yarn_gpu.spec import Elastic
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Group, Slot
from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, Job, JobRequest, Outcome
from yarn_gpu_scheduler.core.model.policy import Policy
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.model.training import Training
from yarn_gpu_scheduler.core.scheduler import Scheduler

# Traces record only GPUs, so a node has so many CPUs that they never run short.
_PLENTY = 1 << 20
_COMPLETED = Outcome(EndReason.COMPLETED, "", exits_confirmed=True)
_STOPPED = Outcome(EndReason.PREEMPTED, "", exits_confirmed=True)


class ScheduleRow(NamedTuple):
    """One worker of one attempt: where it ran, and for how long."""

    job: str
    attempt: int
    node: str
    gpus: int
    start_s: float
    end_s: float


@dataclass(slots=True)
class Run:
    """What the simulator knows of a job. The core sees only `job`."""

    name: str
    duration_s: float
    stop_cost_s: float
    job: Job
    # A smaller gang's relative speed is its share of the job's workers, to this power.
    scaling: float = 1
    # How long the job would still run at its full size, and what its next start costs before that.
    left_s: float = 0
    restart_s: float = 0
    # How long it has held GPUs.
    placed_s: float = 0
    end_s: float = math.nan
    stops: int = 0
    # These four describe the job's live allocation.
    allocation: ev.AllocationId | None = None
    slots: tuple[Slot, ...] = ()
    held_s: float = 0
    running_s: float | None = None

    @property
    def speed(self) -> float:
        return math.pow(len(self.slots) / self.job.request.workers, self.scaling)


class Pool:
    """A simulated set of nodes with a core of its own.

    It sends the core the events that YARN and the masters would, and follows its instructions.
    """

    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        nodes: Sequence[str],
        gpus_per_node: int,
        launch_delay_s: float,
    ) -> None:
        self._core = Scheduler(settings, policy)
        self._launch_delay_s = launch_delay_s
        total = Resources(gpus_per_node, _PLENTY)
        self._nodes = tuple(ev.NodeReport(name, total) for name in nodes)
        self._gpus = {
            name: tuple(Gpu(f"{name}/{index}", simulated=True) for index in range(gpus_per_node))
            for name in nodes
        }
        self._runs: dict[str, Run] = {}
        self._launches: deque[tuple[float, ev.AllocationId]] = deque()
        self._ends: list[tuple[float, ev.AllocationId]] = []
        self._schedule: list[ScheduleRow] = []
        self._now_s = 0.0

    @staticmethod
    def job(
        number: int,
        submit_s: float,
        gpus: int,
        gpus_per_node: int,
        owner: str,
        *,
        is_elastic: bool = False,
        **fields: Any,
    ) -> Job:
        """Makes the core's job. A large one takes whole nodes, and part of one for the rest."""
        nodes, rest = divmod(gpus, gpus_per_node)
        groups = []
        if nodes:
            min_workers = -(-nodes // 2) if is_elastic else None
            groups.append(Group(nodes, Resources(gpus_per_node), min_workers=min_workers))
        if rest or not nodes:
            groups.append(Group(1, Resources(rest, cpus=0 if rest else 1)))
        request = JobRequest(
            tuple(groups),
            # A simulated job stops at once. Its cost is added to the job's remaining time.
            grace_s=0,
            grow_after_s=Elastic().grow_after_s if is_elastic else None,
            **fields,
        )
        return Job(str(number), number, owner, submit_s, request)

    def replay(self, runs: Sequence[Run]) -> list[ScheduleRow]:
        arrivals = deque(sorted(runs, key=lambda run: run.job.arrival))
        self._now_s = arrivals[0].job.submit_s
        self._handle([ev.NodesSeen(self._nodes, self._now_s)])
        while arrivals or self._runs:
            wake_s = self._core.wake_s
            now_s = self._now_s = min(
                wake_s,
                arrivals[0].job.submit_s if arrivals else math.inf,
                self._launches[0][0] if self._launches else math.inf,
                self._ends[0][0] if self._ends else math.inf,
            )
            assert now_s < math.inf, f"jobs {list(self._runs)} wait on an idle cluster"
            events = self._endings()
            while arrivals and arrivals[0].job.submit_s <= now_s:
                run = arrivals.popleft()
                run.left_s, self._runs[run.job.id] = run.duration_s, run
                events.append(ev.JobSubmitted(run.job))
            if wake_s <= now_s:
                events.append(ev.TimePassed())
            # Gangs become ready last, so a gang that is preempted in the same instant never runs.
            self._handle(events or self._ready_gangs())
        return self._schedule

    def _endings(self) -> list[ev.Event]:
        events: list[ev.Event] = []
        while self._ends and self._ends[0][0] <= self._now_s:
            _, allocation = heapq.heappop(self._ends)
            if run := self._live(allocation):
                run.end_s = self._now_s
                self._record(run)
                del self._runs[allocation.job_id]
                events.append(ev.AllocationEnded(allocation, _COMPLETED))
        return events

    def _ready_gangs(self) -> list[ev.Event]:
        events: list[ev.Event] = []
        while self._launches and self._launches[0][0] <= self._now_s:
            _, allocation = self._launches.popleft()
            if run := self._live(allocation):
                run.running_s = self._now_s
                end_s = self._now_s + (run.restart_s + run.left_s / run.speed)
                heapq.heappush(self._ends, (end_s, allocation))
                visible = tuple(self._gpus[slot.node] for slot in run.slots)
                events.append(ev.GangReady(allocation, visible))
                if run.job.request.is_elastic:
                    # The core counts a restart as twice the save.
                    training = Training(save_s=run.stop_cost_s / 2)
                    events.append(
                        ev.TrainingReported(allocation, training, len(run.job.attempts) + 1)
                    )
        return events

    def _handle(self, events: list[ev.Event]) -> None:
        """Handles the events, and those that follow from them in the same instant."""
        while events:
            instructions, events = self._core.handle_all(events, self._now_s), []
            for order in instructions:
                if isinstance(order, ev.SaveJob):
                    run = self._runs.get(order.job.id)
                    if run and run.allocation and order.job.status.stop:
                        events.append(ev.AllocationEnded(run.allocation, _STOPPED))
                        self._stop(run)
                elif isinstance(order, ev.KillApplication):
                    if run := self._live(order.allocation):
                        self._stop(run)
                elif isinstance(order, ev.StartApplication):
                    run = self._runs[order.allocation.job_id]
                    run.allocation, run.slots = order.allocation, run.job.allocations[-1].slots
                    run.held_s, run.running_s = self._now_s, None
                    self._launches.append((self._now_s + self._launch_delay_s, order.allocation))

    def _stop(self, run: Run) -> None:
        if run.running_s is None and run.held_s == self._now_s:
            run.allocation = None
            return
        self._record(run)
        if run.running_s is not None:
            ran_s = self._now_s - run.running_s
            run.left_s -= max(0, ran_s - run.restart_s) * run.speed
            run.restart_s = max(0, run.restart_s - ran_s)
        run.restart_s += run.stop_cost_s
        run.stops += 1
        if (limit_s := run.job.request.time_limit_s) is not None:
            # The job finished in the trace, so the cost of a stop must not make it time out.
            run.job.request = replace(run.job.request, time_limit_s=limit_s + run.stop_cost_s)

    def _record(self, run: Run) -> None:
        run.allocation = None
        run.placed_s += self._now_s - run.held_s
        self._schedule += [
            ScheduleRow(run.name, run.stops + 1, slot.node, slot.size.gpus, run.held_s, self._now_s)
            for slot in run.slots
        ]

    def _live(self, allocation: ev.AllocationId) -> Run | None:
        run = self._runs.get(allocation.job_id)
        return run if run and run.allocation == allocation else None
