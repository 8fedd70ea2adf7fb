"""Where the ranks of a running job are, for `yarn-gpu stacks`.

Each Python process of a rank writes the stack of its main thread on a signal. Unlike stacks.py,
which is for a job that is given up, this leaves the other threads out: reading them as they run
can crash Python.
"""

import asyncio
import contextlib
import os
import re
import signal
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from yarn_gpu.threads import in_thread
from yarn_gpu.v1.debug_pb2 import Frame, Stack
from yarn_gpu.v1.gang_pb2 import WorkerStacks
from yarn_gpu.worker import processes
from yarn_gpu.worker.shims import Shims
from yarn_gpu.worker.stacks import source_line

# As in rank_path/sitecustomize.py. It does nothing to a process that has dropped our handler.
_SIGNAL = signal.SIGWINCH
_ALL_S = 4.0
_EACH_S = 1.5
_POLL_S = 0.02
_MOST_PROCESSES = 32
_MOST_BYTES = 128 << 10
_MOST_ANSWER_BYTES = 1 << 20
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)$', re.MULTILINE)
# A rank's processes share one file, so only one is asked at a time.
_turns: "weakref.WeakKeyDictionary[Shims, asyncio.Lock]" = weakref.WeakKeyDictionary()


async def whereabouts(shims: Shims, mask: Callable[[str], str]) -> WorkerStacks:
    async with _turns.setdefault(shims, asyncio.Lock()):
        tree, ranks = await in_thread(processes.ProcessTree), sorted(shims.ranks)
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
            elif answer.ByteSize() < _MOST_ANSWER_BYTES:
                answer.groups.add(ranks=[rank], stack=stack)
    return answer


def _of_rank(
    tree: processes.ProcessTree, shim: int | None, file: Path, mask: Callable[[str], str]
) -> list[Stack]:
    if shim is None:
        return [Stack(missing="It has exited, or has yet to start.")]
    if not processes.all_pids():
        return [Stack(missing="Stacks can be taken only on Linux.")]
    below = list(tree.below(shim))
    pythons = [pid for pid in below if _writes_to(pid, file)][:_MOST_PROCESSES]
    if not pythons:
        names = ", ".join(sorted(set(_names(below)))[:5]) or "nothing"
        missing = f"It runs {names}: no Python 3, or one that ignores PYTHONPATH."
        return [Stack(missing=mask(missing))]
    children = {child for pid in pythons for child in tree.below(pid)}
    stacks, until_s = [], time.monotonic() + _ALL_S
    for pid in sorted(pythons, key=children.__contains__):
        if (left_s := until_s - time.monotonic()) > 0:
            stack = Stack(child=pid in children)
            stack.frames.extend(_frames(pid, _ask(pid, file, min(left_s, _EACH_S)), mask))
            if not stack.frames:
                stack.missing = (
                    "It did not answer. It may be stopped, be inside a driver, or handle SIGWINCH."
                )
            stacks.append(stack)
    return stacks


def _writes_to(pid: int, file: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if os.readlink(entry) == str(file):
                    return True
    return False


def _names(pids: list[int]) -> Iterator[str]:
    for pid in pids:
        with contextlib.suppress(OSError):
            yield Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()


def _ask(pid: int, file: Path, patience_s: float) -> str:
    with contextlib.suppress(OSError), file.open("r+b") as answer:
        answer.truncate()
        processes.send([pid], _SIGNAL)
        size, until_s = 0, time.monotonic() + patience_s
        while time.monotonic() < until_s:
            time.sleep(_POLL_S)
            before, size = size, os.fstat(answer.fileno()).st_size
            if 0 < size == before:
                return answer.read(_MOST_BYTES).decode(errors="replace").rpartition("Stack (")[2]
    return ""


def _frames(pid: int, text: str, mask: Callable[[str], str]) -> Iterator[Frame]:
    for escaped, number, function in reversed(_FRAME.findall(text)):
        path, line = _unescaped(escaped), int(number) if number.isdecimal() else 0
        source = mask(source_line(Path(f"/proc/{pid}/cwd", path), line))[:120]
        # Each container has a folder of its own, which would make equal stacks differ.
        for folder in (Path("work").absolute(), Path.cwd()):
            path = path.removeprefix(f"{folder}/")
        yield Frame(file=mask(path), line=line, function=mask(_unescaped(function)), source=source)


def _unescaped(text: str) -> str:
    """faulthandler writes only ASCII."""

    def character(match: re.Match[str]) -> str:
        code = int(match[0][2:], 16)
        return chr(code) if code < 0x110000 and chr(code).isprintable() else match[0]

    return re.sub(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}", character, text)
