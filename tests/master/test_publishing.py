"""Merging, manifests and fencing, on a real folder and with no processes."""

import hashlib
import json

import pytest

from yarn_gpu import BestCheckpoint, CheckpointPolicy
from yarn_gpu.base.system import REAL_SYSTEM, System
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.master.checkpoints.publisher import Publisher
from yarn_gpu.storage import downloads
from yarn_gpu.storage.checkpoints.fetching import Fetcher
from yarn_gpu.storage.checkpoints.files import entries_of
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.checkpoints.local_copies import LocalCopies
from yarn_gpu.storage.entries import DamagedError, Entry, Kind, Origin, merge, tree_for
from yarn_gpu.storage.records import Records, SupersededError
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import SaveId, SavePart
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.files.stores import Stores


def entry(path, text):
    digest = hashlib.sha256(text.encode()).hexdigest()
    return CheckpointFile(path=path, size_bytes=len(text), sha256=digest)


def fetch(checkpoint, folder):
    writer = downloads.TreeWriter(entries_of(checkpoint), folder.joinpath)
    no_copies = LocalCopies([], "1-job", 1, 0, REAL_SYSTEM)
    Fetcher(open_store, "", no_copies, lambda _: None, REAL_SYSTEM).lay_out(writer, share=True)


class WithoutBackground(System):
    def start_thread(self, function):
        function()


class Master:
    def __init__(self, folder, allocation, **policy):
        self.task = Task(job_id="1-job", folder=str(folder), allocation=allocation)
        self.publisher = Publisher(
            self.task, CheckpointPolicy(**policy), open_store, system=WithoutBackground()
        )
        self.found = self.publisher.claim()

    def save(self, step, *workers, **metrics):
        save, places = SaveId(step=step), CheckpointLayout(self.task)
        for worker, files in enumerate(workers):
            for path, text in files.items():
                places.store.create(f"{places.staging(save)}/{worker}/{path}", text.encode())
        parts = [
            SavePart(files=[entry(*file) for file in files.items()], metrics=metrics)
            for files in workers
        ]
        return self.publisher.publish(save, parts, 1, ())


def test_workers_files_merge_and_a_clash_gets_a_version(tmp_path):
    workers = [
        {},
        {"a/x.pt": "1", "same": "s"},
        {"a/x.pt": "2", "same": "s"},
        {"a/x.pt": "3", "y": "y"},
    ]
    checkpoint = Master(tmp_path / "job", 1).save(5, *workers)
    (out := tmp_path / "out").mkdir()
    fetch(checkpoint, out)
    found = {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.is_file()}
    assert found == {"a/x.pt": "1", "a/x-v1.pt": "2", "a/x-v2.pt": "3", "same": "s", "y": "y"}


def test_one_workers_changes_beat_the_restored_copies_on_the_others():
    old = [Entry(path, origin=Origin.RESTORED, sha256="old") for path in ("a", "gone", "kept")]
    busy = [Entry("a", sha256="new"), Entry("gone", Kind.REMOVED), old[2], Entry("own", sha256="2")]
    merged = merge({0: [*old, Entry("own", sha256="0")], 1: [], 2: busy})
    for worker, own in enumerate("002"):
        found = {path: entry.sha256 for path, entry in tree_for(merged, worker).items()}
        assert found == {"a": "new", "gone": "", "kept": "old", "own": own}


