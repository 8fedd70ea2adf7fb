"""Decides which of the faults that the workers report is the cause of a gang's end. Pure."""

import math
from collections.abc import Sequence

from yarn_gpu.master.gang.clock import GangClock
from yarn_gpu.master.gang.stalls import StallDetector
from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.worker_pb2 import Fault

# How long a secondary failure, such as a broken connection, waits for the fault that caused it.
_ROOT_CAUSE_WAIT_S = 3.0
# How long the other roles get to finish after a helper has failed.
FINISH_WAIT_S = 10.0


class RootCause:
    """Passes on a fault that explains itself, and holds back one that may follow from another.

    Those held back are a collective's timeout, a secondary failure and a helper's failure.
    """

    def __init__(
        self, workers: Sequence[WorkerState], clock: GangClock, stall_timeout_s: float | None
    ) -> None:
        self._workers = workers
        self._clock = clock
        self._stalls = StallDetector(stall_timeout_s)
        self._helper = _HelperFailure()
        self._secondary: Outcome | None = None
        # By the listening clock.
        self._secondary_due_s = math.inf

    @property
    def want_stacks(self) -> bool:
        return self._stalls.want_stacks

    @property
    def helper_failure(self) -> Outcome | None:
        return self._helper.outcome

    def take(self, worker: WorkerState, fault: Fault, run_s: float) -> Outcome | None:
        """The cause of the end, if this fault decides it. The attempt has run for `run_s`."""
        message = worker.with_role(fault.message)
        outcome = Outcome(reason=fault.reason, message=message, worker=worker.index)
        if fault.HasField("failure"):
            outcome.failure.CopyFrom(fault.failure)
        is_crash = fault.reason == job.END_REASON_RANK_FAILED
        is_timeout = fault.reason == job.END_REASON_STALLED
        if worker.slot.helper and (is_crash or is_timeout):
            self._helper.note(outcome, self._clock.listening_s, run_s, is_secondary=fault.echo)
        elif is_timeout:
            self._stalls.note_timeout(outcome, self._clock.working_s)
        elif self._stalls.timeout and (fault.echo or is_crash):
            pass  # Once one rank's collective has timed out, the others fail in many ways.
        elif fault.echo:
            self._note_secondary(outcome)
        else:
            return self._helper.as_cause_of(outcome) if is_crash else outcome
        return None

    def _note_secondary(self, failure: Outcome) -> None:
        known = self._secondary
        # A rank's own failure says more than its launcher's.
        if known is None or (failure.HasField("failure") and not known.HasField("failure")):
            self._secondary = failure
            self._secondary_due_s = self._clock.listening_s + _ROOT_CAUSE_WAIT_S

    def overdue_failure(self, *, ranks_are_leaving: bool) -> Outcome | None:
        """A failure that was held back, once every worker has had time to report its cause."""
        if self._stalls.timeout:
            return self._stalls.explain_timeout(self._workers, self._clock.working_s)
        if self._secondary and _have_reported(self._workers, self._secondary_due_s):
            return self._helper.as_cause_of(self._secondary)
        # Once the others have been told to exit, their helpers may lose them at any moment.
        return None if ranks_are_leaving else self._helper.overdue(self._workers)

    def find_stall(self, *, publishing: bool) -> Outcome | None:
        """Ranks that take no step have stalled, unless a failure is about to explain that."""
        if self._stalls.timeout or self._secondary:
            return None
        return self._stalls.check(self._workers, self._clock.working_s, publishing=publishing)


class _HelperFailure:
    """Holds the first failure of a helper back for a short time, by the listening clock.

    Helpers such as Dask's workers die when their server closes, a moment before the server's own
    process exits. So a helper's failure counts only if the other roles do not finish soon after.
    """

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self._is_secondary = False
        self._due_s = math.inf

    def note(self, outcome: Outcome, now_s: float, run_s: float, *, is_secondary: bool) -> None:
        """`run_s` is how long the attempt has run."""
        if self.outcome is None or (self._is_secondary and not is_secondary):
            self.outcome, self._is_secondary = outcome, is_secondary
            # A helper that fails at its start has not served the job, however soon that ends.
            wait_s = max(min(FINISH_WAIT_S, run_s), _ROOT_CAUSE_WAIT_S if is_secondary else 0)
            self._due_s = min(self._due_s, now_s + wait_s)

    def overdue(self, workers: Sequence[WorkerState]) -> Outcome | None:
        """Returns the failure once the wait is over, unless a silent worker may have caused it."""
        return self.outcome if _have_reported(workers, self._due_s) else None

    def as_cause_of(self, later: Outcome) -> Outcome:
        """Returns the cause of the end, given that a rank of another role has failed too."""
        if self.outcome is None or self._is_secondary:
            return later
        cause = Outcome()
        cause.CopyFrom(self.outcome)
        cause.message += f" Another role failed too. {later.message}"
        return cause


def _have_reported(workers: Sequence[WorkerState], since_s: float) -> bool:
    return all((worker.heard_s or 0) >= since_s for worker in workers)
