"""Python's own settings, for a process that holds many objects and must answer promptly."""

import asyncio
import ctypes
import gc
import platform
import sys

# From glibc's malloc.h.
_M_ARENA_MAX = -8
_COLLECT_EVERY_S = 0.1
_COLLECTIONS_A_CENSUS = 100
_GROWTH = 1.25


def tune() -> None:
    # The event loop gives up the interpreter at each system call, dozens of times in one RPC.
    # By default a busy thread, such as a poll of YARN, would keep it for 5 ms each time.
    sys.setswitchinterval(0.0002)
    if platform.libc_ver()[0] == "glibc":
        # Or each thread would keep what it has freed for itself.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


async def keep_collecting() -> None:
    """Finds garbage by the clock, a little at a time.

    Python goes by how many objects there are, which thousands of streams keep level while they
    replace theirs. So it collects seldom and for long, and then takes that turnover for growth.
    """
    gc.freeze()
    gc.set_threshold(50_000, 10, 2**30)
    blocks = sys.getallocatedblocks()
    while True:
        for _ in range(_COLLECTIONS_A_CENSUS):
            await asyncio.sleep(_COLLECT_EVERY_S)
            gc.collect(1)
        # This one visits every job. With another allocator than Python's, both counts are 0.
        if sys.getallocatedblocks() >= _GROWTH * blocks:
            gc.collect()
            blocks = sys.getallocatedblocks()
