"""The master's decisions: events in, instructions out, with no clock and no I/O."""

import math
from collections.abc import Mapping

from google.protobuf.duration_pb2 import Duration

from yarn_gpu.base.units import format_duration
from yarn_gpu.containers.events import ContainerExited, ContainerGranted
from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang import outputs
from yarn_gpu.master.gang.clock import GangClock
from yarn_gpu.master.gang.resumption import Resumption
from yarn_gpu.master.gang.save_coordinator import SaveCoordinator
from yarn_gpu.master.gang.stalls import StallDetector
from yarn_gpu.master.gang.storage_wait import StorageWait
from yarn_gpu.master.gang.workers import (
    WorkerState,
    explain_exit,
    first_checkpoint_dir_owner,
    has_downloads,
    is_downloading,
    news_in,
    note_leases,
    rendezvous,
    start_timed_out,
    unreachable_advice,
    why_unsaved,
)
from yarn_gpu.protocol import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.master_pb2 import (
    AllocationOrder,
    AllocationReport,
    ClaimAllocationResponse,
    ReadyWorker,
)

# How long an echo waits for the fault that caused it.
ROOT_CAUSE_WAIT_S = 3.0
# How long ranks that have saved for a stop get to exit by themselves.
EXIT_WAIT_S = 5.0
# Merging thousands of files on HDFS moves no bytes, but is no stall.
_PUBLISH_S = 600.0
_MIN_RESTART_S = 60.0
# YARN shows no progress while it fetches a job's runtime, and starts afresh if it is interrupted.
_DOWNLOAD_S = 1800.0


