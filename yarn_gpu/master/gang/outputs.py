"""How long a gang may go on storing its files, and how it ends if they are not stored. Pure."""

import math
from collections.abc import Sequence

from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.protocol import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.master_pb2 import AllocationOrder

# Stops that another job waits for. A job that is preempted late in its slice gets the second.
_GIVING_WAY = (job.END_REASON_PREEMPTED, job.END_REASON_TIME_SLICE)
_AFTER_GRACE_S = 5.0


def may_finish_upload(stop: job.EndReason.ValueType, order: AllocationOrder) -> bool:
    """Whether an upload that is making progress may outlast the stop's grace."""
    return not order.is_awaited and stop not in (job.END_REASON_PREEMPTED, job.END_REASON_CANCELLED)


def time_past_grace_s(
    cause: Outcome, stop: job.EndReason.ValueType, order: AllocationOrder
) -> float:
    has_grace = order.HasField("grace")
    if may_finish_upload(stop, order):
        return math.inf
    if stop in _GIVING_WAY:
        # With no grace, as long as its ranks could have taken to die.
        return 0 if has_grace else leases.KILL_AFTER_S
    if cause.reason == job.END_REASON_COMPLETED:
        return math.inf
    return _AFTER_GRACE_S if has_grace else leases.CLEANUP_S


def cut_short(cause: Outcome, stop: job.EndReason.ValueType) -> Outcome:
    """A job must not lose its results for good because another needed its GPUs."""
    if cause.reason != job.END_REASON_COMPLETED or stop not in _GIVING_WAY:
        return cause
    message = "Its ranks had finished, but it had to give way before its outputs were stored."
    return Outcome(reason=stop, message=message)


def storage_failure(workers: Sequence[WorkerState], *, has_save: bool) -> Outcome | None:
    """For a gang whose ranks have finished: its failure, if their results are not in the store."""
    has_results = has_save or any(worker.report.has_results for worker in workers)
    for worker in workers:
        report, reason = worker.report, job.END_REASON_FILES_NOT_STORED
        if report.storing_files and worker.lost:
            reason, problem = job.END_REASON_NODE_LOST, "was lost before it had stored its files."
        elif report.storing_files:
            reason, problem = job.END_REASON_STORAGE_LOST, "stalled while it stored its files."
        elif report.files_error:
            reason = job.END_REASON_STORAGE_LOST if report.files_outage else reason
            problem = report.files_error
        elif report.over_limit and not has_results:
            problem = report.over_limit
        else:
            continue
        message = f"Every rank exited with code 0. {worker.name} {problem}"
        return Outcome(reason=reason, message=message, worker=worker.index if worker.lost else None)
    return None
