"""Takes the stack of a Python process, through a signal that faulthandler answers.

That needs no GIL, so it works inside a collective too. Only the main thread is read, since reading
others as they run can crash Python. Calls block.
"""

import contextlib
import ctypes
import fcntl
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from yarn_gpu.training._worker_link import STACK_SIGNAL
from yarn_gpu.v1.debug_pb2 import Frame
from yarn_gpu.v1.worker_pb2 import RankStack
from yarn_gpu.worker.processes.procfs import ProcessTree, is_blocking, send

# The first timeout is for all the processes of a rank, and the second for each one.
TIMEOUT_S = 4.5
_EACH_S = 2.0
_POLL_S = 0.02
_MAX_BYTES = 128 << 10
_FRAMES_KEPT = 20
_MAX_PROCESSES = 32
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)$', re.MULTILINE)
# The calls of torch, mpi4py and our own library in which one rank waits for the others. NCCL's
# calls return at once, so under it a rank waits where it next needs a result from its GPU.
_COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|all_?to_?all|barrier|broadcast|bcast|reduce_scatter|\.(i?recv|gather"
    r"|scatter|reduce|waitall)\(|_engine_run_backward|distributed_c10d|yarn_gpu/training/"
    r"|synchronize\(|\.(item|tolist|cpu)\(\)",
    re.IGNORECASE,
)


def pythons_below(tree: ProcessTree, shim: int, file: Path) -> list[int]:
    """The processes of a rank that answer the signal in `file`, parents first."""
    file = file.resolve()
    pythons = [pid for pid in tree.below(shim) if _writes_to(pid, file)][:_MAX_PROCESSES]
    children = {child for pid in pythons for child in tree.below(pid)}
    return sorted(pythons, key=children.__contains__)


def _writes_to(pid: int, file: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if os.readlink(entry) == str(file):
                    return True
    return False


def take_stack(pid: int, file: Path, until_s: float, mask: Callable[[str], str]) -> list[Frame]:
    """The frames, innermost last. There are none if the process did not answer by `until_s`."""
    return list(_frames(pid, _ask(pid, file, until_s), mask))


def stalled_stack(
    rank: int, pid: int, file: Path, mask: Callable[[str], str], until_s: float | None = None
) -> tuple[RankStack, list[str]]:
    """A stalled rank's stack, as a message for the master and as lines for the log."""
    frames = take_stack(pid, file, until_s or time.monotonic() + TIMEOUT_S, mask)
    lines = [f"{frame.file}:{frame.line} in {frame.function}" for frame in frames]
    if frames and frames[-1].source:
        lines[-1] += f": {frames[-1].source}"
    waits = bool(lines and _COLLECTIVE.search(lines[-1]))
    kept = [line[-300:] for line in lines[-_FRAMES_KEPT:]]
    return RankStack(rank=rank, frames=kept, in_collective=waits), [f"  {line}" for line in lines]


def _ask(pid: int, file: Path, until_s: float) -> str:
    with contextlib.suppress(OSError), file.open("r+b") as answer:
        # A rank's processes share one file, so only one is asked at a time.
        fcntl.flock(answer, fcntl.LOCK_EX)
        if time.monotonic() >= until_s:
            return ""
        answer.truncate()
        _signal_main_thread(pid)
        text, until_s = b"", min(until_s, time.monotonic() + _EACH_S)
        while time.monotonic() < until_s:
            time.sleep(_POLL_S)
            # A process that has lost its core in the middle of its answer adds nothing for a while.
            if is_blocking(pid, STACK_SIGNAL):
                continue
            before, text = text, os.pread(answer.fileno(), _MAX_BYTES, 0)
            if text == before and text.endswith(b"\n") and b"Stack (" in text:
                return text.decode(errors="replace").rpartition("Stack (")[2]
    return ""


def _signal_main_thread(pid: int) -> None:
    """Any thread may take a signal that is sent to the process, and would answer for itself."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, STACK_SIGNAL)
    else:
        # As on macOS, or before glibc 2.30.
        send([pid], STACK_SIGNAL)


def _frames(pid: int, text: str, mask: Callable[[str], str]) -> Iterator[Frame]:
    cwd = own if (own := Path(f"/proc/{pid}/cwd")).exists() else Path("work")
    for escaped, number, function in reversed(_FRAME.findall(text)):
        path, line = _unescaped(escaped), int(number) if number.isdecimal() else 0
        source = mask(_source_line(cwd / path, line))[:120]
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


def _source_line(path: Path, number: int) -> str:
    """A call into C has no frame of its own, so only the line shows what it is."""
    try:
        if not (number and path.is_file()):
            return ""
        with path.open(errors="replace") as source:
            return next(itertools.islice(source, number - 1, None), "").strip()
    except OSError:
        return ""