class Gang:
    def __init__(
        self, claim: ClaimAllocationResponse, save_every_s: float | None, address: str, now_s: float
    ) -> None:
        """One attempt, from its barrier on. `address` is where workers call the master."""
        self.report = AllocationReport()
        self._address = address
        self._generation = self._attempt = 0
        self._rendezvous, self._first_dir_owner = wire.Start(), 0
        self._earlier: Outcome | None = None
        self._stalls = StallDetector(_seconds(claim.task.spec.stall_timeout) or None)
        # The names of checkpoints that could not be restored.
        self.damaged: list[str] = []
        self.order = AllocationOrder()
        # Once the scheduler has closed the attempt, its orders no longer list the GPUs.
        self._first_order = AllocationOrder()
        self._workers = [WorkerState(index, node) for index, node in enumerate(claim.task.nodes)]
        self._saves = SaveCoordinator(claim.task.spec, save_every_s)
        self.resumption = Resumption(claim.task)
        # Still to try, newest first. None until the job folder is claimed.
        self._checkpoints: list[Checkpoint] | None = None
        self._records: Mapping[str, int] = {}
        self._storage = StorageWait(claim.task.storage_timeout_s, now_s)
        self._start_deadline_s = now_s + _seconds(claim.start_timeout)
        self._runtime = claim.task.spec.runtime
        self._download_end_s = now_s + _DOWNLOAD_S * has_downloads(self._runtime)
        self._lease_end_s = now_s + leases.MASTER_LEASE_S
        self._silence_s = claim.task.silence_s or leases.MIN_SILENCE_S
        self._clock = GangClock(now_s)
        # These two and the lease are by the real clock. All other times are by the working clock.
        self._start_s = now_s
        self._stop_at_s = math.inf
        self._stop = job.END_REASON_UNSPECIFIED
        self._grace_end_s = self._exit_deadline_s = math.inf
        self._kill = self._is_out_of_grace = self._captured = self._failed = False
        self._secondary_failure: tuple[float, Outcome] | None = None
        self._cause: Outcome | None = None
        self._cleanup_deadline_s = math.inf
        self._now_s = now_s

    def follow(self, before: "Gang") -> None:
        """Take over the containers of a gang that has ended."""
        self._generation, self._lease_end_s = before._generation + 1, before._lease_end_s
        self._earlier = Outcome()
        self._earlier.CopyFrom(before.report.outcome)
        self._earlier.ClearField("earlier")
        self._start_deadline_s = max(self._start_deadline_s, self._now_s + _MIN_RESTART_S)
        self.damaged = before.damaged
        for worker, old in zip(self._workers, before._workers, strict=True):
            worker.granted, worker.lease_end_s = True, old.lease_end_s
            worker.heard_s = self._clock.listening_s
            worker.sent_s, worker.lease_from_s = old.sent_s, old.lease_from_s

    @property
    def restarts(self) -> bool:
        """It has ended, and its containers are wanted for another attempt."""
        outcome, order = self.report.outcome, self.order
        wanted = {
            job.END_REASON_RANK_FAILED: order.restart_crashed,
            job.END_REASON_STALLED: order.restart_stalled,
            job.END_REASON_TIME_SLICE: order.restart_sliced,
        }.get(outcome.reason, False)
        stopped = self._stop not in (job.END_REASON_UNSPECIFIED, outcome.reason)
        whole = all(w.gone and not w.lost for w in self._workers) and self._saves.idle
        return wanted and whole and self._started and not (stopped or self._failed)

    @property
    def _started(self) -> bool:
        return self._attempt > 0

    @property
    def gives_up_storage(self) -> bool:
        return self._failed or bool(self._storage.gave_up_on) or self.report.HasField("outcome")

    def order_for(self, worker: int) -> wire.WorkerOrder:
        return self._workers[worker].order

    def lease_from_s(self, worker: int) -> float:
        return self._workers[worker].lease_from_s

    def handle(self, event: ev.Event, now_s: float) -> list[ev.Instruction]:
        if self.report.HasField("outcome"):
            return []
        self._clock.advance(now_s)
        self._now_s = now_s = self._clock.working_s
        match event:
            case ContainerGranted():
                self._workers[event.worker].granted = True
            case ContainerExited():
                self._container_exited(self._workers[event.worker], event)
            case ev.WorkerReported():
                worker = self._workers[event.report.worker]
                if event.sent_s < worker.sent_s:
                    # From a stream that has been replaced.
                    return []
                self._heard_from(worker, event.sent_s)
                stale = (
                    event.report.round != self._generation
                    or event.report.phase < worker.report.phase
                )
                if stale or event.report == worker.report:
                    return []
                if not self._worker_reported(worker, event.report):
                    return []
            case ev.SchedulerOrdered():
                self._scheduler_ordered(event.order)
            case ev.FolderClaimed():
                self._checkpoints = [c for c in event.checkpoints if c.name not in self.damaged]
                self._records = event.records
            case ev.LeaseRenewed():
                self._lease_end_s = max(self._lease_end_s, event.checked_s + leases.MASTER_LEASE_S)
                return []
            case ev.Published():
                self._saves.published(event, now_s)
                if not event.error:
                    self._storage.reset()
            case ev.MasterFailed():
                self._failed = True
                self._end(event.reason, event.message)
                self._saves.abandon()
            case ev.TimePassed():
                self._follow_storage(event.storage_wait)
                self._check_deadlines()
        return self._instructions()

    def _heard_from(self, worker: WorkerState, sent_s: float) -> None:
        worker.heard_s, worker.sent_s = self._clock.listening_s, sent_s
        worker.lease_end_s = self._clock.real_s + leases.worker_lease_s(self._silence_s)
        if self._clock.real_s < self._lease_end_s:
            worker.lease_from_s = sent_s

    def _container_exited(self, worker: WorkerState, event: ContainerExited) -> None:
        expected, worker.exited = worker.gone, event.confirmed
        worker.granted = worker.ended = True
        if expected:
            return
        if outcome := explain_exit(worker, event, self._runtime):
            self._end_with(outcome)
        elif worker.heard_s is None:
            said = f"{worker.name} exited before its first contact. {event.diagnostics}"
            self._lose(worker, said.strip() + unreachable_advice(self._address))
        else:
            self._lose(worker, f"{worker.name} exited. {event.diagnostics}".strip())

    def _worker_reported(self, worker: WorkerState, report: wire.WorkerReport) -> bool:
        """False if only its progress changed. That can wait, and a large gang has much of it."""
        before, worker.granted, worker.report = worker.report, True, report
        if report.transferred_bytes > before.transferred_bytes:
            self._start_deadline_s = max(self._start_deadline_s, self._now_s + leases.STALL_S)
            self._cleanup_deadline_s = max(self._cleanup_deadline_s, self._now_s + leases.STALL_S)
        if report.damage and report.restored == self._restore.name:
            self._skip_damaged(report.damage)
        if report.log_error and not before.log_error:
            self._saves.warn(f"{worker.name} lost the end of its log: {report.log_error}.")
        for warning in report.warnings[len(before.warnings) :]:
            self._saves.warn(f"{worker.name} {warning}")
        for fault in report.faults:
            self._weigh(worker, fault)
        if all(w.report.phase == wire.WORKER_PHASE_SUCCEEDED for w in self._workers):
            if any(w.report.stopped for w in self._workers):
                self._end_stop()
            else:
                self._end(job.END_REASON_COMPLETED, "Every rank exited with code 0.")
        elif report.phase == wire.WORKER_PHASE_CLEAN:
            self._lose(
                worker, f"{worker.name} ended its ranks when it lost contact with the master."
            )
        return news_in(before) != news_in(report)

    def _weigh(self, worker: WorkerState, fault: wire.Fault) -> None:
        outcome = Outcome(reason=fault.reason, message=fault.message, worker=worker.index)
        if fault.HasField("failure"):
            outcome.failure.CopyFrom(fault.failure)
        if not fault.echo:
            self._end_with(outcome)
        elif self._secondary_failure is None or fault.HasField("failure") > self._secondary_failure[
            1
        ].HasField("failure"):
            # A rank's own words say more than its launcher's.
            self._secondary_failure = (self._clock.listening_s, outcome)

    @property
    def _restore(self) -> Checkpoint:
        return self._checkpoints[0] if self._checkpoints else Checkpoint()

    def _skip_damaged(self, damage: str) -> None:
        if self._checkpoints:
            self.damaged.append(self._checkpoints.pop(0).name)
            message = f"Checkpoint {self.damaged[-1]} is damaged: {damage}."
            self._saves.warn(f"{message} It was skipped.")
            if not self._checkpoints:
                advice = "There is none before it. To start over, resume it with --from-start."
                self._end(job.END_REASON_CHECKPOINT_FAILED, f"{message} {advice}")

    def _scheduler_ordered(self, order: AllocationOrder) -> None:
        if 0 < order.attempt <= (self._earlier.attempt if self._earlier else 0):
            # The scheduler has yet to hear that this attempt is over.
            sliced = order.stop == job.END_REASON_TIME_SLICE
            order = AllocationOrder() if sliced else AllocationOrder(stop=order.stop)
        self.order = order
        if order.attempt and not self._started and not self._cause and not order.stop:
            self._attempt, self._first_order = order.attempt, order
            self._start_s = self._clock.real_s
            self._rendezvous = rendezvous(self._workers)
            self._first_dir_owner = first_checkpoint_dir_owner(self._workers)
            self._storage.reset()
            self._saves.start(self._restore, self._now_s)
            self.resumption.start(self._checkpoints or (), self._saves.training)
            if order.run_for_reason:
                self._stop_at_s = self._start_s + _seconds(order.run_for)
        self._saves.request(order.save_request)
        if order.stop:
            self._begin_stop(order.stop)

    def _begin_stop(self, reason: job.EndReason.ValueType) -> None:
        """A later order may change the reason or cut the grace, but never lengthen it."""
        first, self._stop = not self._stop, reason
        self._storage.begin_ending()
        if reason == job.END_REASON_CANCELLED:
            self._storage.cancel()
        if not (self._started and self.order.HasField("grace")):
            self._end_stop()
        elif first:
            self._saves.stop(_seconds(self.order.grace), self._now_s)
        self._grace_end_s = min(self._grace_end_s, self._now_s + _seconds(self.order.grace))

    def _follow_storage(self, own_wait: str) -> None:
        storage, had_given_up = self._storage, self._storage.gave_up_on
        waits = (worker.report.storage_wait for worker in self._workers if not worker.lost)
        holds_up = storage.is_ending or not (self._started and self._saves.idle)
        cause = "" if self._failed else own_wait or next(filter(None, waits), "")
        if delay_s := storage.follow(cause, self._now_s, holds_up=holds_up):
            self._start_deadline_s += delay_s
            self._grace_end_s += delay_s
            self._cleanup_deadline_s += delay_s
            self._saves.postpone(delay_s)
        if storage.gave_up_on and not had_given_up:
            self._saves.warn(storage.warning)

    def _check_deadlines(self) -> None:
        now_s, clock = self._now_s, self._clock
        for worker in self._workers:
            if worker.heard_s is not None and not worker.exited:
                worker.silent = clock.listening_s - worker.heard_s >= self._silence_s
            if worker.silent:
                silence = format_duration(self._silence_s)
                self._lose(worker, f"{worker.name} was silent for {silence}.")
        clock.look_at(self._workers)
        if self._secondary_failure:
            since_s, outcome = self._secondary_failure
            # A worker that has said nothing since the echo may be its cause.
            if all(
                (worker.heard_s or 0) >= since_s + ROOT_CAUSE_WAIT_S for worker in self._workers
            ):
                self._end_with(outcome)
        if self._started and not (self._cause or self._stop or self._secondary_failure):
            publishing = self._saves.publishing is not None
            if stall := self._stalls.check(self._workers, now_s, publishing=publishing):
                self._end_with(stall)
        if clock.real_s >= self._stop_at_s and not self._stop:
            self._begin_stop(self.order.run_for_reason)
        if (
            now_s >= self._grace_end_s
            and self.order.HasField("grace")
            and not self._is_out_of_grace
        ):
            self._grace_ran_out()
        if now_s >= self._exit_deadline_s:
            self._end_stop()
        if clock.real_s >= self._lease_end_s + leases.lapsed_lease_timeout_s(self._silence_s):
            message = "Its master could reach neither the scheduler nor the job folder."
            self._failed = True
            self._end(job.END_REASON_MASTER_LOST, message)
            self._saves.abandon()
        if now_s < self._download_end_s and is_downloading(self._workers):
            self._start_deadline_s = max(self._start_deadline_s, now_s + leases.STALL_S)
        if not self._started and now_s >= self._start_deadline_s:
            self._end_with(start_timed_out(self._workers, self._unready(), self._address))

    def _grace_ran_out(self) -> None:
        self._kill = True
        has_saved = self._cause is not None or self._saves.order.release
        if has_saved and outputs.may_finish_upload(self._stop, self.order):
            self._end_stop()
            return
        self._is_out_of_grace = True
        # A gang that finished first has completed, and its last upload takes as long as it takes.
        saved = self._captured and self._saves.idle
        if self._cause is None or (self._cause.reason == self._stop and not saved):
            self._saves.grace_ran_out(self._now_s)
            self._end_stop()

    def _unready(self) -> list[WorkerState]:
        return [worker for worker in self._workers if not worker.is_ready(self._restore.name)]

    def _end_stop(self) -> None:
        self._end(self._stop, "")

    def _lose(self, worker: WorkerState, message: str) -> None:
        reason = job.END_REASON_NODE_LOST if self._started else job.END_REASON_START_FAILED
        self._end_with(Outcome(reason=reason, message=message, worker=worker.index))

    def _end(self, reason: job.EndReason.ValueType, message: str) -> None:
        self._end_with(Outcome(reason=reason, message=message))

    def _end_with(self, cause: Outcome) -> None:
        """The first cause stands. What follows from ending the gang is not news."""
        if self._cause is None:
            self._cause = cause
            self._storage.begin_ending()
            self._cleanup_deadline_s = self._now_s + leases.CLEANUP_S

    def _instructions(self) -> list[ev.Instruction]:
        instructions: list[ev.Instruction] = list(self._advance_saves()) if self._started else []
        report = self._current_report()
        shared = self._shared_order(finished=report.HasField("outcome"))
        for worker in self._workers:
            order = self._own_order(worker, shared)
            if order != worker.order:
                worker.order = order
                instructions.append(ev.SendOrder(worker.index))
        if report != self.report:
            self.report = report
            instructions.append(ev.SendReport())
            if report.HasField("outcome"):
                instructions.append(ev.Finish(report.outcome))
        return instructions

    def _advance_saves(self) -> list[ev.Publish]:
        saves, workers = self._saves, self._workers
        reports = [worker.report for worker in workers]
        saves.follow_progress(reports, self._now_s)
        self.resumption.follow(reports, saves.training, self._now_s)
        if self._cause is None:
            saves.ask(reports, self._now_s)
        elif not self._captured and all(worker.gone for worker in workers):
            self._captured = True
            if not any(worker.lost for worker in workers):
                completed = self._cause.reason == job.END_REASON_COMPLETED
                saves.capture_at_exit(self._now_s, completed=completed)
        publish = saves.follow(reports, [worker.lost for worker in workers], self._now_s)
        if saves.order.release:
            self._exit_deadline_s = min(self._exit_deadline_s, self._now_s + EXIT_WAIT_S)
        return [publish] if publish else []

    def _shared_order(self, *, finished: bool) -> wire.WorkerOrder:
        order = wire.WorkerOrder(stop=self._cause is not None, kill=self._kill, dismissed=finished)
        order.MergeFrom(self._saves.order)
        order.round, order.want_stacks = self._generation, self._stalls.want_stacks
        order.give_up_storage = self.gives_up_storage
        if self._checkpoints is not None and not self._started:
            order.restore.name = self._restore.name
            order.restore.SetInParent()
            order.restore_record = self._records.get(self._restore.name, 0)
        return order

    def _own_order(self, worker: WorkerState, shared: wire.WorkerOrder) -> wire.WorkerOrder:
        order, leader = wire.WorkerOrder(), self._workers[0].report
        order.CopyFrom(shared)
        order.daemon_command = leader.daemon_commands.get(worker.index, "")
        if self._started and worker.report.phase == wire.WORKER_PHASE_READY:
            order.start.CopyFrom(self._rendezvous)
            order.start.omits_restored_files = worker.index > self._first_dir_owner
            order.start.attempt = self._attempt
            order.start.gpus.extend(self._first_order.workers[worker.index].gpus)
            order.start.notes.extend(self._saves.opening_notes() if worker.index == 0 else ())
        return order

    def _current_report(self) -> AllocationReport:
        workers = self._workers
        granted = [worker.index for worker in workers if worker.granted]
        report = AllocationReport(granted=granted, attempt=self._attempt, earlier=self._earlier)
        report.storage_wait = self._storage.cause
        if self._now_s >= self._grace_end_s and self._is_finishing_upload:
            report.storage_wait = report.storage_wait or "its last upload is still going on"
        if self._started:
            report.training.CopyFrom(self._saves.training)
            report.stopping = self._stop
            report.gpu_use.extend(use for worker in workers for use in worker.report.gpu_use)
        if self._cause is not None:
            busy = not self._saves.idle or any(not (w.gone or w.silent) for w in workers)
            busy |= self._awaits_outputs(self._cause)
            patience_s = _PUBLISH_S if self._saves.publishing else 0
            if not (self._started and busy) or self._now_s >= self._cleanup_deadline_s + patience_s:
                report.outcome.CopyFrom(self._outcome(self._cause))
        elif not self._started and self._checkpoints is not None and not self._unready():
            report.ready.extend(ReadyWorker(gpus=w.report.gpus) for w in workers)
        return report

    @property
    def _is_finishing_upload(self) -> bool:
        is_uploading = not self._saves.idle or any(w.report.storing_files for w in self._workers)
        return is_uploading and outputs.may_finish_upload(self._stop, self.order)

    def _awaits_outputs(self, cause: Outcome) -> bool:
        extra_s = outputs.time_past_grace_s(cause, self._stop, self.order)
        late = self._now_s >= self._grace_end_s + extra_s
        return not late and any(w.report.storing_files and not w.lost for w in self._workers)

    def _outcome(self, cause: Outcome) -> Outcome:
        if cut := next((w for w in self._workers if w.report.storing_files), None):
            self._saves.warn(f"{cut.name} had no time to store all its files.")
            cause = outputs.cut_short(cause, self._stop)
        if cause.reason == job.END_REASON_COMPLETED:
            has_save = self._saves.training.checkpoint.HasField("step")
            cause = outputs.storage_failure(self._workers, has_save=has_save) or cause
        training = self._saves.training if self._started else None
        outcome = Outcome(training=training, attempt=self._attempt, earlier=self._earlier)
        outcome.MergeFrom(cause)
        outcome.run_time.FromMilliseconds(round((self._clock.real_s - self._start_s) * 1000))
        outcome.storage_wait_s = self._storage.waited_at_end_s
        outcome.exits_confirmed = not self._started or all(w.gone for w in self._workers)
        if not outcome.exits_confirmed:
            note_leases(outcome, self._workers, self._clock.real_s)
        if cause.reason == job.END_REASON_COMPLETED and (error := self._saves.final_error()):
            outcome.reason = why_unsaved(self._saves, self._workers, self._failed)
            outcome.message = f"Every rank exited with code 0. {error}"
        elif not cause.message:
            outcome.message = self._saves.stop_message()
        return outcome


def _seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9
