"""Restores through a node's copies of a checkpoint, on a real store and with no processes."""

import contextlib
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from yarn_gpu.base.system import REAL_SYSTEM
from yarn_gpu.protocol import data_cache
from yarn_gpu.storage.checkpoints.fetching import Fetcher
from yarn_gpu.storage.checkpoints.local_copies import FOLDERS, SAVED, LocalCopies
from yarn_gpu.storage.downloads import TreeWriter
from yarn_gpu.storage.entries import DamagedError, Entry
from yarn_gpu.storage.sources.cache import Cache
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu.storage.uploads import Source, Uploader
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import SaveId
from yarn_gpu.worker.setup import node_caches

FILES = {"a": "first", "deep/b": "second", "empty": ""}


class Node:
    def __init__(self, folder):
        self.folder, self.cache = folder, Cache(folder / "cache", 10 << 20, 100)
        self.reads = []
        self._count = 0

    def copies(self, job="1-job", allocation=1):
        return LocalCopies([self.cache], job, allocation, 0, REAL_SYSTEM)

    def new_folder(self):
        self._count += 1
        (folder := self.folder / f"container-{self._count}").mkdir()
        return folder

    def save(self, files, copies=None, *, pack=False, part=SAVED, step=0):
        folder, sources = self.new_folder(), []
        for path, text in files.items():
            (file := folder / path).parent.mkdir(exist_ok=True)
            file.write_text(text)
            entry = Entry(path, mode=0o640, size_bytes=len(text), modified_ns=mtime(file))
            sources.append(Source(str(file), entry))
        store, stored = open_store(str(self.folder / "job")), {}
        uploader = Uploader(lambda _: None, REAL_SYSTEM)
        for number, batch in enumerate([sources] if pack else ([each] for each in sources)):
            stored |= uploader.upload(store, "", f"{folder.name}/{number}", batch)
        if copies:
            local = [(entry, str(folder / path)) for path, entry in stored.items()]
            copies.keep(part, SaveId(step=step or self._count), local)
            copies.tidy()
        return list(stored.values()), folder

    def open_store(self, url):
        store = open_store(url)
        real = store.open_part

        @contextlib.contextmanager
        def open_part(*where):
            self.reads.append(where)
            with real(*where) as file:
                yield file

        store.open_part = open_part
        return store

    def restore(self, entries, folder=None, **names):
        folder, copies = folder or self.new_folder(), self.copies(**names)
        copies.begin_restore(0)
        job = str(self.folder / "job")
        fetcher = Fetcher(self.open_store, job, copies, lambda _: None, REAL_SYSTEM)
        fetcher.lay_out(TreeWriter(entries, folder.joinpath), share=True)
        return folder

    def cached(self):
        return sorted(read(self.cache.folder).values())


def mtime(file):
    return file.stat().st_mtime_ns


def read(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Node(tmp_path)


@pytest.mark.parametrize("pack", [False, True])
def test_a_restart_reads_nothing_and_gets_files_of_its_own(node, pack):
    entries, saved = node.save(FILES, node.copies(), pack=pack)
    restored = node.restore(entries)
    assert (read(restored), node.reads) == (FILES, [])
    status = (restored / "a").stat()
    assert (status.st_nlink, status.st_mode & 0o777) == (1, 0o640)
    assert status.st_mtime_ns == mtime(saved / "a")
    assert node.cache.folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("text", ["FIRST", "longer than it was", ""])
def test_a_ranks_write_reaches_no_other_worker_or_attempt(node, text):
    entries, _ = node.save(FILES, pack=True)
    fetched, neighbour = node.restore(entries), node.restore(entries)
    before = mtime(fetched / "a")
    (fetched / "a").write_text(text)
    os.utime(fetched / "a", ns=(before, before))
    node.reads.clear()
    assert read(neighbour) == read(node.restore(entries)) == read(node.restore(entries)) == FILES
    assert [where[1:] for where in node.reads] == [(0, len("first"))]


def test_workers_that_start_together_fetch_each_file_once(node):
    entries, _ = node.save(FILES)
    folders, together = [node.new_folder() for _ in range(4)], threading.Barrier(4)

    def restore(folder):
        together.wait()
        return read(node.restore(entries, folder))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(restore, folders)) == [FILES] * 4
    assert list(Counter(node.reads).values()) == [1] * 3


