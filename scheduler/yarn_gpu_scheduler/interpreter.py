"""Python's own settings, for a process that holds many objects and must answer promptly."""

import ctypes
import gc
import platform
import sys

# From glibc's malloc.h.
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def tune() -> None:
    # The event loop gives up the interpreter at each system call, dozens of times in one RPC.
    # By default a busy thread, such as a poll of YARN, would keep it for 5 ms each time.
    sys.setswitchinterval(0.001)
    # With thousands of streams even a young collection takes 20 ms, and each poll of YARN makes
    # enough passing objects to start one. A full one visits every job.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Or each thread would keep what it has freed for itself.
        mallopt(_M_ARENA_MAX, 1)
        # Each TLS connection has buffers of 16 KiB, and uses a page of each. Mapped by themselves,
        # the other pages cost nothing.
        mallopt(_M_MMAP_THRESHOLD, 16_000)
