"""From a worker's folders to listings and outputs, on a real store and with no processes."""

import gzip
import hashlib
import json
import os

import pytest
from harness import until

from yarn_gpu.base.system import REAL_SYSTEM
from yarn_gpu.storage import output_files
from yarn_gpu.storage.downloads import Reader
from yarn_gpu.storage.entries import DamagedError
from yarn_gpu.storage.listings import Header, Listings
from yarn_gpu.storage.output_files import OutputFiles
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu.storage.uploads import SMALL_BYTES, ChangedError, Uploader
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, ListingId
from yarn_gpu.worker.files import folder_sync
from yarn_gpu.worker.files.folder_sync import FolderSync
from yarn_gpu.worker.files.folders import Folders, Scratch

LARGE = "x" * SMALL_BYTES


class Worker:
    def __init__(self, tmp_path, attempt=1, worker=0):
        self.root = tmp_path / f"worker-{attempt}-{worker}"
        tops = [self.root / top for top in ("work", "output", "checkpoint")]
        for top in tops:
            top.mkdir(parents=True)
        self.folders = Folders(*tops, Scratch(()), REAL_SYSTEM)
        self.job = open_store(str(tmp_path / "job"))
        self.owner = ListingId(attempt=attempt, worker=worker)
        self.bytes_read = []
        uploader = Uploader(self.bytes_read.append, REAL_SYSTEM)
        self.sync = FolderSync(Listings(self.job), uploader, self.folders, self.owner, {})

    def write(self, files):
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text)
        return self

    def store(self, for_checkpoint=False, **header):
        pending = self.sync.begin(self.folders.scan())
        self.sync.store(pending, Header(**header), for_checkpoint=for_checkpoint)
        self.sync.collect_garbage(at_end=True)
        return Checkpoint(attempt=self.owner.attempt, listings=[pending.id])


def listing(tmp_path, attempt=None):
    return OutputFiles(open_store(str(tmp_path / "job"))).listing(attempt)


def content(tmp_path, attempt=None):
    reader = Reader(open_store, str(tmp_path / "job"))
    return {o.path: b"".join(reader.read(o.entry)).decode() for o in listing(tmp_path, attempt)[0]}


def stored(tmp_path):
    return sorted(tmp_path.glob("job/files/attempt-*/*/*"))


def in_output(files):
    return {f"output/{path}": text for path, text in files.items()}


def test_workers_and_attempts_merge_into_one_tree_and_nothing_is_lost(tmp_path):
    first = {"same": "1", "x": "a", "d/f": "a", "worker-1/x": "a"}
    Worker(tmp_path).write(in_output(first) | {"work/same": "other"}).store()
    second = {"same": "1", "x": "b", "d": "b", "empty": ""}
    Worker(tmp_path, worker=1).write(in_output(second)).store()
    first |= {"empty": "", "worker-1-v1/x": "b", "worker-1/d": "b", "worker-0/same": "other"}
    assert content(tmp_path) == first
    Worker(tmp_path, attempt=2).write({"work/same": "2", "work/x/y": "c"}).store()
    assert content(tmp_path, 1) == first
    del first["x"]
    assert content(tmp_path) == first | {"same": "2", "x/y": "c"}


def test_no_link_or_pipe_brings_in_a_file_from_outside(tmp_path):
    worker = Worker(tmp_path).write({"output/model": "weights", "outside/key": "secret"})
    links = {
        "best": "model",
        "file": "../outside/key",
        "dir": "../outside",
        "loop": "loop",
        "up": ".",
    }
    for name, target in links.items():
        (worker.root / "output" / name).symlink_to(target)
    os.mkfifo(worker.root / "output/pipe")
    worker.store()
    assert content(tmp_path) == {"model": "weights", "best": "weights"}
    assert all(b"secret" not in file.read_bytes() for file in stored(tmp_path))