def test_no_file_is_written_through_a_link_of_the_same_manifest(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (out := tmp_path / "out").mkdir()
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x").write_text("text")
    link = CheckpointFile(path="a", kind="FILE_KIND_LINK", target=bytes(outside))
    files = [entry("a/x", "text")]
    with pytest.raises(DamagedError):
        fetch(Checkpoint(place=str(tmp_path), files=files, links_and_folders=[link]), out)
    assert list(outside.iterdir()) == []


def test_a_superseded_master_can_neither_publish_nor_prune(tmp_path):
    stale = Master(tmp_path, 1, keep=1)
    stale.save(1, {"a": "1"})
    successor = Master(tmp_path, 2, keep=1)
    with pytest.raises(SupersededError):
        stale.save(2, {"a": "stale"})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-1"]
    assert [checkpoint.name for checkpoint in successor.found] == ["step-1"]
    assert successor.save(2, {"a": "2"}).name == "step-2"


def records_in(folder):
    return sorted(int(path.stem) for path in (folder / "records").iterdir())


def test_manifests_go_with_their_checkpoints_and_the_claims_still_fence(tmp_path):
    stale = Master(tmp_path, 1, keep=2)
    stale.save(1, {"a": "1"})
    master = Master(tmp_path, 2, keep=2)
    for step in range(2, 9):
        master.save(step, {"a": str(step)})
    assert records_in(tmp_path) == [1, 3, 9, 10]
    # It was paused between its last look at the records and its write.
    stale.publisher._records.check_claim = lambda _: None
    with pytest.raises(SupersededError):
        stale.save(2, {"a": "stale"})
    assert [each.name for each in Master(tmp_path, 3).found] == ["step-8", "step-7"]


def start_many_masters(folder, folder_format):
    """Each saves once. Returns a master from before them all, which was paused during a save."""
    (folder / "job.json").write_text(json.dumps({"format": folder_format}))
    stale = Master(folder, 1, keep=2, best=BestCheckpoint(metric="loss", direction="min"))
    stale.save(1, {"a": "best"}, loss=1)
    stale.publisher._records.check_claim = lambda _: None
    for allocation in range(2, 20):
        master = Master(folder, allocation, keep=1, best=stale.publisher._policy.best)
        master.save(allocation, {"a": "later"}, loss=2)
    return stale


def test_old_claims_go_and_a_master_that_lands_on_one_neither_publishes_nor_prunes(tmp_path):
    stale = start_many_masters(tmp_path, 2)
    assert records_in(tmp_path) == [2, *range(17, 38, 2), 38]
    stale.publisher._retention.to_keep = lambda candidates: {3: candidates[3]}
    with pytest.raises(SupersededError):
        stale.save(2, {"a": "stale"}, loss=0)
    assert [each.name for each in Master(tmp_path, 20).found] == ["step-19", "step-1"]
    assert (tmp_path / "checkpoints/step-1/a").read_text() == "best"


def test_a_job_of_the_first_format_keeps_every_claim(tmp_path):
    start_many_masters(tmp_path, 1)
    assert records_in(tmp_path) == [1, 2, *range(3, 38, 2), 38]


def test_a_manifest_counts_if_the_next_claim_follows_at_once(tmp_path):
    master = Master(tmp_path, 1)
    records = master.publisher._records
    records.check_published = lambda number, real=records.check_published: (
        Master(tmp_path, 2),
        real(number),
    )
    assert master.save(1, {"a": "1"}).name == "step-1"


def before_first_call(store, method, happen):
    def delayed(*arguments):
        delattr(store, method)
        happen()
        return getattr(store, method)(*arguments)

    setattr(store, method, delayed)


@pytest.mark.parametrize("act", [lambda it: it.claim(2), lambda it: it.fence(1)])
def test_a_claim_that_lands_on_a_pruned_number_is_made_again(tmp_path, act):
    master, store = Master(tmp_path, 1, keep=1), open_store(str(tmp_path))
    before_first_call(store, "create", lambda: [master.save(n, {"a": "x"}) for n in (1, 2, 3)])
    act(Records(store))
    with pytest.raises(SupersededError):
        master.save(4, {"a": "stale"})
    assert [each.name for each in Records(store).kept().values()] == ["step-3"]


def test_a_reader_gets_no_manifest_that_is_pruned_under_it(tmp_path):
    master, store = Master(tmp_path, 1, keep=1), open_store(str(tmp_path))
    master.save(1, {"a": "x"})
    before_first_call(store, "read", lambda: master.save(2, {"a": "x"}))
    assert [each.name for each in Records(store).kept().values()] == ["step-2"]


def test_the_numbers_of_the_first_format_are_never_freed(tmp_path):
    """A paused master of that release could claim one, and would not notice."""
    Master(tmp_path, 1).save(1, {"a": "1"})
    manifest = tmp_path / "records/00000002.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 1}))
    Master(tmp_path, 2, keep=1).save(2, {"a": "2"})
    assert records_in(tmp_path) == [1, 2, 3, 4]
    assert not (tmp_path / "checkpoints/step-1").exists()


def save_into_an_outage(master, step, *, moves):
    """The store fails as the folder is renamed, and answers nothing more until this returns."""
    store = master.publisher._layout.store

    def refuse(*_):
        raise OutageError("no answer")

    def move(source, target, real=store.move):
        if moves:
            real(source, target)
        patch.setattr(store, "names", refuse)
        patch.setattr(store, "remove", refuse)
        refuse()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "move", move)
        with pytest.raises(OutageError):
            master.save(step, {"a": "lost"})


