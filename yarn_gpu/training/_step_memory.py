"""A few numbers that one rank and its worker share through a memory-mapped file.

The worker has to learn a rank's step without its help, since the rank may be inside a collective.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import struct
import time

# The rank writes its last step, and the last save barrier whose save it has reached.
_RANK = struct.Struct("=qq")
# The worker writes the last save barrier that was set, the last whose step was announced, that
# step, and whether a stop follows.
_WORKER = struct.Struct("=qqqq")
_POLL_S = 0.0005


class StepMemory:
    """The shared memory through which a rank publishes its step, and learns when to save."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._file, _RANK.size + _WORKER.size)
        self._memory = mmap.mmap(self._file, 0)
        self._served = 0

    def close(self) -> None:
        self._memory.close()
        os.close(self._file)

    def pass_boundary(self, step: int) -> bool | None:
        """Publish the rank's step. Returns None, or if a save is due, whether a stop follows.

        The rank publishes and looks under one lock. So either the worker saw this step when it set
        the barrier, and the agreed step is later, or the rank sees the barrier and waits for the
        announcement.
        """
        while True:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                barrier, announced, after_step, stops = _WORKER.unpack_from(
                    self._memory, _RANK.size
                )
                due = barrier == announced != self._served and step > after_step
                if due:
                    self._served = announced
                if barrier == announced:
                    _RANK.pack_into(self._memory, 0, step, self._served)
                    return bool(stops) if due else None
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
            time.sleep(_POLL_S)

    def read(self) -> tuple[int, int]:
        """For the worker: the rank's last step, and the last save barrier that it has served."""
        step, served = _RANK.unpack_from(self._memory, 0)
        return step, served

    def write(self, barrier: int, announced: int, after_step: int, stops: bool) -> bool:
        """For the worker.

        Returns False rather than wait for the lock, which a frozen rank keeps.
        """
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        _WORKER.pack_into(self._memory, _RANK.size, barrier, announced, after_step, stops)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True