def test_small_files_are_packed_and_nothing_is_uploaded_twice(tmp_path):
    files = {f"work/{number}": str(number) for number in range(300)} | {"work/a.pt": LARGE}
    worker = Worker(tmp_path).write(files)
    os.link(worker.root / "work/a.pt", worker.root / "output/twin.pt")
    worker.store()
    assert len(before := stored(tmp_path)) == 2
    (worker.root / "work/a.pt").rename(worker.root / "work/b.pt")
    worker.write({"work/copy.pt": LARGE}).store()
    assert stored(tmp_path) == before
    found = content(tmp_path)
    assert (len(found), found["299"], found["b.pt"], found["copy.pt"]) == (303, "299", LARGE, LARGE)


def test_a_file_that_is_saved_again_at_the_same_size_is_read_once(tmp_path):
    worker = Worker(tmp_path)
    for letter in "abc":
        worker.write({"work/model": letter * SMALL_BYTES}).store()
    assert sum(worker.bytes_read) // SMALL_BYTES == 3
    # This change lies between the blocks of the sample.
    text = "c" * 5000 + "d" + "c" * (SMALL_BYTES - 5001)
    worker.write({"work/model": text}).store()
    assert content(tmp_path) == {"model": text}


def test_a_worker_forgets_the_listings_of_earlier_checkpoints_and_removes_none(tmp_path):
    worker = Worker(tmp_path)
    # Every second checkpoint finds nothing changed, and so takes the listing of the one before.
    changes = [files for text in "0123" for files in ({"work/model": text}, {})]
    saved = [worker.write(files).store(True) for files in changes]
    assert (len(worker.sync._written), len(worker.sync._content)) == (1, 1)
    assert sorted(file.read_text() for file in stored(tmp_path)) == list("0123")
    Listings(worker.job).prune(saved[:5], saved[5:])
    assert sorted(file.read_text() for file in stored(tmp_path)) == list("23")


def test_a_change_that_keeps_the_size_and_the_time_is_stored(tmp_path):
    worker = Worker(tmp_path).write({"work/a": "1"})
    status = (worker.root / "work/a").stat()
    worker.store()
    worker.write({"work/a": "2"})
    os.utime(worker.root / "work/a", ns=(status.st_atime_ns, status.st_mtime_ns))
    worker.store()
    assert content(tmp_path) == {"a": "2"}


def test_a_file_that_changes_during_its_upload_keeps_its_last_version(tmp_path):
    worker = Worker(tmp_path).write({"work/model": "1", "work/a.log": "one"})
    worker.store()
    pending = worker.write({"work/model": "22", "work/a.log": "one two"}).sync.begin(
        worker.folders.scan()
    )
    worker.write({"work/model": "333", "work/a.log": "one two three"})
    errors = worker.sync.store(pending, Header()).errors
    assert [(path, type(error)) for path, error in errors.items()] == [("work/model", ChangedError)]
    assert content(tmp_path) == {"model": "1", "a.log": "one two"}


def test_an_upload_that_fails_keeps_what_it_had_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_sync, "_EDITION_EVERY_S", 0.01)
    worker = Worker(tmp_path).write({"work/large": LARGE, "work/small": "s"})
    create = worker.job.create_from

    def flaky(path, source):
        if path.endswith("large"):
            until(lambda: "small" in [output.path for output in listing(tmp_path)[0]])
            raise OutageError("HDFS does not answer")
        create(path, source)

    worker.job.create_from = flaky
    with pytest.raises(OutageError):
        worker.store()
    assert content(tmp_path) == {"small": "s"}
    assert listing(tmp_path)[1][0].endswith("was cut short. Files not stored: 1.")


