"""Notices when a worker's processes use more memory than YARN granted their container.

Without cgroups, YARN either checks nothing or adds up resident sets. That sum counts a page again
for each forked data loader, and also counts mapped files, which the kernel can drop at any time.
"""

import asyncio
import mmap
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from yarn_gpu.base.threads import in_thread
from yarn_gpu.worker.processes.procfs import ProcessTree

# skein sets this to the MiB that YARN granted. The local backend sets no limit.
LIMIT_VARIABLE = "SKEIN_RESOURCE_MEMORY"

_TICK_S = 0.5
# An exact measurement walks page tables, so each is followed by a pause in proportion to its cost.
_CORE_SHARE = 0.003
# While the node's memory fills up, so many measurements may come before their time.
_EARLY_MEASUREMENTS = 4
# Kernels before 5.3 give no sums by kind of memory, so each mapping is read.
_MAPPING = re.compile(
    rb"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \d+ *(.*)\n"
    rb"(?:.*\n)*?Pss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB",
    re.MULTILINE,
)
_SHARED_MEMORY = (b"/dev/shm/", b"/dev/zero", b"/memfd:", b"/SYSV", b"[anon_shmem:")
_NODE_USE = re.compile(rb"^(?:AnonPages|Shmem): +(\d+) kB", re.MULTILINE)


class Pace:
    """Decides when to measure: seldom, but at once if the node's use has grown enough to matter."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._due_s = self._may_advance_s = 0.0
        self._room_bytes = self._least_node_bytes = 0

    def is_due(self, now_s: float, node_bytes: int) -> bool:
        self._least_node_bytes = min(self._least_node_bytes, node_bytes)
        has_grown = node_bytes - self._least_node_bytes > self._room_bytes
        return now_s >= self._due_s - (self._may_advance_s if has_grown else 0)

    def measured(self, now_s: float, node_bytes: int, used_bytes: int, cost_s: float) -> None:
        pause_s = cost_s / _CORE_SHARE
        self._due_s = max(self._due_s, now_s) + pause_s
        self._may_advance_s = max(self._may_advance_s, _EARLY_MEASUREMENTS * pause_s)
        self._least_node_bytes = node_bytes
        self._room_bytes = max(self._limit_bytes - used_bytes, self._limit_bytes // 20)


async def until_over(limit_bytes: int) -> int:
    """Return the bytes that this process's descendants use, once that is more than the limit."""
    pace, was_over = Pace(limit_bytes), False
    while True:
        await asyncio.sleep(_TICK_S)
        node_bytes = sum(map(int, _NODE_USE.findall(_read("meminfo")))) << 10
        if not (was_over or pace.is_due(time.monotonic(), node_bytes)):
            continue
        used_bytes, cost_s = await in_thread(_measure, limit_bytes)
        # One measurement can be too high: until it runs its program, a child made by vfork shows
        # all of its parent's memory as its own.
        if was_over and used_bytes > limit_bytes:
            return used_bytes
        was_over = used_bytes > limit_bytes
        pace.measured(time.monotonic(), node_bytes, used_bytes, cost_s)


def _measure(limit_bytes: int) -> tuple[int, float]:
    """Return the use, or a cheap upper bound that is within the limit, and the CPU time taken."""
    start_s = time.thread_time()
    pids = ProcessTree().below(os.getpid())
    if (used_bytes := sum(map(_resident_bytes, pids))) > limit_bytes:
        used_bytes = used_by(pids)
    return used_bytes, time.thread_time() - start_s


def used_by(pids: Iterable[int]) -> int:
    """The bytes that the kernel cannot drop. A page that several processes share counts once."""
    shares = {pid: _share_bytes(pid) for pid in pids}
    # The share of a process that has ended meanwhile is also in those of the processes read later.
    return sum(min(share, _resident_bytes(pid)) for pid, share in shares.items())


def _share_bytes(pid: int) -> int:
    total_kib = 0
    for path, proportional, anonymous in _MAPPING.findall(_read(f"{pid}/smaps")):
        if path.startswith(_SHARED_MEMORY):
            total_kib += int(proportional)
        else:
            total_kib += min(int(proportional), int(anonymous))
    return total_kib << 10


def _resident_bytes(pid: int) -> int:
    pages = _read(f"{pid}/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def _read(name: str) -> bytes:
    try:
        return Path("/proc", name).read_bytes()
    except OSError:
        return b""
