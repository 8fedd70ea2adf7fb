"""The end of an attempt: its cause, the clean-up that follows, and its outcome. Pure."""

import math
from collections.abc import Sequence

from yarn_gpu.master.gang.save_coordinator import SaveCoordinator
from yarn_gpu.master.gang.stop import Stop
from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.protocol import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.worker_pb2 import WORKER_PHASE_SUCCEEDED

# Merging thousands of files on HDFS moves no bytes, but is no stall.
_PUBLISH_S = 600.0


class Ending:
    """Keeps the first cause of a gang's end, waits for the clean-up, and builds the outcome."""

    def __init__(self, workers: Sequence[WorkerState], saves: SaveCoordinator, stop: Stop) -> None:
        self.cause: Outcome | None = None
        self.master_failed = False
        self.has_captured = False
        # By the working clock.
        self.deadline_s = math.inf
        has_helpers = any(worker.slot.helper for worker in workers)
        ranks = "Apart from its helpers, every rank" if has_helpers else "Every rank"
        self.completed_message = f"{ranks} exited with code 0."
        self._workers = workers
        self._saves = saves
        self._stop = stop

    def begin(self, cause: Outcome, now_s: float) -> None:
        """The first cause stands, since later ones follow from ending the gang."""
        if self.cause is None:
            self.cause, self.deadline_s = cause, now_s + leases.CLEANUP_S

    def complete_if_finished(self) -> None:
        """A stop is not the cause if every rank had finished before it reached them."""
        was_stopped = self.cause and self.cause.reason == self._stop.reason
        members = (worker for worker in self._workers if not worker.slot.helper)
        if was_stopped and all(worker.report.finished for worker in members):
            self.cause = Outcome(reason=job.END_REASON_COMPLETED, message=self.completed_message)

    def note_progress(self, now_s: float) -> None:
        """An upload that is moving may outlast the time for the clean-up."""
        self.deadline_s = max(self.deadline_s, now_s + leases.STALL_S)

    def capture_files(self, now_s: float) -> None:
        """Once the last rank is gone, ask for a checkpoint of the files that the ranks left."""
        if self.cause and not self.has_captured and all(each.gone for each in self._workers):
            self.has_captured = True
            if not any(worker.lost for worker in self._workers):
                completed = self.cause.reason == job.END_REASON_COMPLETED
                self._saves.capture_at_exit(now_s, completed=completed)

    def is_over(self, cause: Outcome, now_s: float) -> bool:
        """Whether the clean-up of a gang that has run is done, or out of time."""
        saves, workers = self._saves, self._workers
        if now_s >= self.deadline_s + (_PUBLISH_S if saves.publishing else 0):
            return True
        if not (saves.idle and all(worker.gone or worker.silent for worker in workers)):
            return False
        is_storing = any(worker.report.storing_files and not worker.lost for worker in workers)
        completed = cause.reason == job.END_REASON_COMPLETED
        return not is_storing or now_s >= self._stop.upload_deadline_s(completed=completed)

    def outcome(self, cause: Outcome, real_s: float, *, has_run: bool) -> Outcome:
        """Ranks that all exited with code 0 are a success only if their results are stored."""
        saves = self._saves
        if cut := next((worker for worker in self._workers if worker.report.storing_files), None):
            saves.warn(f"{cut.name} had no time to store all its files.")
            # A job must not lose its results for good because another needed its GPUs.
            if cause.reason == job.END_REASON_COMPLETED and self._stop.gives_way:
                message = (
                    "Its ranks had finished, but it had to give way before its outputs were stored."
                )
                cause = Outcome(reason=self._stop.reason, message=message)
        if cause.reason == job.END_REASON_COMPLETED:
            cause = self._data_changed() or self._files_not_stored() or cause
        outcome = Outcome(training=saves.training if has_run else None)
        outcome.MergeFrom(cause)
        outcome.exits_confirmed = not has_run or all(worker.gone for worker in self._workers)
        if not outcome.exits_confirmed:
            self._add_leases(outcome, real_s)
        if cause.reason == job.END_REASON_COMPLETED and (error := saves.final_error()):
            outcome.reason = self._why_unsaved()
            outcome.message = f"{self.completed_message} {error}"
        elif not cause.message:
            outcome.message = saves.stop_message()
        return outcome

    def _data_changed(self) -> Outcome | None:
        """Results that may come from another job's changes to the data are no success."""
        for worker in self._workers:
            if problem := worker.report.changed_data:
                message = f"{self.completed_message} {worker.name} {problem}"
                return Outcome(reason=job.END_REASON_LAUNCH_FAILED, message=message)
        return None

    def _files_not_stored(self) -> Outcome | None:
        has_save = self._saves.training.checkpoint.HasField("step")
        has_results = has_save or any(worker.report.has_results for worker in self._workers)
        for worker in self._workers:
            report, reason = worker.report, job.END_REASON_FILES_NOT_STORED
            # A helper begins its last upload only once it has been stopped.
            is_storing = report.storing_files or report.phase < WORKER_PHASE_SUCCEEDED
            if is_storing and worker.lost:
                reason = job.END_REASON_NODE_LOST
                problem = "was lost before it had stored its files."
            elif is_storing:
                reason, problem = job.END_REASON_STORAGE_LOST, "stalled while it stored its files."
            elif report.files_error:
                # A master that fails ends the wait for a full store before its timeout.
                if report.files_outage or self.master_failed:
                    reason = job.END_REASON_STORAGE_LOST
                problem = report.files_error
            elif report.over_limit and not has_results:
                problem = report.over_limit
            else:
                continue
            message = f"{self.completed_message} {worker.name} {problem}"
            culprit = worker.index if worker.lost else None
            return Outcome(reason=reason, message=message, worker=culprit)
        return None

    def _why_unsaved(self) -> job.EndReason.ValueType:
        """A failed last save is the job's own fault only if nothing else went wrong."""
        saves = self._saves
        if saves.last_was_outage:
            return job.END_REASON_STORAGE_LOST
        if self.master_failed:
            return job.END_REASON_MASTER_LOST
        if saves.lost_worker or any(worker.lost or not worker.gone for worker in self._workers):
            return job.END_REASON_NODE_LOST
        return job.END_REASON_CHECKPOINT_FAILED if saves.idle else job.END_REASON_STORAGE_LOST

    def _add_leases(self, outcome: Outcome, real_s: float) -> None:
        """Tell the scheduler whose ranks may still run, and for how long."""
        unconfirmed = [worker for worker in self._workers if not worker.gone]
        outcome.unconfirmed_workers.extend(worker.index for worker in unconfirmed)
        left_s = max(worker.lease_end_s for worker in unconfirmed) - real_s
        outcome.lease_left.FromMilliseconds(math.ceil(max(0, left_s) * 1000))
