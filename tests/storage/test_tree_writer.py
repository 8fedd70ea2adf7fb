"""Writing a large file, which a thread does while the next piece is read."""

import errno
import resource

import pytest

from yarn_gpu.storage.downloads import TreeWriter
from yarn_gpu.storage.entries import DamagedError, Entry

MIB = 1 << 20
PIECES = [bytes([number]) * MIB for number in range(40)]
ENTRY = Entry("weights", size_bytes=40 * MIB)


def write(folder, pieces):
    counts = []
    TreeWriter([ENTRY], folder.joinpath).write(ENTRY, pieces, counts.append)
    return sum(counts)


def test_every_piece_is_written_in_order_and_counted(tmp_path):
    assert write(tmp_path, PIECES) == ENTRY.size_bytes
    assert (tmp_path / "weights").read_bytes() == b"".join(PIECES)


def test_a_wrong_checksum_leaves_no_file(tmp_path):
    def damaged():
        yield from PIECES
        raise DamagedError("weights does not match its checksum")

    with pytest.raises(DamagedError):
        write(tmp_path, damaged())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("room_mib", [20, 39])
def test_a_write_that_fails_is_raised_and_leaves_no_file(tmp_path, room_mib):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_mib * MIB, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
            write(tmp_path, PIECES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []
