"""Nodes as text for people."""

from collections.abc import Callable, Sequence

from yarn_gpu.base.output import table
from yarn_gpu.base.units import some
from yarn_gpu.cli.render.workers import resources
from yarn_gpu.v1.api_pb2 import Node, NodeState

_JOBS_PER_NODE = 4
_NODE_FACTS: dict[str, Callable[[Node], str]] = {
    "RACK": lambda node: "" if node.rack == "/default-rack" else node.rack,
    "LABEL": lambda node: node.label,
    "GPU MODEL": lambda node: node.gpu_model,
    "GPU MEMORY": lambda node: _memory(node.gpu_memory_mib) if node.gpu_memory_mib else "",
}


def headline(node: Node) -> list[str]:
    jobs = f" Jobs on it: {', '.join(node.job_ids)}." if node.job_ids else ""
    return [f"Node {node.name}: {_state(node)}. {node.message}".rstrip() + jobs]


def node_table(nodes: list[Node]) -> list[str]:
    header = ("NODE", "GPUS FREE", "CPUS FREE", "MEMORY FREE", "OTHER APPLICATIONS", "JOBS")
    columns = [[title, *map(cell, nodes)] for title, cell in _NODE_FACTS.items()]
    if any(node.message for node in nodes):
        columns.insert(0, ["STATE", *map(_state, nodes)])
    # A column is shown only if some node has a value for it.
    known = [[cell or "-" for cell in column] for column in columns if any(column[1:])]
    rows = zip([header, *map(_node_row, nodes)], *known, strict=True)
    notes = [f"{node.name}: {node.message}" for node in nodes if node.message]
    lines = table([row[0], *facts, *row[1:]] for row, *facts in rows)
    return [*lines, "", *notes] if notes else lines


def _node_row(node: Node) -> Sequence[str]:
    free, total, other = node.free, node.total, node.other_use
    return (
        node.name,
        f"{free.gpus}/{total.gpus}" + (" (simulated)" if node.simulated else ""),
        f"{free.cpus}/{total.cpus}",
        f"{_memory(free.memory_mib)}/{_memory(total.memory_mib)}",
        resources(other) if other.ByteSize() else "-",
        some(node.job_ids, _JOBS_PER_NODE) or "-",
    )


def _state(node: Node) -> str:
    return NodeState.Name(node.state).removeprefix("NODE_STATE_")


def _memory(mib: int) -> str:
    """Format memory in GiB, rounded down so that it never shows more than there is."""
    return f"{mib * 10 // 1024 / 10:g}GiB"
