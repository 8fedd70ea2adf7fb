"""What a check finds, and how one is run."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from yarn_gpu.base.threads import start_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.hadoop.replies import SHAPE_ERRORS

T = TypeVar("T")
Subject = TypeVar("Subject")
_NAMED = 3


class Result(enum.StrEnum):
    OK = "OK"
    # Jobs run, but some are held back, or less safe than they could be.
    WARNING = "WARNING"
    # Jobs do not start, or are killed.
    FAILED = "FAILED"
    UNKNOWN = "UNKNOWN"


@dataclass(frozen=True)
class Fix:
    """A setting that the operator should change."""

    file: str
    # The machines whose copy of the file matters.
    where: str
    setting: str
    value: str


@dataclass(frozen=True)
class Finding:
    """One result of a check, with the fixes for it."""

    result: Result
    message: str
    fixes: tuple[Fix, ...] = ()
    check: str = ""


class CannotCheckError(Exception):
    """What a check needs cannot be seen from here. The message says why."""


def ok(message: str) -> Finding:
    return Finding(Result.OK, message)


def warning(message: str, *fixes: Fix) -> Finding:
    return Finding(Result.WARNING, message, fixes)


def failed(message: str, *fixes: Fix) -> Finding:
    return Finding(Result.FAILED, message, fixes)


def unknown(message: str) -> Finding:
    return Finding(Result.UNKNOWN, message)


def run_check(
    name: str, check: Callable[[Subject], Iterable[Finding]], subject: Subject
) -> list[Finding]:
    """Run one check. If it fails halfway, keep its findings so far and add the failure."""
    findings = []
    try:
        for finding in check(subject):
            findings.append(finding)
    except CannotCheckError as error:
        findings.append(unknown(str(error)))
    except YarnGpuError as error:
        findings.append(failed(str(error)))
    except SHAPE_ERRORS as error:
        findings.append(unknown(f"A reply or a file has a form that is not known: {error!r}."))
    return [replace(one, check=name) for one in findings]


def within(timeout_s: float, call: Callable[[], T]) -> T:
    """Give up on a call with TimeoutError, since Hadoop's clients retry for many minutes."""
    return start_thread(call).result(timeout_s)


def some(names: Iterable[str]) -> str:
    """Join a few names and count the rest, so that a message stays short on a large cluster."""
    names = list(names)
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")
