"""How small files are divided into packs."""

import pytest

from yarn_gpu.storage.entries import Entry
from yarn_gpu.storage.uploads import Source, batches, fastest_pack_bytes

MIB = 1 << 20


def sources(count, size_bytes):
    return [Source(str(n), Entry(str(n), size_bytes=size_bytes)) for n in range(count)]


@pytest.mark.parametrize(
    ("count", "size_bytes", "packs"),
    [(20, MIB, 1), (128, MIB, 4), (400, MIB, 4), (512, 2 * MIB, 9), (256, 4 * MIB - 1, 8)],
)
def test_a_save_gets_few_packs_that_each_fit_in_one_hdfs_block(count, size_bytes, packs):
    files = sources(count, size_bytes)
    made = list(batches(files, fastest_pack_bytes(count * size_bytes)))
    assert len(made) == packs
    assert max(map(len, made)) * size_bytes <= 128 * MIB
    assert [file for pack in made for file in pack] == files


def test_a_size_of_zero_leaves_even_empty_files_on_their_own():
    files = sources(3, 0)
    assert list(batches(files, 0)) == [[file] for file in files]
