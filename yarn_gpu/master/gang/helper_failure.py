"""Decides whether a helper's failure ends the attempt. Pure.

Helpers such as Dask's workers die when their server closes, which is a moment before the server's
own process exits. So a helper's failure counts only if the other roles do not finish soon after.
"""

import math
from collections.abc import Sequence

from yarn_gpu.master.gang.ending import ROOT_CAUSE_WAIT_S
from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.v1.gang_pb2 import Outcome

# How long the other roles get to finish.
FINISH_WAIT_S = 10.0


class HelperFailure:
    """Holds the first failure of a helper back for a short time, by the listening clock."""

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self._is_secondary = False
        self._due_s = math.inf

    def note(self, outcome: Outcome, now_s: float, run_s: float, *, is_secondary: bool) -> None:
        """`run_s` is how long the attempt has run."""
        if self.outcome is None or (self._is_secondary and not is_secondary):
            self.outcome, self._is_secondary = outcome, is_secondary
            # A helper that fails at its start has not served the job, however soon that ends.
            wait_s = max(min(FINISH_WAIT_S, run_s), ROOT_CAUSE_WAIT_S if is_secondary else 0)
            self._due_s = min(self._due_s, now_s + wait_s)

    def overdue(self, workers: Sequence[WorkerState]) -> Outcome | None:
        """Returns the failure once the wait is over, unless a silent worker may have caused it."""
        all_reported = all((worker.heard_s or 0) >= self._due_s for worker in workers)
        return self.outcome if all_reported else None

    def as_cause_of(self, later: Outcome) -> Outcome:
        """Returns the cause of the end, given that a rank of another role has failed too."""
        if self.outcome is None or self._is_secondary:
            return later
        cause = Outcome()
        cause.CopyFrom(self.outcome)
        cause.message += f" Another role failed too. {later.message}"
        return cause