@pytest.mark.parametrize("then", ["saves", "ends"])
def test_a_folder_whose_rename_got_no_answer_is_cleared_away(tmp_path, then):
    master = Master(tmp_path, 1)
    save_into_an_outage(master, 1, moves=True)
    assert (tmp_path / "checkpoints/step-1/a").exists()
    master.save(2, {"a": "2"}) if then == "saves" else master.publisher.tidy()
    left = [path.name for path in (tmp_path / "checkpoints").glob("step-*")]
    assert left == ["step-2"] * (then == "saves")


@pytest.mark.parametrize("whose", ["another job's", "a successor's"])
def test_a_rename_in_doubt_costs_nobody_else_their_folder(tmp_path, whose):
    master = Master(tmp_path, 1)
    save_into_an_outage(master, 1, moves=False)
    if whose == "a successor's":
        Master(tmp_path, 2).save(1, {"a": "theirs"})
    else:
        CheckpointLayout(master.task).store.create("step-1/a", b"theirs")
    master.publisher.tidy()
    assert (tmp_path / "checkpoints/step-1/a").read_text() == "theirs"


def test_no_manifest_is_published_for_files_that_only_their_own_node_can_see(tmp_path):
    master = Master(tmp_path, 1)
    with pytest.raises(OSError, match="Do all nodes share"):
        master.publisher.publish(SaveId(step=1), [SavePart(files=[entry("a", "x")])], 1, ())
    assert Master(tmp_path, 2).found == []


def test_neither_nan_nor_a_missing_metric_is_best(tmp_path):
    master = Master(tmp_path, 1, keep=1, best=BestCheckpoint(metric="score", direction="max"))
    for step, metrics in enumerate([{"score": float("nan")}, {"score": 2}, {"score": 1}, {}, {}]):
        master.save(step, {"a": "x"}, **metrics)
    assert [checkpoint.name for checkpoint in Master(tmp_path, 2).found] == ["step-4", "step-1"]


def test_an_unreadable_manifest_hides_no_earlier_checkpoint(tmp_path):
    master = Master(tmp_path, 1)
    for step in (1, 2):
        master.save(step, {"a": "x"})
    (tmp_path / "records/00000003.json").write_text('{"torn')
    broken, earlier = Master(tmp_path, 2).found
    with pytest.raises(DamagedError, match="manifest"):
        fetch(broken, tmp_path)
    assert earlier.name == "step-1"


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x"])
def test_a_manifest_cannot_write_outside_its_folder(tmp_path, path):
    with pytest.raises(DamagedError):
        fetch(Checkpoint(place=str(tmp_path), files=[entry(path, "")]), tmp_path)


def test_a_clusters_scheduler_opens_only_paths_that_its_operator_allows(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link").symlink_to(tmp_path)
    config = Config(
        state_dir="s", listen="a:1", job_root="hdfs:///j", checkpoint_roots=(str(allowed),)
    )
    checkpoints, task = Checkpoints(config, Stores()), Task(folder="hdfs:///j/1")
    for fine in (f"{allowed}/mine", "hdfs:///anywhere"):
        checkpoints.check_place(fine, task)
    for refused in (str(tmp_path), f"{allowed}/link/state"):
        with pytest.raises(YarnGpuError, match="checkpoint_roots"):
            checkpoints.check_place(refused, task)
