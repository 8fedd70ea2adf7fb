"""One attempt of a gang, as a state machine: events go in and instructions come out. Pure."""

import enum
import math
from copy import deepcopy

from yarn_gpu.base.units import format_duration
from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang.clock import GangClock
from yarn_gpu.master.gang.ending import Ending
from yarn_gpu.master.gang.resumption import Resumption
from yarn_gpu.master.gang.root_cause import RootCause
from yarn_gpu.master.gang.save_coordinator import SaveCoordinator
from yarn_gpu.master.gang.serving_workers import SERVING_WARNING, ServingWorkers
from yarn_gpu.master.gang.start_barrier import StartBarrier
from yarn_gpu.master.gang.stop import Stop
from yarn_gpu.master.gang.storage_wait import StorageWait
from yarn_gpu.master.gang.workers import (
    WorkerState,
    explain_exit,
    new_warnings,
    unreachable_advice,
    without_progress,
)
from yarn_gpu.protocol import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.master_pb2 import (
    AllocationOrder,
    AllocationReport,
    ClaimAllocationResponse,
    ReadyWorker,
)

_MIN_RESTART_S = 60.0
# These ends cast no doubt on a gang's containers, its nodes or its master.
_CLEAN_ENDS = (
    job.END_REASON_COMPLETED,
    job.END_REASON_RANK_FAILED,
    job.END_REASON_CANCELLED,
    job.END_REASON_SUSPENDED,
    job.END_REASON_PREEMPTED,
    job.END_REASON_RESIZED,
    job.END_REASON_TIME_SLICE,
    job.END_REASON_TIME_LIMIT,
)


class Phase(enum.Enum):
    """A gang moves through these in order, and may skip RUNNING and STOPPING."""

    # The workers prepare, and wait at the start barrier.
    STARTING = enum.auto()
    RUNNING = enum.auto()
    # The ranks have been asked to save and exit.
    STOPPING = enum.auto()
    # The cause of the end is known. The workers end their ranks and store their files.
    ENDING = enum.auto()
    FINISHED = enum.auto()


