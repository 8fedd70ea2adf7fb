"""A queue on the container's disk, for log lines and metrics that the store cannot take yet."""

import os
import struct
import tempfile
from typing import IO

# The disk is shared with the job's own files, and with other containers.
MAX_BYTES = 1 << 30
_LENGTH = struct.Struct("I")


class Backlog:
    """A first-in, first-out queue of records in a temporary file. It is true unless it is empty."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._start = self._end = 0

    def __bool__(self) -> bool:
        return self._start < self._end

    def put(self, record: bytes) -> bool:
        """Returns False if there is no room for the record."""
        data = _LENGTH.pack(len(record)) + record
        if self._end + len(data) > MAX_BYTES:
            return False
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=os.curdir)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), data, self._end) < len(data):
                return False
        except OSError:
            return False
        self._end += len(data)
        return True

    def take(self) -> bytes:
        assert self._file
        descriptor = self._file.fileno()
        (length,) = _LENGTH.unpack(os.pread(descriptor, _LENGTH.size, self._start))
        record = os.pread(descriptor, length, self._start + _LENGTH.size)
        self._start += _LENGTH.size + length
        if not self:
            self._file.close()
            self._file, self._start, self._end = None, 0, 0
        return record
