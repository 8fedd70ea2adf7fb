"""Which files each worker fetches under `checkpoint.restore: own`."""

import hashlib
import pickle
from argparse import Namespace
from collections import UserString

import pytest

from yarn_gpu.storage.checkpoints.shards import find_shards, shape_of
from yarn_gpu.storage.checkpoints.torch_shards import read_by_all
from yarn_gpu.storage.downloads import Reader
from yarn_gpu.storage.entries import Entry, Origin, merge
from yarn_gpu.storage.store import open_store
from yarn_gpu.v1.gang_pb2 import Task


def shards(*workers):
    """Each worker is its paths. One that starts with = was only restored."""
    by_worker = {
        worker: [
            Entry(path.lstrip("="), origin=Origin.RESTORED if path[0] == "=" else Origin.WRITTEN)
            for path in paths.split()
        ]
        for worker, paths in enumerate(workers)
    }
    found = find_shards(by_worker, merge(by_worker), len(workers))
    return {path: sorted(its) for path, its in found.items()}


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ((".metadata __0_0.distcp", "__1_0.distcp"), {"__0_0.distcp": [0], "__1_0.distcp": [1]}),
        (
            ("latest s5/mp_rank_00_model.pt s5/zero_0_mp_00.pt", "s5/zero_1_mp_00.pt"),
            {"s5/zero_0_mp_00.pt": [0], "s5/zero_1_mp_00.pt": [1]},
        ),
        (("rank0/x/ab rank0/y", "rank1/cd"), {"rank0/x/ab": [0], "rank0/y": [0], "rank1/cd": [1]}),
        (("tp0", "tp1", "tp0", "tp1"), {"tp0": [0, 2], "tp1": [1, 3]}),
        (("r0 =r1", "=r0 r1"), {"r0": [0], "r1": [1]}),
        (("=r0", "=r1"), {"r0": [0], "r1": [1]}),
        (("model-1-of-2 model-2-of-2", "", "notes"), {}),
        (("=step10 step20", "=step10"), {}),
        (("step20/index step20/a", "step10/b step20/b"), {}),
        (("r0 r1",), {}),
    ],
)
def test_a_shard_has_a_namesake_that_other_workers_saved(workers, expected):
    assert shards(*workers) == expected


def test_a_worker_that_saved_none_of_some_shards_needs_them_all():
    """With tensor parallelism only the first replica saves the weights, and every replica reads."""
    found = shards("mp_00.pt zero_0.pt", "mp_01.pt zero_1.pt", "zero_2.pt", "zero_3.pt", "")
    assert found == {
        "mp_00.pt": [0, 2, 3, 4],
        "mp_01.pt": [1, 2, 3, 4],
        **{f"zero_{worker}.pt": [worker, 4] for worker in range(4)},
    }
    found = shards("pp0/tp0", "pp0/tp1", "pp1/tp0", "pp1/tp1", "")
    assert found == {"pp0/tp0": [0, 4], "pp0/tp1": [1, 4], "pp1/tp0": [2, 4], "pp1/tp1": [3, 4]}


def torch_metadata(**ranks_by_value):
    """It has the fields that torch's has. tests/training/test_frameworks.py uses the real one."""
    stored = {}
    for name, ranks in ranks_by_value.items():
        for rank in ranks:
            item = UserString(f"{name} {rank}")
            item.fqn = name
            stored[item] = Namespace(relative_path=f"__{rank}_0.distcp")
    return pickle.dumps(Namespace(storage_data=stored))


@pytest.mark.parametrize(
    ("metadata", "ranks"),
    [
        (torch_metadata(weights=[0, 1, 2]), []),
        (torch_metadata(weights=[0, 1, 2], step=[2]), [2]),
        (torch_metadata(weights=[0, 1]), [0, 1]),
        (b"not a pickle", [0, 1, 2]),
        (b"cos\nmkdir\n(S'ran'\ntR.", [0, 1, 2]),
    ],
    ids=range(5),
)
def test_all_read_torchs_shards_with_replicated_values(tmp_path, monkeypatch, metadata, ranks):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stored").write_bytes(metadata)
    content = {"size_bytes": len(metadata), "sha256": hashlib.sha256(metadata).hexdigest()}
    entries = [Entry(f"a/__{rank}_0.distcp") for rank in range(3)]
    entries.append(Entry("a/.metadata", stored_path="stored", **content))
    reader = Reader(open_store, str(tmp_path))
    assert read_by_all(entries, reader) == {entries[rank].path for rank in ranks}
    reader.close()
    assert not (tmp_path / "ran").exists()


def test_a_gang_has_another_shape_if_any_worker_has_other_ranks():
    def shape(*slots):
        return shape_of(Task(slots=slots))

    one, two, gpu = {"ranks": 1}, {"ranks": 2}, {"ranks": 1, "resources": {"gpus": 2}}
    gangs = [(one,), (two,), (gpu,), (one, one), (one, two), (two, one)]
    assert len({shape(*gang) for gang in gangs}) == len(gangs)
    assert shape({**one, "node": "a"}) == shape({**one, "node": "b"})
