"""Expected failures. Each message names the cause and the next step; bugs keep their traceback."""

import contextlib
from collections.abc import Iterator


class YarnGpuError(Exception):
    """Something was refused or failed. `reason` is stable, so nobody has to parse prose."""

    exit_code = 1
    reason = "FAILED"

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        if reason:
            self.reason = reason


class BadInputError(YarnGpuError):
    """A file, flag or request is wrong in itself."""

    exit_code = 2
    reason = "BAD_INPUT"


class UnreachableError(YarnGpuError):
    """No scheduler answered."""

    exit_code = 3
    reason = "UNREACHABLE"


class NotFoundError(YarnGpuError):
    """There is no such job, checkpoint, queue or the like."""


class AccessError(YarnGpuError):
    """The scheduler does not know the caller, or does not allow the call."""


class JobFailedError(YarnGpuError):
    """The job failed or was cancelled. `reason` is the job's."""


class DeadlineError(YarnGpuError):
    """The caller's time ran out."""

    exit_code = 4
    reason = "DEADLINE_PASSED"


class WaitTimeoutError(DeadlineError):
    """The job had not ended when the caller stopped waiting."""

    reason = "WAIT_TIMED_OUT"


def from_os(error: OSError) -> YarnGpuError:
    """A full disk or a folder that cannot be written is not a bug of ours."""
    return YarnGpuError(str(error), reason="OS_ERROR")


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os(error) from error
