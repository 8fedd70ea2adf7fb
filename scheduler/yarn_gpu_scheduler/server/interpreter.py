"""Python's own settings, for a process that holds many objects and must answer promptly."""

import asyncio
import ctypes
import gc
import platform
import sys

from yarn_gpu_scheduler.core.scheduler import Scheduler

# From glibc's malloc.h.
_M_ARENA_MAX = -8
_COLLECT_EVERY_S = 0.1
_COLLECTIONS_A_CENSUS = 100
_GROWTH = 0.25
# A little more than a job takes, and than its allocation and its master's stream add.
_BLOCKS_A_JOB = 40
_BLOCKS_AN_ALLOCATION = 250


def tune() -> None:
    # The event loop gives up the interpreter at each system call, dozens of times in one RPC.
    # By default a busy thread, such as a poll of YARN, would keep it for 5 ms each time.
    sys.setswitchinterval(0.0002)
    if platform.libc_ver()[0] == "glibc":
        # Or each thread would keep what it has freed for itself.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


async def keep_collecting(core: Scheduler) -> None:
    """Finds garbage by the clock, a little at a time.

    Python goes by how many objects there are, which thousands of streams keep level while they
    replace theirs. So it collects seldom and for long, and then takes that turnover for growth.
    """

    def expected() -> int:
        return _BLOCKS_A_JOB * len(core.jobs) + _BLOCKS_AN_ALLOCATION * len(core.cluster.holders)

    gc.freeze()
    gc.set_threshold(50_000, 10, 2**30)
    blocks, of_jobs = sys.getallocatedblocks(), expected()
    while True:
        for _ in range(_COLLECTIONS_A_CENSUS):
            await asyncio.sleep(_COLLECT_EVERY_S)
            gc.collect(1)
        # This one visits every job, for a third of a second at 12,000, so new jobs are no cause
        # for it. With another allocator than Python's there is no count.
        unexplained = sys.getallocatedblocks() - blocks - (expected() - of_jobs)
        if not blocks or unexplained >= _GROWTH * blocks:
            gc.collect()
            blocks, of_jobs = sys.getallocatedblocks(), expected()
