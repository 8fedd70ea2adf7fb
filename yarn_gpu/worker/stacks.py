"""Where a rank is, asked by a signal that Python's faulthandler answers."""

import asyncio
import itertools
import re
from pathlib import Path

from yarn_gpu.threads import in_thread
from yarn_gpu.training._hosts import STACK_SIGNAL
from yarn_gpu.v1.worker_pb2 import RankStack
from yarn_gpu.worker.processes import send

_WAIT_S = 2.0
_POLL_S = 0.1
_MOST_BYTES = 256 << 10
_FRAMES_KEPT = 20
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
# The calls of torch, mpi4py and our own library in which one rank waits for the others.
_COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|all_?to_?all|barrier|broadcast|bcast|reduce_scatter|\.(i?recv|gather"
    r"|scatter|reduce|waitall)\(|_engine_run_backward|distributed_c10d|yarn_gpu/training/",
    re.IGNORECASE,
)


async def take_stack(rank: int, pid: int, file: Path) -> tuple[RankStack, list[str]]:
    """Its main thread for the master, and all its threads for the log."""
    start = size = file.stat().st_size if file.exists() else 0
    send([pid], STACK_SIGNAL)
    for _ in range(round(_WAIT_S / _POLL_S)):
        await asyncio.sleep(_POLL_S)
        before, size = size, file.stat().st_size if file.exists() else 0
        if start < size == before:
            break
    else:
        return RankStack(rank=rank), []
    return await in_thread(_read, rank, file, start)


def _read(rank: int, file: Path, start: int) -> tuple[RankStack, list[str]]:
    with file.open("rb") as source:
        source.seek(start)
        text = source.read(_MOST_BYTES).decode(errors="replace")
    # The oldest thread comes last, with its innermost frame first.
    frames = _FRAME.findall(text.strip().rpartition("\n\n")[2])[:_FRAMES_KEPT]
    lines = [f"{path}:{number} in {name}" for path, number, name in frames]
    if frames:
        code = source_line(Path("work", frames[0][0]), int(frames[0][1]))[:120]
        lines[0] = f"{lines[0]}: {code}".rstrip(": ")
    waits = bool(lines and _COLLECTIVE.search(lines[0]))
    stack = RankStack(rank=rank, frames=[line[-300:] for line in lines[::-1]], in_collective=waits)
    return stack, [line for line in text.splitlines() if line]


def source_line(path: Path, number: int) -> str:
    """A call into C has no frame of its own, so only the line shows what it is."""
    try:
        if not (number and path.is_file()):
            return ""
        with path.open(errors="replace") as source:
            return next(itertools.islice(source, number - 1, None), "").strip()
    except OSError:
        return ""
