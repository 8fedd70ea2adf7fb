"""From a worker's output folder to what is listed."""

import os

import pytest

from yarn_gpu.errors import BadInputError
from yarn_gpu.storage.checkpoint_files import DamagedError
from yarn_gpu.storage.output_files import OutputFiles
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu.v1.output_pb2 import OutputManifest
from yarn_gpu.worker import outputs
from yarn_gpu.worker.outputs import Outputs, make_output_dir


@pytest.fixture
def kept(tmp_path):
    return OutputFiles(open_store(str(tmp_path / "job")))


def left(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def store(kept, folder, attempt=1, worker=0):
    return Outputs(folder, kept, attempt, worker, lambda _: None).store()


def content(kept, attempt=None):
    listed, _ = kept.listing(attempt)
    return {each.file.path: b"".join(kept.read(each)).decode() for each in listed}


def test_workers_and_attempts_merge_into_one_tree_and_nothing_is_lost(kept, tmp_path):
    store(kept, left(tmp_path / "a", {"same": "1", "x": "a", "d/f": "a", "worker-1/x": "a"}))
    store(kept, left(tmp_path / "b", {"same": "1", "x": "b", "d": "b", "empty": ""}), worker=1)
    first = {"same": "1", "x": "a", "d/f": "a", "worker-1/x": "a", "empty": ""}
    first |= {"worker-1-v1/x": "b", "worker-1/d": "b"}
    assert content(kept) == first
    store(kept, left(tmp_path / "c", {"same": "2", "x/y": "c"}), attempt=2)
    assert content(kept, 1) == first
    del first["x"]
    assert content(kept) == first | {"same": "2", "x/y": "c"}


def test_only_plain_files_of_the_folder_are_kept(kept, tmp_path):
    outside = left(tmp_path / "outside", {"key": "secret"})
    folder = left(tmp_path / "out", {"model": "weights", os.fsdecode(b"\xff"): "odd"})
    for name, target in {"best": "model", "file": outside / "key", "dir": outside}.items():
        (folder / name).symlink_to(target)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    assert "could not store all its outputs" in store(kept, folder)
    assert content(kept) == {"model": "weights", "best": "weights"}
    assert [text.split()[4] for text in kept.listing()[1]] == ["dir", "file", "loop", "pipe", "?"]

    (tmp_path / "swapped").symlink_to(outside)
    assert "replaced by a link" in store(kept, tmp_path / "swapped", attempt=2)
    assert content(kept, 2) == {}
    with pytest.raises(BadInputError, match="leads out"):
        make_output_dir(folder, "dir/results", 0)
    with pytest.raises(BadInputError, match="is a file"):
        make_output_dir(folder, "model", 0)


def test_an_upload_that_fails_is_reported_and_keeps_what_it_had(kept, tmp_path, monkeypatch):
    for name, value in {"_THREADS": 1, "_RETRY_S": 0, "_PUBLISH_EVERY_S": 0}.items():
        monkeypatch.setattr(outputs, name, value)
    create = kept.store.create_from

    def flaky(path, source):
        if path.endswith("large"):
            raise OutageError("HDFS does not answer")
        create(path, source)

    kept.store.create_from = flaky
    said = store(kept, left(tmp_path / "out", {"large": "long text", "small": "s"}))
    assert said == "could not store its outputs: HDFS does not answer."
    assert content(kept) == {"small": "s"}
    assert kept.listing()[1][0].endswith("was cut short. Files not stored: 1.")


def test_damage_is_noticed_and_a_manifest_leads_nowhere_else(kept, tmp_path):
    store(kept, left(tmp_path / "out", {"a": "text"}))
    (tmp_path / "job/outputs/attempt-1/worker-0/a").write_text("next")
    with pytest.raises(DamagedError, match="checksum"):
        content(kept)
    for number, text in enumerate(("[", '{"format": 1, "files": [{"path": "../../../job.json"}]}')):
        kept.store.create(f"outputs/manifests/2-0-{number}.json", text.encode())
    listed, warnings = kept.listing(2)
    assert (listed, ["cannot be read" in text for text in warnings]) == ([], [True, True])


def test_deep_paths_and_large_manifests_use_up_a_listing(kept, monkeypatch):
    """A path of 1 KiB has 256 KiB in the names of its folders."""
    monkeypatch.setattr("yarn_gpu.storage.output_files._MAX_LISTED", 1000)
    deep = [{"path": f"{number}" + "/d" * 500} for number in range(100)]
    kept.publish(1, 0, 0, OutputManifest(files=deep))
    kept.store.create("outputs/manifests/2-0-0.json", b" " * (4 << 20))
    kept.publish(2, 0, 1, OutputManifest(files=[{"path": "late"}]))
    for attempt, most in ((1, 4), (2, 0)):
        listed, warnings = kept.listing(attempt)
        assert (len(listed), "too many files" in warnings[0]) == (most, True)
