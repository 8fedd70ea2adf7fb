"""The state machine of all unfinished jobs."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.health import Health
from yarn_gpu_scheduler.core.cluster.nodes import Node
from yarn_gpu_scheduler.core.cluster.sizing import size_gang
from yarn_gpu_scheduler.core.explain.estimates import estimate
from yarn_gpu_scheduler.core.explain.reasons import Reasons
from yarn_gpu_scheduler.core.lifecycle.changes import Changes
from yarn_gpu_scheduler.core.lifecycle.lifecycle import Lifecycle
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.guesses import Guesses
from yarn_gpu_scheduler.core.model.holds import RESTORED, hold_on
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, State
from yarn_gpu_scheduler.core.model.messages import current_cause
from yarn_gpu_scheduler.core.model.node_health import NodeHealth, Window
from yarn_gpu_scheduler.core.model.policy import Policy
from yarn_gpu_scheduler.core.model.queries import SizeRequest, Wait, Why
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import UNLIMITED, Settings
from yarn_gpu_scheduler.core.model.stops import deadline_s
from yarn_gpu_scheduler.core.planning import extensions, slices, upcoming
from yarn_gpu_scheduler.core.planning.gates import Gates
from yarn_gpu_scheduler.core.planning.planner import Planner
from yarn_gpu_scheduler.core.planning.timers import Timers
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry
from yarn_gpu_scheduler.core.policies import retry_policy

# The types that `Scheduler` hands out are exported too, for its callers' annotations.
__all__ = ["Node", "QueueEntry", "Scheduler"]


class Scheduler:
    """Takes events, changes the unfinished jobs, and returns the instructions that follow.

    It does no I/O and reads no clock, so the service, the simulator and the tests share it. For
    each event, the lifecycle first updates the jobs. Then the planner makes plans, and the
    lifecycle applies each one. This class passes the plans and the changed jobs between the two.
    """

    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        jobs: Iterable[Job] = (),
        finished: Iterable[Job] = (),
        drains: Mapping[str, str] | None = None,
        health: Mapping[str, NodeHealth] | None = None,
    ) -> None:
        """After a restart, `jobs` are the unfinished jobs. Run times are learnt from `finished`."""
        # A job is removed from here when it ends.
        self.jobs = {job.id: job for job in sorted(jobs, key=lambda job: job.arrival)}
        # Why the state of the cluster lets no job start, or "" if jobs can start.
        self.paused_reason = "The scheduler has not yet seen the cluster."
        # Why no job may start after a restore, or "" if jobs may start.
        self.restore_hold = ""
        self._guesses = Guesses()
        for job in sorted(finished, key=lambda job: job.status.end_s or 0):
            policy.learn(job)
            self._guesses.learn(job)
        self._assemble(settings, policy, Health(drains or {}, health or {}))

    def _assemble(self, settings: Settings, policy: Policy, health: Health) -> None:
        self.settings = settings
        self.cluster = Cluster(settings, health)
        self._planner = Planner(self.cluster, policy, self._guesses)
        self._changes = Changes()
        self._lifecycle = Lifecycle(self.cluster, self._changes)
        self._reasons = Reasons(self._planner)
        self._deadlines = Timers()
        # When each running job has to save, to be off a node before that is drained.
        self._moves = Timers()
        self._windows_changed = False
        # Sizing visits every node, and most jobs ask for what another has just asked for.
        self._size = functools.lru_cache(1024)(self._work_out_size)
        self.gates = Gates(self.jobs, self._save, take_turns=not policy.strict)
        for job in self.jobs.values():
            # The time is unknown until the next event, which computes every sort key again.
            self._lifecycle.now_s = job.allocation.start_s if job.allocation else job.arrival[0]
            self._track(job)
            if job.attempt:
                self._lifecycle.device_ledger.own(job.attempt)
            self._planner.timers.set(job.id, job.submit_s)

    def handle(self, event: ev.Event, now_s: float) -> list[ev.Instruction]:
        if isinstance(event, ev.QueuesChanged):
            self._change_queues(event, now_s)
        return self.handle_all((event,), now_s)

    def _change_queues(self, event: ev.QueuesChanged, now_s: float) -> None:
        """Rebuilds all indexes for the new queues, and keeps what is known of the cluster."""
        old, settings = self.cluster, replace(self.settings, queues=dict(event.queues))
        self._assemble(settings, self._planner.policy, old.health)
        self.cluster.nodes.share_findings_of(old.nodes)
        self.cluster.quotas.yarn_ceilings = old.quotas.yarn_ceilings
        self.cluster.confirmed_usage.confirm(now_s)
        old.health.changed = True

    def handle_all(self, events: Iterable[ev.Event], now_s: float) -> list[ev.Instruction]:
        """Handles events of the same instant, and plans once after the last of them."""
        lifecycle, health = self._lifecycle, self.cluster.health
        lifecycle.now_s = now_s
        for event in events:
            self._apply(event, now_s)
            self._track_changes()
        for name in health.maintenance.due(now_s):
            self._drain(name, health.maintenance.windows[name].reason)
        self._track_changes()
        if self._windows_changed:
            self._follow_windows()
        for job_id in self._moves.due(now_s):
            lifecycle.move_before_drain(self.jobs[job_id], self.jobs[job_id].allocations[-1])
        self._track_changes()
        while True:
            self._plan(now_s)
            # A job that has started or ended may release jobs that waited for it.
            if not self.gates.has_work:
                break
        for instruction in health.take_unsaved():
            self._changes.add(instruction)
        self._reasons.forget()
        return self._changes.take_instructions()

    def _plan(self, now_s: float) -> None:
        lifecycle, planner, health = self._lifecycle, self._planner, self.cluster.health
        if now_s >= health.next_s:
            health.expire(now_s)
        while health.changed:
            self._take_in_nodes()
        for job_id in planner.timers.due(now_s):
            planner.track(self.jobs[job_id], now_s)
        self.gates.settle(now_s)
        if not self.is_paused:
            while plan := planner.plan(now_s):
                lifecycle.apply(plan)
                self._track_changes()
                # A sweep's next job must join the queue before others get the remaining room.
                self.gates.settle(now_s)
        for start in planner.nominations.values():
            self.gates.nominated(start.job)

    def _take_in_nodes(self) -> None:
        cluster = self.cluster
        before = cluster.nodes.facts
        if cluster.see():
            self._planner.cluster_changed()
        if cluster.nodes.facts is not before:
            for name, node in cluster.nodes.facts.items():
                if node.closed and not (name in before and before[name].closed):
                    self._clear_node(name)

    def _drain(self, name: str, reason: str) -> None:
        health = self.cluster.health
        was_planned = name in health.maintenance.windows
        health.drain(name, reason)
        self._changes.add(ev.SaveDrain(name, reason))
        if reason:
            self._clear_node(name)
        if was_planned:
            self._windows_changed = True

    def _follow_windows(self) -> None:
        """Works out again which nodes each job may use, and when it has to leave them."""
        self._windows_changed = False
        for job in self.jobs.values():
            self._moves.set(job.id, self.cluster.health.maintenance.move_s(job))
            if not job.allocation:
                self._planner.track(job, self._lifecycle.now_s)

    def _clear_node(self, name: str) -> None:
        for holding in list(self.cluster.on_node.get(name, ())):
            if holding.nominated:
                self._planner.track(holding.job, self._lifecycle.now_s)
            elif allocation := holding.job.allocation:
                self._lifecycle.node_closed(holding.job, allocation, name)
                self._track_changes()

    @property
    def is_paused(self) -> bool:
        """Whether no job can start, because the cluster is out of reach or after a restore."""
        return bool(self.paused_reason or self.restore_hold)

    @property
    def wake_s(self) -> float:
        """The earliest time at which `TimePassed` would change anything."""
        timers, health = (self._planner.timers, self._deadlines, self._moves), self.cluster.health
        wake_s = min(*(each.next_s() for each in timers), health.next_s, health.maintenance.next_s)
        return wake_s if self.is_paused else min(wake_s, self._planner.growth.next_s)

    def live(self, allocation_id: ev.AllocationId) -> tuple[Job, Allocation] | None:
        job = self.jobs.get(allocation_id.job_id)
        if job and (allocation := job.allocation) and allocation.number == allocation_id.number:
            return job, allocation
        return None

    def placed(self) -> Iterator[tuple[Job, Allocation]]:
        """Yields each job that has an allocation, with that allocation.

        The caller may handle events between items, and an allocation may then have ended.
        """
        for holding in list(self.cluster.holdings.values()):
            if not holding.nominated:
                yield holding.job, holding.job.allocations[-1]

    def queued(self) -> list[QueueEntry]:
        """Returns the entries of the waiting jobs, in no particular order."""
        planner = self._planner
        nominated = [start.entry for start in planner.nominations.values()]
        return planner.queued(self._lifecycle.now_s) + nominated

    def may_stay(self, job: Job) -> bool:
        """Whether the job would keep its containers for another time slice."""
        return slices.may_stay(self._planner, job, self._lifecycle.now_s)

    def is_awaited(self, job: Job) -> bool:
        """Whether the job is stopping, and another job counts on getting its GPUs in time."""
        if job.status.stop is None:
            return False
        if job.status.stop == EndReason.TIME_SLICE and self._planner.anyone_waits:
            return True
        starts = self._planner.nominations.values()
        return any(victim.job is job for start in starts for victim in start.victims)

    def delayed_job(self, job: Job, ends_by_s: float, now_s: float) -> Job | None:
        """Returns a job that `job` has passed, and would delay if it ran until `ends_by_s`."""
        return extensions.delayed_job(self._planner, job, ends_by_s, now_s)

    def upcoming(self, limit: int) -> list[Job]:
        """Returns the jobs that are likeliest to be admitted next."""
        queued = upcoming.jobs(self._planner, self._lifecycle.now_s)
        return list(islice(chain(queued, self.gates.next_in_turn()), limit))

    def likely_nodes(self, job: Job, limit: int) -> tuple[str, ...]:
        return upcoming.nodes(self._planner, job, limit, self._lifecycle.now_s)

    def size(self, *requests: SizeRequest) -> tuple[tuple[Resources, ...], tuple[str, ...]]:
        """Returns the resources of one worker of each group, and warnings.

        It raises if the job could never run.
        """
        return self._size(requests, self.cluster.nodes.version)

    def _work_out_size(
        self, requests: tuple[SizeRequest, ...], _version: int
    ) -> tuple[tuple[Resources, ...], tuple[str, ...]]:
        queue, keepable_gpus = requests[0].queue, UNLIMITED
        if not requests[0].can_save and not self.settings.limits(queue).stop_any:
            keepable_gpus = self.cluster.quotas.keepable_gpus(queue, idle=True)
        return size_gang(requests, self.cluster.nodes, self.settings, keepable_gpus)

    def waiting_reason(self, job: Job) -> Wait:
        """Returns why the job waits now. The job's own `reason` only says why it last queued."""
        now_s = self._lifecycle.now_s
        if job.state == State.PENDING and (hold := self._hold_on(job)):
            return hold
        if job.state == State.PENDING and self.restore_hold:
            return Wait(RESTORED, self.restore_hold)
        if job.state != State.PENDING or job.retry.not_before_s > now_s:
            return current_cause(job)
        if self.paused_reason:
            return Wait("CLUSTER_UNREACHABLE", self.paused_reason)
        return self._reasons.of(job, now_s)

    def explain(self, job: Job, now_s: float) -> Why:
        """Says why a job waits and when it may start. The job need not have been submitted."""
        if allocation := job.allocation:
            return Why(0, *current_cause(job), allocation.start_s, nodes=allocation.nodes)
        if job.state != State.PENDING:
            return Why(0, job.reason, job.message, no_estimate="It is not waiting.")
        if hold := self._hold_on(job):
            return Why(0, *hold, no_estimate="It is not in the queue.")
        if self.restore_hold:
            return Why(0, RESTORED, self.restore_hold, no_estimate="No job is being started.")
        return estimate(self._planner, job, self.waiting_reason(job), now_s)

    def _hold_on(self, job: Job) -> Wait | None:
        hold = hold_on(job, self.settings)
        return (self.gates.turn_of(job) or hold) if hold and hold.reason == "SWEEP_CAP" else hold

    def _apply(self, event: ev.Event, now_s: float) -> None:
        lifecycle, cluster = self._lifecycle, self.cluster
        match event:
            case ev.AllocationEvent() if live := self.live(event.allocation):
                version = cluster.nodes.version
                may_stay = isinstance(event, ev.AttemptEnded) and self.may_stay(live[0])
                lifecycle.handle(event, *live, may_stay=may_stay)
                if cluster.nodes.version != version:
                    self._planner.cluster_changed()
            case ev.JobSubmitted() | ev.JobCaughtUp():
                self.jobs[event.job.id] = event.job
                self._changes.save(event.job)
            case ev.SweepSubmitted():
                for job in event.jobs:
                    job.status.gated |= self.gates.take_turns
                    self._apply(ev.JobSubmitted(job), now_s)
            case ev.SweepCancelled():
                for job in self.gates.unfinished(event.sweep_id):
                    lifecycle.stop(job, EndReason.CANCELLED)
            case ev.TimePassed():
                for job_id in self._deadlines.due(now_s):
                    lifecycle.deadline_passed(self.jobs[job_id], self.jobs[job_id].allocations[-1])
                    self._track_changes()
            case ev.DowntimeEstimated():
                for job, allocation in self.placed():
                    lifecycle.downtime_estimated(job, allocation, event.seconds)
            case ev.NodesSeen():
                cluster.confirmed_usage.confirm(event.asked_s)
                cluster.health.see(event.nodes, now_s)
                self._take_in_nodes()
                self.paused_reason = event.obstacle
            case ev.YarnLimitsSeen():
                cluster.confirmed_usage.confirm(now_s if event.asked_s is None else event.asked_s)
                if cluster.quotas.see(event.headroom, cluster.confirmed_usage.by_queue):
                    self._planner.cluster_changed()
            case ev.ClusterUnreachable():
                self.paused_reason = event.cause
            case ev.HoldsChanged():
                self.restore_hold = event.cause
                cluster.health.withhold_gpus(event.nodes)
            case ev.DrainChanged():
                self._drain(event.node, event.reason)
            case ev.DrainPlanned():
                cluster.health.plan_drain(event.node, Window(event.at_s, event.reason))
                self._windows_changed = True
            case ev.JobResumed():
                retry_policy.requeue(event.job, now_s)
                self.jobs[event.job.id] = event.job
                self._changes.save(event.job)
            case ev.JobUpdated() if event.job_id in self.jobs:
                self._planner.before_update(self.jobs[event.job_id], event.request, now_s)
                lifecycle.update(self.jobs[event.job_id], event)
            case ev.CancelRequested() if event.job_id in self.jobs:
                lifecycle.stop(self.jobs[event.job_id], EndReason.CANCELLED)
            case ev.SuspendRequested() if event.job_id in self.jobs:
                lifecycle.stop(self.jobs[event.job_id], EndReason.SUSPENDED)
            case ev.SaveRequested() if event.job_id in self.jobs:
                if attempt := self.jobs[event.job_id].attempt:
                    attempt.save_requests += 1
                    self._changes.save(self.jobs[event.job_id])

    def _save(self, job: Job) -> None:
        self._changes.save(job)
        self._track_changes()

    def _track_changes(self) -> None:
        for job in self._changes.take_changed():
            self._track(job)

    def _track(self, job: Job) -> None:
        self._planner.track(job, self._lifecycle.now_s)
        self._deadlines.set(job.id, deadline_s(job))
        self._moves.set(job.id, self.cluster.health.maintenance.move_s(job))
        self.gates.track(job)
        if job.status.end_s is not None and job.state.ended:
            del self.jobs[job.id]
            self._planner.policy.learn(job)
            self._guesses.learn(job)