def test_a_renamed_file_outlives_a_checkpoint_that_is_pruned_while_it_is_compared(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(folder_sync, "_EDITION_EVERY_S", 0.01)
    worker = Worker(tmp_path).write({"work/last": LARGE})
    old, listings = worker.store(True), Listings(worker.job)
    (worker.root / "work/last").rename(worker.root / "work/best")

    def slow_comparison(uploader, source, stored, real=Uploader.find_same):
        newest = until(lambda: [name for name in listings.names() if name.number == 2])[0]
        new = Checkpoint(attempt=1, listings=[{"attempt": 1, "number": newest.number}])
        listings.prune([old], [new])
        return real(uploader, source, stored)

    monkeypatch.setattr(Uploader, "find_same", slow_comparison)
    worker.store(True)
    assert content(tmp_path) == {"best": LARGE}


def test_pruning_keeps_checkpoints_results_and_output_folders_and_nothing_else(tmp_path):
    def texts():
        return sorted(file.read_text() for file in stored(tmp_path))

    finished = Worker(tmp_path).write({"work/model": "result"}).store(True, finished=True)
    stopped = Worker(tmp_path, 2)
    early = stopped.write({"work/model": "early", "output/plot": "plot"}).store(True)
    stopped.write({"work/model": "between"}).store()
    late = stopped.write({"work/model": "late"}).store(True)
    newest = Worker(tmp_path, 3).write({"work/model": "newest"}).store(True)
    assert texts() == ["early", "late", "newest", "plot", "result"]
    listings = Listings(stopped.job)
    listings.prune([finished, early], [newest, late])
    assert texts() == ["late", "newest", "plot", "result"]
    listings.prune([late], [newest])
    assert texts() == ["newest", "plot", "result"]
    assert [content(tmp_path, attempt) for attempt in (1, 2, None)] == [
        {"model": "result"},
        {"plot": "plot"},
        {"model": "newest", "plot": "plot"},
    ]


def test_damage_is_noticed_and_a_listing_leads_nowhere_else(tmp_path):
    job = Worker(tmp_path).write({"work/a": "text"})
    job.store()
    stored(tmp_path)[0].write_text("next")
    with pytest.raises(DamagedError, match="checksum"):
        content(tmp_path)
    elsewhere = ["work/a", 0, 0, 0, 0, 0, "", "", None, "", "", "/etc"]
    rows = (["work/../../job.json"], elsewhere, 5)
    for worker, text in enumerate(("[", *(f"{{}}\n{json.dumps([row])}" for row in rows))):
        job.job.create(f"files/listings/2-{worker}-1-1.jsonl.gz", gzip.compress(text.encode()))
    job.job.create("outputs/manifests/2-9-0.json", b'{"format": 1, "files": [{"path": "../x"}]}')
    listed, warnings = listing(tmp_path, 2)
    assert (listed, ["was skipped" in text for text in warnings]) == ([], [True] * 5)


def test_outputs_of_format_1_are_listed_beside_new_ones(tmp_path):
    worker = Worker(tmp_path, attempt=2).write({"output/new": "2"})
    worker.store()
    file = {"path": "a:50%", "size_bytes": "1", "sha256": hashlib.sha256(b"1").hexdigest()}
    worker.job.create("outputs/attempt-1/worker-0/a%3A50%25", b"1")
    worker.job.create(
        "outputs/manifests/1-0-0.json", json.dumps({"format": 1, "files": [file]}).encode()
    )
    assert content(tmp_path) == {"a:50%": "1", "new": "2"}


def test_deep_paths_use_up_a_listing(tmp_path, monkeypatch):
    """A path of 1 KiB has 256 KiB in the names of its folders."""
    monkeypatch.setattr(output_files, "_MAX_LISTED", 1000)
    rows = [[f"work/{number}" + "/d" * 500] for number in range(100)]
    job = open_store(str(tmp_path / "job"))
    job.create(
        "files/listings/1-0-1-1.jsonl.gz", gzip.compress(f"{{}}\n{json.dumps(rows)}".encode())
    )
    listed, warnings = listing(tmp_path)
    assert (len(listed), "too many files" in warnings[0]) == (4, True)
