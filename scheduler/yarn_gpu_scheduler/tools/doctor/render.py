"""A report as text for people, and as JSON."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import msgspec

from yarn_gpu.base.output import table
from yarn_gpu.base.units import counted, format_size
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu_scheduler.tools.doctor.examination import Report
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Result
from yarn_gpu_scheduler.tools.doctor.trial import NodeReport

_WIDTH = 100
_INDENT = 30


def passed(report: Report) -> bool:
    return all(finding.result is not Result.FAILED for finding in report.findings)


def plain(report: Report) -> dict[str, Any]:
    return {
        "ok": passed(report),
        "findings": [{"check": finding.check, **asdict(finding)} for finding in report.findings],
        "nodes": list(map(_plain_node, report.nodes)),
    }


def _plain_node(node: NodeReport) -> dict[str, Any]:
    gpus = list(map(to_plain, node.gpus))
    return vars(node) | {"gpus": gpus, "workers": msgspec.to_builtins(node.workers)}


def text(report: Report) -> Iterator[str]:
    unseen: dict[str, list[str]] = {}
    for finding in report.findings:
        if finding.result is Result.UNKNOWN:
            unseen.setdefault(finding.message, []).append(finding.check)
        else:
            yield from _finding(finding)
    if report.nodes:
        yield ""
        heading = ("NODE", "GPUS TESTED", "PYTHON3", "GLIBC", "REACHED")
        yield from table([heading, *map(_row, report.nodes)])
    for cause, checks in unseen.items():
        yield ""
        yield from _wrapped(
            f"Could not check {', '.join(dict.fromkeys(checks))}. {cause}", "", "  "
        )
    count = Counter(finding.result for finding in report.findings)
    yield ""
    yield (
        f"{counted(count[Result.FAILED], 'failure')}, {counted(count[Result.WARNING], 'warning')}, "
        f"{count[Result.UNKNOWN]} not checked."
    )


def _finding(finding: Finding) -> Iterator[str]:
    lead = f"{finding.result:<8} {finding.check} ".ljust(_INDENT)
    yield from _wrapped(finding.message, lead, " " * _INDENT)
    place = None
    for fix in finding.fixes:
        if place != (place := (fix.file, fix.where)):
            yield f"{'':{_INDENT}}In {fix.file} on {fix.where}, set"
        yield f"{'':{_INDENT}}  {fix.setting} = {fix.value}"


def _wrapped(words: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        " ".join(words.split()),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _row(node: NodeReport) -> tuple[str, ...]:
    kinds = Counter(
        (gpu.model or "unknown model")
        + (f", {format_size(gpu.memory_mib)}" if gpu.memory_mib else "")
        for gpu in node.gpus
    )
    gpus = "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
    others = len(node.reached) + len([name for name in node.unreached if name != node.name])
    glibc = (node.workers[0].glibc or "none").removeprefix("glibc ")
    return node.name, gpus, node.python or "none", glibc, f"{len(node.reached)} of {others}"