def test_a_worker_of_an_earlier_gang_that_hangs_holds_up_nobody(node):
    entries, _ = node.save({"a": "first"})
    with node.copies(allocation=1).turn(entries[0]):
        assert read(node.restore(entries, allocation=2)) == {"a": "first"}


def test_a_copy_does_not_hide_that_the_store_has_lost_the_file(node):
    entries, _ = node.save(FILES, node.copies())
    (node.folder / "job" / entries[0].stored_path).unlink()
    for _ in range(2):
        with pytest.raises(DamagedError, match="a is missing"):
            node.restore(entries)


def test_an_intact_file_does_not_hide_a_damaged_one_with_the_same_content(node):
    entries, _ = node.save({"a": "same", "b": "same"})
    (node.folder / "job" / entries[1].stored_path).write_text("torn")
    node.restore(entries[:1])
    with pytest.raises(DamagedError, match="b does not match"):
        node.restore(entries)


def test_only_the_needed_stretches_of_a_pack_are_read(node):
    entries, _ = node.save({"a": "1", "b": "22", "c": "x" * (2 << 20), "d": "4444"}, pack=True)
    del entries[2]
    assert read(node.restore(entries)) == {"a": "1", "b": "22", "d": "4444"}
    assert sorted(where[1:] for where in node.reads) == [(0, 3), (3 + (2 << 20), 7 + (2 << 20))]


def test_copies_go_when_they_are_replaced_or_old_or_the_job_has_finished(node):
    copies = node.copies()
    node.save({"log": "kept"}, copies, part=FOLDERS)
    node.restore(node.save({"a": "fetched", "b": "same"})[0])
    node.save({"a": "old"}, copies, step=9)
    node.save({"b": "same"}, node.copies(), step=10)
    node.save({"a": "new"}, copies, step=10)
    node.save({"a": "of a worker that was replaced"}, node.copies(allocation=0), step=11)
    assert node.cached() == ["kept", "new", "same"]
    node.save({"a": "other job"}, node.copies("2-job"))
    copies.job_ended()
    node.save({"a": "late"}, copies)
    assert node.cached() == ["other job"]
    os.utime(node.cache.folder / "checkpoints/2-job", (0, 0))
    node.copies("3-job").tidy()
    assert node.cached() == []


def test_a_deleted_jobs_copies_go_but_not_during_an_outage(node):
    def out_of_service(_):
        raise OutageError("no answer")

    for job in ("deleted", "suspended"):
        node.save({"a": job}, node.copies(job))
    open_store(str(node.folder)).create("jobs/suspended/job.json", b"{}")
    node.copies().drop_deleted_jobs(f"{node.folder}/jobs/1-job", out_of_service)
    assert node.cached() == ["deleted", "suspended"]
    node.copies().drop_deleted_jobs(f"{node.folder}/jobs/1-job", open_store)
    assert node.cached() == ["suspended"]


@pytest.mark.parametrize("is_one_account", [True, False])
def test_other_owners_copies_go_where_they_have_the_same_account(node, monkeypatch, is_one_account):
    monkeypatch.delenv(data_cache.FOLDER_VARIABLE, raising=False)
    # Without impersonation, YARN runs every owner's jobs as the scheduler's user.
    for yarn_user, owner in (("scheduler", "first"), ("second", "second"), ("scheduler", "next")):
        monkeypatch.setenv("LOCAL_DIRS", f"{node.folder}/usercache/{yarn_user}/appcache/app_1")
        task = Task(owner=owner, data_cache_bytes=1000)
        [node.cache] = node_caches.checkpoint_caches(task)
        node.save({"a": owner}, node.copies())
        (node.cache.folder / "input").write_text("data")
    if not is_one_account:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    node_caches.remove_other_owners_copies(task)
    left = ["next"] if is_one_account else ["first", "next", "second"]
    assert sorted(read(node.folder / "usercache").values()) == ["data"] * 3 + left


def test_copies_stay_within_the_caches_size_and_the_disks_room(node):
    node.cache.max_bytes = 10
    for job in "abc":
        node.save({"a": job * 4}, node.copies(job))
    assert len(node.cached()) == 2
    node.save({"a": "x" * 11}, node.copies("large"))
    node.cache.room_bytes = lambda: 1
    node.save({"a": "y"}, node.copies("full"))
    assert set("".join(node.cached())) <= set("abc")


def test_a_cache_that_cannot_be_used_fails_no_restore(node):
    (node.cache.folder / "checkpoints").touch()
    entries, _ = node.save(FILES, node.copies())
    assert read(node.restore(entries)) == FILES
