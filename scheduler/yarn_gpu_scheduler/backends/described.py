"""What the configuration adds to a backend's knowledge of its nodes."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from yarn_gpu_scheduler.config.file import Node
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.jobs import Gpu


def described(report: NodeReport, patterns: Mapping[str, Node]) -> NodeReport:
    """Add the configured facts to a node's report. A later pattern overrides an earlier one."""
    for node in _matching(report.name, patterns):
        report = replace(
            report,
            rack=node.rack or report.rack,
            label=node.label or report.label,
            gpu_model=node.gpu_model or report.gpu_model,
            gpu_memory_mib=node.gpu_memory_mib or report.gpu_memory_mib,
        )
    return report


def described_gpus(name: str, patterns: Mapping[str, Node]) -> int:
    counts = [node.gpus for node in _matching(name, patterns) if node.gpus is not None]
    return counts[-1] if counts else 0


def _matching(name: str, patterns: Mapping[str, Node]) -> list[Node]:
    host = name.partition(":")[0]
    return [
        node
        for pattern, node in patterns.items()
        if fnmatchcase(name, pattern) or fnmatchcase(host, pattern)
    ]


def with_described_model(gpus: tuple[Gpu, ...], model: str) -> tuple[Gpu, ...]:
    """Name simulated GPUs after the model that the configuration gives their node."""
    return tuple(
        replace(gpu, model=f"Simulated {model}") if gpu.simulated and model else gpu for gpu in gpus
    )