class Gang:
    """Decides what the workers of one attempt do, and what the scheduler is told.

    Each event updates one of the gang's parts, such as the start barrier or the stop. The orders
    and the report are then built anew from those parts, and sent if they have changed.
    """

    def __init__(
        self,
        claim: ClaimAllocationResponse,
        save_every_s: float | None,
        address: str,
        now_s: float,
        before: "Gang | None" = None,
    ) -> None:
        """`address` is where workers call the master. `before` ran last in the same containers."""
        task, timeout_s = claim.task, claim.start_timeout.ToNanoseconds() / 1e9
        self.report = AllocationReport()
        # The names of checkpoints that could not be restored.
        self.damaged: list[str] = before.damaged if before else []
        self._generation: int = before._generation + 1 if before else 0
        self._earlier: Outcome | None = None
        self._workers = [WorkerState(index, slot) for index, slot in enumerate(task.slots)]
        if before:
            timeout_s = max(timeout_s, _MIN_RESTART_S)
            self._earlier = deepcopy(before.report.outcome)
            self._earlier.ClearField("earlier")
            self._workers = [worker.for_next_generation(now_s) for worker in before._workers]
        self._members = [worker for worker in self._workers if not worker.slot.helper]
        self._serving = ServingWorkers(task.spec, self._members)
        self.resumption = Resumption(task)
        self._address = address
        self._runtime = task.spec.runtime
        self._silence_s = task.silence_s or leases.MIN_SILENCE_S
        self._clock = GangClock(now_s)
        self._barrier = StartBarrier(self._workers, self._runtime, timeout_s, now_s)
        self._saves = SaveCoordinator(task.spec, save_every_s, len(self._members))
        stall_timeout_s = task.spec.stall_timeout.ToNanoseconds() / 1e9 or None
        self._root_cause = RootCause(self._workers, self._clock, stall_timeout_s)
        self._storage = StorageWait(task.storage_timeout_s, now_s)
        self._size_warnings: set[str] = set()
        self._stop = Stop()
        self._ending = Ending(self._workers, self._saves, self._stop)
        # These two are by `GangClock.real_s`. All other times are by its `working_s`.
        self._lease_end_s: float = before._lease_end_s if before else now_s + leases.MASTER_LEASE_S
        self._start_s = now_s
        # How long after its start the attempt has to stop.
        self._run_for_s = math.inf

    @property
    def phase(self) -> Phase:
        if self.report.HasField("outcome"):
            return Phase.FINISHED
        if self._ending.cause:
            return Phase.ENDING
        if self._stop.reason:
            return Phase.STOPPING
        return Phase.RUNNING if self._barrier.is_open else Phase.STARTING

    @property
    def gives_up_storage(self) -> bool:
        is_over = self._ending.master_failed or self.phase is Phase.FINISHED
        return is_over or bool(self._storage.gave_up_on)

    @property
    def _now_s(self) -> float:
        return self._clock.working_s

    def order_for(self, worker: int) -> wire.WorkerOrder:
        return self._workers[worker].order

    def lease_from_s(self, worker: int) -> float:
        return self._workers[worker].lease_from_s

    def has_called(self, worker: int) -> bool:
        return self._workers[worker].heard_s is not None

    @property
    def has_ended_cleanly(self) -> bool:
        """Whether this gang has finished, and another job may follow it in its containers."""
        is_storing = any(worker.report.storing_files for worker in self._workers)
        return self.report.outcome.reason in _CLEAN_ENDS and self._is_intact and not is_storing

    @property
    def _is_intact(self) -> bool:
        """The ranks have run and are gone, no save is under way, and nothing has been lost."""
        is_whole = all(worker.gone and not worker.lost for worker in self._workers)
        is_idle = self._barrier.is_open and self._saves.idle
        return is_whole and is_idle and not self._ending.master_failed

    @property
    def restarts_in_place(self) -> bool:
        """Whether this gang has finished, and another is to follow it in its containers."""
        reason, order = self.report.outcome.reason, self._stop.order
        is_wanted = {
            job.END_REASON_RANK_FAILED: order.restart_crashed,
            job.END_REASON_STALLED: order.restart_stalled,
            job.END_REASON_TIME_SLICE: order.restart_sliced,
        }.get(reason, False)
        was_stopped = self._stop.reason not in (job.END_REASON_UNSPECIFIED, reason)
        return is_wanted and self._is_intact and not was_stopped

    def handle(self, event: ev.Event, now_s: float) -> list[ev.Instruction]:
        if self.phase is Phase.FINISHED:
            return []
        self._clock.advance(now_s)
        match event:
            case ContainerGranted():
                self._workers[event.worker].granted = True
            case ContainerExited():
                self._container_exited(self._workers[event.worker], event)
            case ev.WorkerReported():
                worker = self._workers[event.report.worker]
                if not (self._accept(worker, event) and self._take_report(worker, event.report)):
                    return []
            case ev.SchedulerOrdered():
                self._scheduler_ordered(event.order)
            case ev.FolderClaimed():
                self._barrier.folder_claimed(event, self.damaged)
            case ev.LeaseRenewed():
                self._lease_end_s = max(self._lease_end_s, event.checked_s + leases.MASTER_LEASE_S)
                return []
            case ev.Published():
                self._saves.published(event, self._now_s)
                if not event.error:
                    self._storage.reset()
            case ev.MasterFailed():
                self._master_failed(event.reason, event.message)
            case ev.TimePassed():
                self._follow_storage(event.storage_wait)
                self._check_workers()
                self._check_ranks()
                self._check_deadlines()
        return self._instructions()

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

    def _accept(self, worker: WorkerState, event: ev.WorkerReported) -> bool:
        """Renew the worker's lease. Returns whether its report is current and has changed."""
        if event.sent_s < worker.sent_s:
            # The message comes from a stream that has been replaced.
            return False
        worker.heard_s, worker.sent_s = self._clock.listening_s, event.sent_s
        worker.lease_end_s = self._clock.real_s + leases.worker_lease_s(self._silence_s)
        if self._clock.real_s < self._lease_end_s:
            worker.lease_from_s = event.sent_s
        report = event.report
        is_current = report.round == self._generation and report.phase >= worker.report.phase
        return is_current and report != worker.report

    def _take_report(self, worker: WorkerState, report: wire.WorkerReport) -> bool:
        """Returns False if only progress changed, which is frequent and can wait for a tick."""
        before, worker.granted, worker.report = worker.report, True, report
        if report.transferred_bytes > before.transferred_bytes:
            self._barrier.note_progress(self._now_s)
            self._ending.note_progress(self._now_s)
        if report.damage and report.restored == self._barrier.checkpoint.name:
            self._skip_damaged(report.damage)
        for warning in new_warnings(before, report):
            self._saves.warn(f"{worker.name} {warning}")
        if report.files_version != before.files_version and self._barrier.has_differing_files:
            message = "Its workers got different versions of runtime.files, which were changing."
            self._end(job.END_REASON_START_FAILED, message)
        self._take_sizes(report.library)
        for fault in report.faults:
            if cause := self._root_cause.take(worker, fault, self._clock.real_s - self._start_s):
                self._end_with(cause)
        if self._ending.cause:
            self._ending.complete_if_finished()
        elif all(each.report.phase == wire.WORKER_PHASE_SUCCEEDED for each in self._members):
            self._members_exited()
        elif report.phase == wire.WORKER_PHASE_CLEAN:
            message = f"{worker.name} ended its ranks when it lost contact with the master."
            self._lose(worker, message)
        return without_progress(before) != without_progress(report)

    def _members_exited(self) -> None:
        if any(worker.report.stopped for worker in self._members):
            self._end(self._stop.reason)
            return
        self._end(job.END_REASON_COMPLETED, self._ending.completed_message)
        if failure := self._root_cause.helper_failure:
            self._saves.warn(f"A helper failed just before the others finished. {failure.message}")

    def _take_sizes(self, library: wire.LibraryReport) -> None:
        """An elastic job's script says on which numbers of workers it can keep its global batch."""
        for warning in library.size_warnings:
            if warning not in self._size_warnings:
                self._size_warnings.add(warning)
                self._saves.warn(warning)
        usable, training = library.usable_workers, self._saves.training
        if not usable or self._ending.cause:
            return
        common = [size for size in usable if size in training.usable_workers]
        training.usable_workers[:] = common or usable
        if len(self._workers) not in usable:
            # The ranks have not trained, so their files would be no checkpoint.
            self._ending.has_captured = True
            self._end(job.END_REASON_RESIZED, "".join(library.size_warnings[-1:]))

    def _skip_damaged(self, damage: str) -> None:
        if checkpoints := self._barrier.checkpoints:
            self.damaged.append(checkpoints.pop(0).name)
            message = f"Checkpoint {self.damaged[-1]} is damaged: {damage}."
            self._saves.warn(f"{message} It was skipped.")
            if not checkpoints:
                advice = "There is none before it. To start over, resume it with --from-start."
                self._end(job.END_REASON_CHECKPOINT_FAILED, f"{message} {advice}")

    def _scheduler_ordered(self, order: AllocationOrder) -> None:
        if self._earlier and 0 < order.attempt <= self._earlier.attempt:
            # The scheduler has yet to hear that the attempt in this order is over.
            sliced = order.stop == job.END_REASON_TIME_SLICE
            order = AllocationOrder() if sliced else AllocationOrder(stop=order.stop)
        self._stop.order = order
        if self.phase is Phase.STARTING and order.attempt and not order.stop:
            self._start(order)
        if order.attempt and order.attempt == self._barrier.attempt:
            has_limit = bool(order.run_for_reason)
            self._run_for_s = order.run_for.ToNanoseconds() / 1e9 if has_limit else math.inf
        self._saves.request(order.save_request)
        if order.stop:
            self._begin_stop(order.stop)

    def _start(self, order: AllocationOrder) -> None:
        self._barrier.open(order)
        self._start_s = self._clock.real_s
        self._storage.reset()
        self._saves.start(self._barrier.checkpoint, self._now_s)
        self.resumption.start(self._barrier.checkpoints or (), self._saves.training)

    def _begin_stop(self, reason: job.EndReason.ValueType) -> None:
        is_first = not self._stop.reason
        self._stop.begin(reason, self._now_s)
        self._storage.begin_ending()
        if reason == job.END_REASON_CANCELLED:
            self._storage.cancel()
        if not (self._barrier.is_open and self._stop.has_grace):
            self._end(reason)
        elif is_first:
            self._saves.stop(self._stop.grace_s, self._now_s)

    def _follow_storage(self, own_wait: str) -> None:
        """Postpone the deadlines by the time for which the store has held the gang up."""
        storage, had_given_up = self._storage, self._storage.gave_up_on
        waits = (worker.report.storage_wait for worker in self._workers if not worker.lost)
        holds_up = storage.is_ending or self.phase is Phase.STARTING or not self._saves.idle
        cause = "" if self._ending.master_failed else own_wait or next(filter(None, waits), "")
        if delay_s := storage.follow(cause, self._now_s, holds_up=holds_up):
            self._barrier.deadline_s += delay_s
            self._stop.grace_end_s += delay_s
            self._ending.deadline_s += delay_s
            self._saves.postpone(delay_s)
        if storage.gave_up_on and not had_given_up:
            self._saves.warn(storage.warning)

    def _check_workers(self) -> None:
        for worker in self._workers:
            if worker.heard_s is not None and not worker.exited:
                worker.silent = self._clock.listening_s - worker.heard_s >= self._silence_s
            if worker.silent:
                silence = format_duration(self._silence_s)
                self._lose(worker, f"{worker.name} was silent for {silence}.")
        self._clock.look_at(self._workers)

    def _check_ranks(self) -> None:
        are_leaving = self._saves.order.signal or self._saves.order.release
        if failure := self._root_cause.overdue_failure(ranks_are_leaving=are_leaving):
            self._end_with(failure)
        elif self.phase is Phase.RUNNING:
            publishing = self._saves.publishing is not None
            if stall := self._root_cause.find_stall(publishing=publishing):
                self._end_with(stall)

    def _check_deadlines(self) -> None:
        real_s, stop = self._clock.real_s, self._stop
        if real_s >= self._start_s + self._run_for_s and not stop.reason:
            self._begin_stop(stop.order.run_for_reason)
        if stop.is_overdue(self._now_s):
            self._grace_ran_out()
        if self._now_s >= stop.exit_deadline_s:
            self._end(stop.reason)
        if real_s >= self._lease_end_s + leases.lapsed_lease_timeout_s(self._silence_s):
            message = "Its master could reach neither the scheduler nor the job folder."
            self._master_failed(job.END_REASON_MASTER_LOST, message)
        if self.phase is Phase.RUNNING and self._serving.are_overdue(self._now_s):
            self._saves.warn(SERVING_WARNING)
            self._end(job.END_REASON_COMPLETED, "The chief exited with code 0.")
        if failure := self._barrier.check(self._now_s, self._address):
            self._end_with(failure)

    def _grace_ran_out(self) -> None:
        stop, cause = self._stop, self._ending.cause
        stop.kills_ranks = True
        if (cause or self._saves.order.release) and stop.may_finish_upload:
            self._end(stop.reason)
            return
        stop.is_out_of_grace = True
        # A gang that finished first has completed, and its last upload takes as long as it takes.
        has_saved = self._ending.has_captured and self._saves.idle
        if cause is None or (cause.reason == stop.reason and not has_saved):
            self._saves.grace_ran_out(self._now_s)
            self._end(stop.reason)

    def _master_failed(self, reason: job.EndReason.ValueType, message: str) -> None:
        self._ending.master_failed = True
        self._end(reason, message)
        self._saves.abandon()

    def _lose(self, worker: WorkerState, message: str) -> None:
        reason = job.END_REASON_NODE_LOST if self._barrier.is_open else job.END_REASON_START_FAILED
        self._end_with(Outcome(reason=reason, message=message, worker=worker.index))

    def _end(self, reason: job.EndReason.ValueType, message: str = "") -> None:
        self._end_with(Outcome(reason=reason, message=message))

    def _end_with(self, cause: Outcome) -> None:
        self._ending.begin(cause, self._now_s)
        self._storage.begin_ending()

    def _instructions(self) -> list[ev.Instruction]:
        instructions: list[ev.Instruction] = []
        if self._barrier.is_open and (publish := self._advance_saves()):
            instructions.append(publish)
        report = self._current_report()
        shared = self._shared_order(finished=report.HasField("outcome"))
        for worker in self._workers:
            if (order := self._own_order(worker, shared)) != worker.order:
                worker.order = order
                instructions.append(ev.SendOrder(worker.index))
        if report != self.report:
            self.report = report
            instructions.append(ev.SendReport())
            if report.HasField("outcome"):
                instructions.append(ev.Finish(report.outcome))
        return instructions

    def _advance_saves(self) -> ev.Publish | None:
        saves, now_s = self._saves, self._now_s
        reports = [worker.report for worker in self._workers]
        saves.follow_progress(reports, now_s)
        self.resumption.follow(reports[: len(self._members)], saves.training, now_s)
        if self.phase is Phase.ENDING:
            self._ending.capture_files(now_s)
        else:
            saves.ask(reports, now_s)
        publish = saves.follow(reports, [worker.lost for worker in self._workers], now_s)
        if saves.order.release:
            self._stop.ranks_saved(now_s)
        return publish

    def _shared_order(self, *, finished: bool) -> wire.WorkerOrder:
        cause = self._ending.cause
        order = wire.WorkerOrder(
            round=self._generation,
            stop=self.phase is Phase.ENDING,
            completed=bool(cause and cause.reason == job.END_REASON_COMPLETED),
            kill=self._stop.kills_ranks,
            dismissed=finished,
            want_stacks=self._root_cause.want_stacks,
            give_up_storage=self.gives_up_storage,
            cancelled=self._stop.reason == job.END_REASON_CANCELLED,
        )
        order.MergeFrom(self._saves.order)
        self._barrier.add_restore(order)
        return order

    def _own_order(self, worker: WorkerState, shared: wire.WorkerOrder) -> wire.WorkerOrder:
        order = wire.WorkerOrder()
        order.CopyFrom(shared)
        if worker.slot.helper:
            _adapt_to_helper(order)
        order.daemon_command = self._workers[0].report.daemon_commands.get(worker.index, "")
        if self._barrier.is_open and worker.report.phase == wire.WORKER_PHASE_READY:
            self._barrier.add_start(order, worker.index)
            if worker.index == 0:
                order.start.notes.extend(self._saves.opening_notes())
        return order

    def _current_report(self) -> AllocationReport:
        workers, barrier, now_s = self._workers, self._barrier, self._now_s
        report = AllocationReport(
            granted=[worker.index for worker in workers if worker.granted],
            attempt=barrier.attempt,
            earlier=self._earlier,
            storage_wait=self._storage.cause,
            fetching=barrier.fetching,
        )
        is_uploading = not self._saves.idle or any(each.report.storing_files for each in workers)
        if is_uploading and now_s >= self._stop.grace_end_s and self._stop.may_finish_upload:
            report.storage_wait = report.storage_wait or "its last upload is still going on"
        if barrier.is_open:
            report.training.CopyFrom(self._saves.training)
            report.stopping, report.run_for_s = self._stop.reason, self._run_for_s
            report.gpu_use.extend(use for worker in workers for use in worker.report.gpu_use)
        if self.phase is Phase.STARTING and barrier.is_ready:
            report.ready.extend(ReadyWorker(gpus=worker.report.gpus) for worker in workers)
        cause = self._ending.cause
        if cause and (not barrier.is_open or self._ending.is_over(cause, now_s)):
            real_s = self._clock.real_s
            outcome = Outcome(attempt=barrier.attempt, earlier=self._earlier)
            outcome.MergeFrom(self._ending.outcome(cause, real_s, has_run=barrier.is_open))
            outcome.run_time.FromMilliseconds(round((real_s - self._start_s) * 1000))
            outcome.storage_wait_s = self._storage.waited_at_end_s
            report.outcome.CopyFrom(outcome)
        return report


def _adapt_to_helper(order: wire.WorkerOrder) -> None:
    """A helper serves until the others have exited, and is then ended without a save."""
    order.signal = order.release = False
    order.ClearField("fence")
    if order.pause.stops:
        order.ClearField("pause")
