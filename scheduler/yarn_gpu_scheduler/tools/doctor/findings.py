"""What a check finds."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace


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


def ok(message: str) -> Finding:
    return Finding(Result.OK, message)


def warning(message: str, *fixes: Fix) -> Finding:
    return Finding(Result.WARNING, message, fixes)


def failed(message: str, *fixes: Fix) -> Finding:
    return Finding(Result.FAILED, message, fixes)


def unknown(message: str) -> Finding:
    return Finding(Result.UNKNOWN, message)


def grouped(by_node: Mapping[str, Finding], named: Callable[[list[str]], str]) -> Iterator[Finding]:
    """Report equal findings once, with their nodes in place of `{nodes}`."""
    for finding in dict.fromkeys(by_node.values()):
        nodes = named([name for name, own in by_node.items() if own == finding])
        yield replace(finding, message=finding.message.replace("{nodes}", nodes))
