"""How long a gang that is being stopped may go on storing its outputs. Pure."""

import math

from yarn_gpu import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.gang_pb2 import Outcome

# Stops that another job waits for. A job that is preempted late in its slice gets the second.
_GIVING_WAY = (job.END_REASON_PREEMPTED, job.END_REASON_TIME_SLICE)
_AFTER_GRACE_S = 5.0


def time_past_grace_s(cause: Outcome, stop: job.EndReason.ValueType, has_grace: bool) -> float:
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
