"""Collects the stacks of a running job's ranks, for `yarn-gpu stacks`."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from yarn_gpu.base.threads import in_thread
from yarn_gpu.v1.debug_pb2 import Stack
from yarn_gpu.v1.gang_pb2 import WorkerStacks
from yarn_gpu.worker.processes import procfs
from yarn_gpu.worker.processes.shims import Shims
from yarn_gpu.worker.processes.stack_signal import TIMEOUT_S, pythons_below, take_stack

_MAX_ANSWER_BYTES = 1 << 20


async def dump_stacks(shims: Shims, mask: Callable[[str], str]) -> WorkerStacks:
    tree, ranks = await in_thread(procfs.ProcessTree), sorted(shims.ranks)
    found = await asyncio.gather(
        *(
            in_thread(_of_rank, tree, shims.rank_pids.get(rank), shims.stack_file(rank), mask)
            for rank in ranks
        )
    )
    answer = WorkerStacks()
    for rank, stacks in zip(ranks, found, strict=True):
        for stack in stacks:
            if same := next((group for group in answer.groups if group.stack == stack), None):
                same.ranks.extend({rank} - set(same.ranks))
            elif answer.ByteSize() < _MAX_ANSWER_BYTES:
                answer.groups.add(ranks=[rank], stack=stack)
    return answer


def _of_rank(
    tree: procfs.ProcessTree, shim: int | None, file: Path, mask: Callable[[str], str]
) -> list[Stack]:
    if shim is None:
        return [Stack(missing="It has exited, or has yet to start.")]
    if not procfs.all_pids():
        return [Stack(missing="Stacks can be taken only on Linux.")]
    pythons = pythons_below(tree, shim, file)
    if not pythons:
        names = (
            ", ".join(sorted(set(map(procfs.name_of, tree.below(shim))) - {""})[:5]) or "nothing"
        )
        missing = f"It runs {names}: no Python 3, or one that ignores PYTHONPATH."
        return [Stack(missing=mask(missing))]
    children = {child for pid in pythons for child in tree.below(pid)}
    stacks, until_s = [], time.monotonic() + TIMEOUT_S
    for pid in pythons:
        stack = Stack(child=pid in children, frames=take_stack(pid, file, until_s, mask))
        if not stack.frames:
            stack.missing = (
                "It did not answer. It may be stopped, be inside a driver, or handle SIGURG."
            )
        stacks.append(stack)
    return stacks
