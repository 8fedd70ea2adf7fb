"""The scheduler's order to stop a gang, and the grace that the gang gets to save. Pure."""

import math

from yarn_gpu.protocol import leases
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.master_pb2 import AllocationOrder

# How long ranks that have saved for a stop get to exit by themselves.
EXIT_WAIT_S = 5.0
_AFTER_GRACE_S = 5.0


class Stop:
    """Knows whether and why the gang must stop, and by when. Times are by the working clock."""

    def __init__(self) -> None:
        # The scheduler's latest order, which has the grace.
        self.order = AllocationOrder()
        # Unspecified, and so false, until a stop begins.
        self.reason = job.END_REASON_UNSPECIFIED
        self.grace_end_s = math.inf
        # When ranks that have saved are ended, unless they have exited by then.
        self.exit_deadline_s = math.inf
        self.kills_ranks = False
        self.is_out_of_grace = False

    @property
    def has_grace(self) -> bool:
        return self.order.HasField("grace")

    @property
    def grace_s(self) -> float:
        return self.order.grace.ToNanoseconds() / 1e9

    @property
    def gives_way(self) -> bool:
        """Another job waits for the GPUs. Preemption late in a slice counts as the slice's end."""
        if self.reason == job.END_REASON_RESIZED:
            return self.order.is_awaited
        return self.reason in (job.END_REASON_PREEMPTED, job.END_REASON_TIME_SLICE)

    @property
    def may_finish_upload(self) -> bool:
        """Whether an upload that is making progress may outlast the grace."""
        is_urgent = self.reason in (job.END_REASON_PREEMPTED, job.END_REASON_CANCELLED)
        return not (self.order.is_awaited or is_urgent)

    def begin(self, reason: job.EndReason.ValueType, now_s: float) -> None:
        """A later order may change the reason or cut the grace, but never lengthen it."""
        self.reason = reason
        self.grace_end_s = min(self.grace_end_s, now_s + self.grace_s)

    def ranks_saved(self, now_s: float) -> None:
        self.exit_deadline_s = min(self.exit_deadline_s, now_s + EXIT_WAIT_S)

    def is_overdue(self, now_s: float) -> bool:
        """The grace has ended, and the gang has yet to be cut short for that."""
        return self.has_grace and now_s >= self.grace_end_s and not self.is_out_of_grace

    def upload_deadline_s(self, *, completed: bool) -> float:
        """Until when workers may go on storing their files after their ranks have ended."""
        if self.may_finish_upload or (completed and not self.gives_way):
            return math.inf
        if self.gives_way:
            # Without a grace, the upload gets the time that the ranks could have taken to die.
            return self.grace_end_s + (0 if self.has_grace else leases.KILL_AFTER_S)
        return self.grace_end_s + (_AFTER_GRACE_S if self.has_grace else leases.CLEANUP_S)
