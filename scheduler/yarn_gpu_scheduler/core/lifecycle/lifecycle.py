"""Takes an allocation from its admission to its release."""

import math
from dataclasses import replace

from yarn_gpu.base.units import format_duration
from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.explain.reasons import crowded_node
from yarn_gpu_scheduler.core.lifecycle import adoption, blame
from yarn_gpu_scheduler.core.lifecycle.changes import Changes
from yarn_gpu_scheduler.core.lifecycle.device_ledger import DeviceLedger, StartProblem
from yarn_gpu_scheduler.core.lifecycle.training_reports import record_training
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model import messages, timing
from yarn_gpu_scheduler.core.model.gangs import slots_on
from yarn_gpu_scheduler.core.model.holds import hold_on
from yarn_gpu_scheduler.core.model.jobs import (
    UNKNOWN_OUTCOME,
    Allocation,
    Attempt,
    EndReason,
    Job,
    Outcome,
    State,
)
from yarn_gpu_scheduler.core.model.plans import Admit, Plan, Stop
from yarn_gpu_scheduler.core.model.stops import DEADLINE_MARGIN_S, give_up_s, outweighs
from yarn_gpu_scheduler.core.model.transitions import transition
from yarn_gpu_scheduler.core.policies import retry_policy

_ALLOCATIONS_KEPT = 10
# If the job folder cannot be fenced, YARN's own timeouts end every container within this time.
_UNFENCED_S = 20 * 60


class Lifecycle:
    """Applies plans and allocation events to jobs, and notes in `Changes` what follows.

    It knows nothing of the planner. The scheduler passes the changed jobs on to that.
    """

    def __init__(self, cluster: Cluster, changes: Changes) -> None:
        self._cluster, self._settings = cluster, cluster.settings
        self._changes = changes
        # The time of the event that is being handled.
        self.now_s = -math.inf
        self._last_turn_s = -math.inf
        self.device_ledger = DeviceLedger(cluster)

    def apply(self, plan: Plan) -> None:
        if isinstance(plan, Admit):
            self._admit(plan)
        else:
            for stop in plan:
                self._stop_as_planned(stop)

    def handle(self, event: ev.Event, job: Job, allocation: Allocation, *, may_stay: bool) -> None:
        """Applies an event to the job's live allocation.

        `may_stay` says whether the job may keep its containers for another time slice.
        """
        match event:
            case ev.AllocationEnded():
                self._allocation_ended(job, allocation, event)
            case ev.AttemptEnded():
                self._attempt_ended(job, allocation, event.outcome, may_stay)
            case ev.AllocationFenced() if allocation.unfenced:
                self._release_within(
                    job, allocation, leases.fenced_ranks_gone_s(allocation.silence_s)
                )
            case ev.WorkersGone():
                self._workers_gone(job, allocation, event.workers)
            case ev.ApplicationGone():
                self._application_gone(job, allocation, event)
            case ev.TrainingReported() if job.attempt and job.attempt.number == event.attempt:
                if record_training(job, job.attempt, event.training, self.now_s):
                    self._changes.save(job)
                else:
                    self._changes.show(job)
            case _ if allocation.outcome:
                pass
            case ev.StopBegun() if job.attempt and job.attempt.number == event.attempt:
                if event.reason == job.attempt.stop_reason:
                    self.stop(job, event.reason)
            case ev.MasterOutOfReach():
                self._extend_deadlines(job, allocation)
            case ev.ApplicationSubmitted() if not allocation.application_id:
                allocation.application_id = event.application_id
                self._changes.save(job)
            case ev.MasterClaimed() if allocation.claim_s is None:
                if allocation.application_id in ("", event.application_id):
                    allocation.application_id = event.application_id
                    allocation.master_node, allocation.claim_s = event.node, self.now_s
                    allocation.delay, allocation.schedulers = "", event.schedulers
                    self._save_progress(job, allocation)
            case ev.WorkersGranted():
                new = set(event.workers) & set(range(job.workers)) - allocation.granted_s.keys()
                if new:
                    allocation.granted_s.update(dict.fromkeys(sorted(new), self.now_s))
                    self._save_progress(job, allocation)
            case ev.DelayExplained() if job.state == State.STARTING:
                cause = event.cause or crowded_node(allocation, self._cluster, self.now_s)
                if cause not in ("", allocation.delay):
                    allocation.delay = cause
                    self._save_progress(job, allocation)
            case ev.StorageWaitChanged():
                self._storage_wait_changed(job, allocation, event.cause)
            case ev.FetchProgressed():
                allocation.fetching = event.progress
                self._changes.show(job)
            case ev.GangReady() if job.state == State.STARTING:
                self._start_attempt(job, allocation, event)
            case ev.AttemptFound() if adoption.may_adopt(job, allocation, event):
                self._adopt(job, allocation, event)
            case ev.MasterFellSilent():
                silence = format_duration(leases.master_silence_s(allocation.silence_s))
                message = f"Its master on {allocation.master_node} was silent for {silence}."
                self._abandon(job, allocation, EndReason.MASTER_LOST, message)
        if allocation.outcome and len(allocation.gone_workers) == len(allocation.slots):
            self._release_within(job, allocation, leases.KILL_MARGIN_S)

    def _workers_gone(self, job: Job, allocation: Allocation, workers: tuple[int, ...]) -> None:
        gone = {*allocation.gone_workers, *workers}.intersection(range(len(allocation.slots)))
        if len(gone) > len(allocation.gone_workers):
            allocation.gone_workers = tuple(sorted(gone))
            self._changes.save(job)

    def downtime_estimated(self, job: Job, allocation: Allocation, seconds: float) -> None:
        """Keeps an uncertain downtime from ending a lease or an attempt.

        The master knows how long the attempt has really run, and will stop it on time.
        """
        if allocation.release_s is not None:
            allocation.release_s += seconds
        if job.attempt:
            job.attempt.unproven_s += seconds
        self._changes.save(job)

    def _storage_wait_changed(self, job: Job, allocation: Allocation, cause: str) -> None:
        allocation.storage_wait = cause
        if cause and not allocation.storage_allowance_s:
            allocation.storage_allowance_s = self._settings.storage_timeout_s
            self._changes.save(job)
        else:
            self._changes.show(job)

    def _admit(self, plan: Admit) -> None:
        job, nodes = plan.job, plan.nodes
        for each in plan.turns:
            # Turns of the same instant keep their order.
            self._last_turn_s = max(self.now_s, math.nextafter(self._last_turn_s, math.inf))
            each.status.last_turn_s = self._last_turn_s
            self._changes.save(each)
        if not timing.slice_has_room(job, self.now_s):
            job.status.slice_stop_s = None
        allocation = Allocation(
            number=job.last_allocation_number + 1,
            slots=slots_on(job.request.groups, nodes),
            start_s=self.now_s,
            deadline_s=self.now_s + self._settings.start_timeout_s,
            yields_to_earlier=plan.yields_to_earlier,
            silence_s=self._settings.silence_s,
        )
        job.allocations = [*job.allocations[1 - _ALLOCATIONS_KEPT :], allocation]
        transition(job, State.STARTING)
        self._save_progress(job, allocation)
        self._changes.add(ev.StartApplication(ev.AllocationId(job.id, allocation.number)))

    def _start_attempt(self, job: Job, allocation: Allocation, event: ev.GangReady) -> None:
        if (len(event.visible), event.after_attempt) != (job.workers, allocation.ended_attempt):
            return
        closed = self._cluster.health.maintenance.closed_to(job, self.now_s)
        if node := min({*closed}.intersection(allocation.nodes), default=""):
            # The job would have been in time when it was placed, but its start took too long.
            allocation.misplaced = True
            self._end(job, allocation, Outcome(EndReason.DRAINED, self._drain_is_near(node)))
            return
        gpus = self.device_ledger.assign(job, allocation, event.visible, self.now_s)
        if isinstance(gpus, StartProblem):
            allocation.misplaced = not gpus.faulty
            blamed = gpus.worker if gpus.faulty else None
            self._end(job, allocation, Outcome(EndReason.START_FAILED, gpus.message, worker=blamed))
            return
        number = len(job.attempts) + 1
        attempt = Attempt(number, allocation.number, allocation.slots, tuple(gpus), self.now_s)
        timing.plan_stop(job, attempt, self._settings.token_lifetime_s)
        job.begin(attempt)
        self.device_ledger.own(attempt)
        transition(job, State.RUNNING)
        job.status.displaced_s, job.status.stop_message = None, ""
        job.retry.ungranted_placements, job.retry.no_preemption_until_s = 0, 0
        self._changes.save(job)

    def _adopt(self, job: Job, allocation: Allocation, found: ev.AttemptFound) -> None:
        if ended := job.attempt:
            ended.end_s, ended.outcome = self.now_s, UNKNOWN_OUTCOME
            self.device_ledger.free(ended, self.now_s)
        lifetime_s = self._settings.token_lifetime_s
        self.device_ledger.own(adoption.adopt(job, allocation, found, lifetime_s, self.now_s))
        self._changes.save(job)

    def _stop_as_planned(self, plan: Stop) -> None:
        job = plan.job
        start = ev.StartApplication(ev.AllocationId(job.id, job.allocations[-1].number))
        if job.attempt is None and self._changes.withdraw(start):
            # The allocation was made for this same event, so it can be taken back without a trace.
            job.allocations.pop()
            if plan.reason == EndReason.RESIZED:
                transition(job, State.PENDING, plan.reason, plan.message)
            else:
                job.status.slice_stop_s = None
                transition(job, State.PENDING)
            self._changes.save(job)
        elif outweighs(plan.reason, job.status.stop) and not job.allocations[-1].outcome:
            job.status.stop_message = plan.message
            job.status.displaced_s = self.now_s if plan.displaced else job.status.displaced_s
            self.stop(job, plan.reason, plan.max_grace_s)
        elif job.status.stop_grace_s and job.status.stop_grace_s > plan.max_grace_s:
            job.status.stop_grace_s = plan.max_grace_s
            deadline_s = self.now_s + plan.max_grace_s + DEADLINE_MARGIN_S
            job.status.stop_deadline_s = min(deadline_s, job.status.stop_deadline_s or math.inf)
            self._changes.save(job)

    def stop(self, job: Job, reason: EndReason, max_grace_s: float = math.inf) -> None:
        """Asks the job to stop. A later request can strengthen the reason, but never adds time."""
        if not outweighs(reason, job.status.stop):
            return
        saves = job.request.can_save and reason != EndReason.CANCELLED
        usual_s = job.status.stop_grace_s or timing.grace_s(job)
        grace_s = min(max_grace_s, usual_s) if saves else None
        deadline_s = self.now_s + (grace_s or 0) + DEADLINE_MARGIN_S
        job.status.stop, job.status.stop_grace_s = reason, grace_s
        job.status.stop_deadline_s = min(deadline_s, job.status.stop_deadline_s or math.inf)
        outcome = Outcome(reason, messages.stopping(job, reason, grace_s if job.attempt else None))
        if job.allocation is None:
            self._on_attempt_end(job, outcome, None)
        elif job.attempt is None:
            self._end(job, job.allocation, outcome)
        else:
            transition(job, State.STOPPING, reason, outcome.message)
            self._changes.save(job)

    def update(self, job: Job, event: ev.JobUpdated) -> None:
        has_new_limit = event.request.time_limit_s != job.request.time_limit_s
        job.request, job.status.warnings = event.request, event.warnings
        if has_new_limit and job.attempt:
            timing.move_stop(job, job.attempt, self._settings.token_lifetime_s)
        self._changes.save(job)

    def deadline_passed(self, job: Job, allocation: Allocation) -> None:
        """Acts on the deadline that `stops.deadline_s` gave for the job."""
        if allocation.outcome:
            self._release(job, allocation, allocation.outcome)
        elif job.attempt is None:
            self._end(job, allocation, messages.start_timed_out(job, allocation))
        elif job.status.stop and self.now_s >= give_up_s(job, allocation):
            self._abandon(job, allocation, job.status.stop, "Its master did not stop it in time.")
        elif job.attempt.stop_reason:
            self.stop(job, job.attempt.stop_reason)

    def node_closed(self, job: Job, allocation: Allocation, node: str) -> None:
        """Moves a job off a node that takes no more workers.

        Running ranks are stopped only for a drain, since they show that the node still works.
        """
        state, cause = self._cluster.health.condition(node)
        message = f"Node {node} is {state.lower()}: {cause}"
        if allocation.outcome:
            return
        if job.attempt is None and node in allocation.nodes:
            allocation.misplaced = True
            reason = EndReason.DRAINED if state == "DRAINED" else EndReason.START_FAILED
            self._end(job, allocation, Outcome(reason, message))
        elif (
            job.attempt
            and state == "DRAINED"
            and job.request.can_save
            and outweighs(EndReason.DRAINED, job.status.stop)
        ):
            job.status.stop_message = message
            self.stop(job, EndReason.DRAINED)

    def move_before_drain(self, job: Job, allocation: Allocation) -> None:
        """Has a running job save now, so that it has left by the time of a planned drain."""
        node = self._cluster.health.maintenance.first_among(allocation.nodes)
        job.status.stop_message = self._drain_is_near(node)
        self.stop(job, EndReason.DRAINED)

    def _drain_is_near(self, node: str) -> str:
        window = self._cluster.health.maintenance.windows[node]
        return f"Node {node} is about to be drained: {window.reason}"

    def _extend_deadlines(self, job: Job, allocation: Allocation) -> None:
        """Extends the deadlines of a master that the scheduler could not reach.

        The change is not saved, because a restart of the scheduler extends them too.
        """
        allocation.deadline_s = max(allocation.deadline_s, self.now_s + DEADLINE_MARGIN_S)
        if job.status.stop:
            grace_s = job.status.stop_grace_s or 0
            job.status.stop_deadline_s = self.now_s + grace_s + DEADLINE_MARGIN_S
        self._changes.mark_changed(job)

    def _attempt_ended(
        self, job: Job, allocation: Allocation, outcome: Outcome, may_stay: bool
    ) -> None:
        if not (attempt := job.attempt) or attempt.number != outcome.attempt:
            return
        outcome, health = replace(outcome, exits_confirmed=True), self._cluster.health
        stays = may_stay and retry_policy.slice_ended_well(job, attempt, outcome, self.now_s)
        if (
            allocation.outcome
            or not (stays or retry_policy.may_restart(job, outcome.reason, self.now_s))
            or retry_policy.changes_checkpoint(job, attempt, outcome.reason, self.now_s)
            or health.is_suspect(blame.blamed_node(allocation, outcome), job)
            or any(health.condition(node).closed for node in allocation.nodes)
        ):
            self._end(job, allocation, outcome)
            return
        self._close_attempt(job, allocation, outcome)
        allocation.ended_attempt = attempt.number
        allocation.deadline_s = self.now_s + self._settings.start_timeout_s
        go_on = retry_policy.begin_next_slice if stays else retry_policy.restart
        go_on(job, outcome, attempt, self.now_s)
        self._changes.save(job)

    def _allocation_ended(
        self, job: Job, allocation: Allocation, event: ev.AllocationEnded
    ) -> None:
        outcome, earlier = event.outcome, event.earlier
        if earlier and job.attempt and earlier.attempt == job.attempt.number:
            # The master ended that attempt, and never got the scheduler's permission to restart.
            outcome = replace(earlier, exits_confirmed=True)
        if allocation.outcome and outcome.reason == EndReason.COMPLETED and job.attempt:
            # The scheduler gave up on a master that then completed the job.
            allocation.outcome = outcome
        self._end(job, allocation, outcome)
        if event.unconfirmed_workers and allocation.end_s is None:
            confirmed = set(range(job.workers)).difference(event.unconfirmed_workers)
            self._workers_gone(job, allocation, tuple(confirmed))
        # The master has told its workers to stop. A worker that cannot hear it loses its lease.
        after_s = leases.ranks_gone_s(allocation.silence_s)
        self._release_within(
            job, allocation, min(after_s, event.lease_left_s + leases.KILL_MARGIN_S)
        )

    def _abandon(self, job: Job, allocation: Allocation, reason: EndReason, message: str) -> None:
        allocation.unfenced = job.attempt is not None
        self._end(job, allocation, Outcome(reason, message))

    def _application_gone(
        self, job: Job, allocation: Allocation, event: ev.ApplicationGone
    ) -> None:
        if allocation.outcome is None:
            gone = messages.application_gone(allocation, event.diagnostics)
            self._abandon(job, allocation, gone.reason, gone.message)
        if event.master_exited:
            self._release_within(job, allocation, leases.ranks_gone_s(allocation.silence_s))
        elif allocation.end_s is None and allocation.release_s is None:
            allocation.release_s = self.now_s + _UNFENCED_S
            self._changes.save(job)

    def _release_within(self, job: Job, allocation: Allocation, after_s: float) -> None:
        """Schedules the allocation's release, given that no lease outlasts `after_s`."""
        release_s = min(self.now_s + after_s, allocation.release_s or math.inf)
        if allocation.end_s is None and (allocation.unfenced or release_s != allocation.release_s):
            allocation.unfenced, allocation.release_s = False, release_s
            self._changes.save(job)

    def _end(self, job: Job, allocation: Allocation, outcome: Outcome) -> None:
        """Ends the allocation, and releases its resources once no rank can be running.

        Only the first outcome is kept, because later ones are its consequences.
        """
        if allocation.outcome is None:
            if outcome.reason == EndReason.NOT_GRANTED:
                cause = allocation.delay or crowded_node(allocation, self._cluster, self.now_s)
                outcome = replace(outcome, message=f"{outcome.message} {cause}".strip())
            allocation.outcome = outcome
            if not outcome.exits_confirmed:
                self._changes.add(ev.KillApplication(ev.AllocationId(job.id, allocation.number)))
                message = f"{outcome.message} Waiting until its ranks are surely gone."
                transition(job, State.STOPPING, outcome.reason, message)
                self._changes.save(job)
        if outcome.exits_confirmed or job.attempt is None:
            self._release(job, allocation, allocation.outcome)

    def _close_attempt(self, job: Job, allocation: Allocation, outcome: Outcome) -> None:
        blame.record_node_outcome(self._cluster, job, allocation, outcome, self.now_s)
        if attempt := job.attempt:
            ended_s = math.inf if outcome.run_s is None else attempt.start_s + outcome.run_s
            # A master is not trusted, so it can excuse no more time than it was allowed to wait.
            waited_s = min(outcome.storage_wait_s, allocation.storage_allowance_s)
            attempt.end_s = min(self.now_s, ended_s)
            attempt.outcome = replace(outcome, storage_wait_s=waited_s)
            self.device_ledger.free(attempt, attempt.end_s)

    def _release(self, job: Job, allocation: Allocation, outcome: Outcome) -> None:
        attempt = job.attempt
        self._close_attempt(job, allocation, outcome)
        allocation.end_s, allocation.unfenced = self.now_s, False
        self._on_attempt_end(job, outcome, attempt)
        if (job.state, job.reason) == (State.PENDING, EndReason.TOKENS_EXPIRING):
            closed = any(self._cluster.health.condition(node).closed for node in allocation.nodes)
            if closed or hold_on(job, self._settings):
                job.status.slice_stop_s = None
                self._changes.save(job)
            else:
                self._admit(Admit(job, allocation.nodes, allocation.yields_to_earlier))

    def _on_attempt_end(self, job: Job, outcome: Outcome, attempt: Attempt | None) -> None:
        retry_policy.on_attempt_end(job, outcome, attempt, self.now_s)
        self._changes.save(job)

    def _save_progress(self, job: Job, allocation: Allocation) -> None:
        if job.state == State.STARTING and not allocation.ended_attempt:
            job.status.reason, job.status.message = messages.start_progress(job, allocation)
        self._changes.save(job)
