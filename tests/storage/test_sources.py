"""Listing the sources of `runtime.files`, and copying them through a node's cache."""

import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from yarn_gpu import JobSpec, Runtime
from yarn_gpu.bundles.environment import copying
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol import data_cache
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.sources.cache import Cache
from yarn_gpu.storage.sources.copies import Copy
from yarn_gpu.storage.sources.listing import children_on_disk, list_url
from yarn_gpu.storage.store import open_store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.setup.job_data import JobData

FILES = {"a/1.txt": "1", "a/deep/2.txt": "22", "b/3.txt": "333", "b/[4].csv": "4444", "top": "t"}


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).unlink(missing_ok=True)
        (folder / path).write_text(text)
    return folder


def read(folder):
    files = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return {str(file.relative_to(folder)): file.read_text() for file in files}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", FILES)


class Node:
    """Starts containers as the local backend does, and counts what they read from the source."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.cache, self._monkeypatch = folder, folder / "cache", monkeypatch
        self.opened, self.on_open = Counter(), lambda _path: None
        self._count, self.on_bytes = 0, lambda _count: None
        monkeypatch.setenv(data_cache.FOLDER_VARIABLE, str(self.cache))
        # Of FILES, only the two smallest are then each container's own.
        monkeypatch.setattr(copying, "LARGE_TOTAL_BYTES", 2)

    def open_store(self, url):
        store = open_store(url)
        real = store.open

        def counted(path):
            self.opened[path] += 1
            self.on_open(path)
            return real(path)

        store.open = counted
        return store

    def start(self, url, owner="me", cache_bytes=1000, *, in_place=False):
        self._count += not in_place
        (container := self.folder / f"container_{self._count}").mkdir(parents=True, exist_ok=True)
        self._monkeypatch.chdir(container)
        self.opened.clear()
        runtime = Runtime(files={"data": url})
        spec = JobSpec(command="true", runtime=runtime).to_proto()
        self.data = JobData(Retries(self.open_store), self.on_bytes)
        task = Task(spec=spec, owner=owner, data_cache_bytes=cache_bytes)
        return self.data.fetch(task, runtime)["data"]


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path / "node", monkeypatch)


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("", FILES),
        ("a/", ["1.txt", "deep/2.txt"]),
        ("a/*", ["1.txt", "deep/2.txt"]),
        ("*/*.txt", ["a/1.txt", "b/3.txt"]),
        ("*/", ["a/1.txt", "a/deep/2.txt", "b/3.txt", "b/[4].csv"]),
        ("**/?.txt", ["a/1.txt", "a/deep/2.txt", "b/3.txt"]),
        ("{a/deep,{b,c}}/[^1].txt", ["a/deep/2.txt", "b/3.txt"]),
        ("{a,a/deep}", ["a/1.txt", "a/deep/2.txt"]),
        ("b/[4].csv", ["[4].csv"]),
        (r"?/\[4].*", ["b/[4].csv"]),
        (r"\a/*.txt", ["1.txt"]),
    ],
)
def test_a_glob_keeps_the_paths_below_its_last_plain_folder(source, pattern, paths):
    assert sorted(list_url(f"{source}/{pattern}", children_on_disk).versions) == sorted(paths)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("none/", "it is missing"),
        ("*.tsv", "nothing matches it"),
        ("{a,b}" * 20, "its braces give over 1,000 choices"),
        ("a/", "the link .*/a/deep/up leads to a folder that it is in"),
    ],
)
def test_a_source_that_cannot_be_listed_says_why(node, source, pattern, cause):
    (source / "a/deep/up").symlink_to("..")
    with pytest.raises(BadInputError, match=f"runtime.files.data: cannot use .*: {cause}"):
        node.start(f"{source}/{pattern}")


def test_a_second_job_reads_nothing_and_a_third_only_what_has_changed(node, source):
    (source / "empty").mkdir()
    assert (read(node.start(f"{source}/")), len(node.opened)) == (FILES, 5)
    second = node.start(f"{source}/")
    assert (read(second), node.opened, (second / "empty").is_dir()) == (FILES, {}, True)
    assert (read(node.start(f"{source}/b/*.txt")), node.opened) == ({"3.txt": "333"}, {})

    before = (source / "a/deep/2.txt").stat()
    write(source, {"a/deep/new": "", "a/deep/other": "xx"})
    os.utime(source / "a/deep/other", ns=(before.st_atime_ns, before.st_mtime_ns))
    (source / "a/deep/other").rename(source / "a/deep/2.txt")
    (source / "top").unlink()
    assert read(node.start(f"{source}/")) == read(source)
    assert (set(node.opened), read(second)) == ({"a/deep/2.txt", "a/deep/new"}, FILES)


def test_each_owner_has_a_private_cache(node, source):
    node.start(f"{source}/")
    node.start(f"{source}/", owner="../me")
    assert len(node.opened) == 5
    assert [folder.stat().st_mode & 0o777 for folder in node.cache.iterdir()] == [0o700] * 2


def test_what_a_job_does_to_its_copy_reaches_no_other_job_or_attempt(node, source):
    running, watcher = node.start(f"{source}/"), node.data
    own = node.start(f"{source}/")
    assert {file.stat().st_mode & 0o777 for file in own.rglob("*.txt")} == {0o444}
    (own / "top").chmod(0o644)
    (own / "top").write_text("x")
    shutil.rmtree(own / "a")
    write(own, {"b/3.txt": "replaced", "new": ""})
    assert (read(running), watcher.find_change(), node.data.find_change()) == (FILES, "", "")
    assert (read(node.start(f"{source}/", in_place=True)), node.opened) == (FILES, {})
    assert (read(node.start(f"{source}/")), node.opened) == (FILES, {})


def force_write(file, text):
    file.chmod(0o644)
    file.write_text(text)
    file.chmod(0o444)
    os.utime(file, (1, 1))


@pytest.mark.parametrize("writer", [0, 1])
def test_a_forced_write_to_a_large_file_reaches_no_other_container(node, source, writer):
    copies = [node.start(f"{source}/") for _ in range(3)]
    assert node.opened == {}
    force_write(copies.pop(writer) / "b/3.txt", "xxx")
    assert node.data.find_change() == ""
    assert [read(copy) for copy in (*copies, node.start(f"{source}/"))] == [FILES] * 3


def test_a_file_that_is_written_while_another_container_copies_it_is_fetched(node, source):
    large = node.start(f"{source}/b/*.txt") / "3.txt"
    node.on_bytes = lambda _: large.stat().st_mtime == 1 or force_write(large, "xxx")
    assert (read(node.start(f"{source}/b/*.txt")), len(node.opened)) == ({"3.txt": "333"}, 1)


def test_on_a_small_disk_a_forced_write_fails_all_but_later_jobs(node, source, monkeypatch):
    node.start(f"{source}/")
    monkeypatch.setattr(Cache, "room_bytes", lambda _: 10)
    watcher, large = node.data, node.start(f"{source}/") / "b/3.txt"
    os.utime(source / "top")
    force_write(large, "xxx")
    assert "b/3.txt of runtime.files.data was overwritten" in watcher.find_change()
    assert (read(node.start(f"{source}/")), "b/3.txt" in node.opened) == (FILES, True)


def test_the_cache_stays_within_its_size_and_drops_unused_files_first(node, tmp_path):
    sources = [write(tmp_path / name, {"1": name * 10, "2": name * 10}) for name in "abc"]
    in_use = node.start(f"{sources[0]}/", cache_bytes=40)
    shutil.rmtree(node.start(f"{sources[1]}/", cache_bytes=40))
    node.start(f"{sources[2]}/", cache_bytes=40)
    assert sorted(read(node.cache).values()) == ["a" * 10] * 2 + ["c" * 10] * 2

    large = write(tmp_path / "large", {str(number): "L" * 30 for number in range(3)})
    assert read(node.start(f"{large}/", cache_bytes=40)) == read(large)
    assert sum(map(len, read(node.cache).values())) <= 40
    assert read(in_use) == read(sources[0])
    # What the cache has no room for is still there for a restart in the same container.
    assert (read(node.start(f"{large}/", cache_bytes=40, in_place=True)), node.opened) == (
        read(large),
        {},
    )


def test_a_disk_that_is_too_small_is_named_before_anything_is_read(node, source, monkeypatch):
    with (source / "huge").open("wb") as sparse:
        sparse.truncate(8 << 40)
    with pytest.raises(BadInputError, match=r"needs 8TiB more on the node's disk, .* in place"):
        node.start(f"{source}/")
    monkeypatch.setenv(data_cache.MAX_PERCENT_VARIABLE, "0")
    with pytest.raises(BadInputError, match="room for 0B before YARN takes it for full, at 0%"):
        node.start(f"{source}/a/")
    assert node.opened == {}


def test_files_that_change_during_the_copy_are_copied_again(node, source):
    def change_once(path):
        if path == "top" and node.opened[path] == 1:
            write(source, {"top": "u", "a/1.txt": "longer"})

    node.on_open = change_once
    assert read(node.start(f"{source}/")) == FILES | {"top": "u", "a/1.txt": "longer"}
    node.on_open = lambda path: write(source, {path: "x" * (10 + node.opened[path])})
    with pytest.raises(BadInputError, match="keep changing while they are copied, as top did"):
        node.start(f"{source}/to?", owner="new")


def test_progress_is_shown_while_it_copies(node, source):
    shown = []
    node.start(f"{source}/a/")
    node.on_open = lambda _: shown.append(node.data.progress)
    node.start(f"{source}/{{a,top}}")
    assert (shown, node.data.progress) == (["is copying runtime.files.data: 3B of 4B"], "")


def test_jobs_that_start_together_share_one_download(node, source, tmp_path):
    listing, cache = list_url(f"{source}/", children_on_disk), Cache(node.cache, 1000, 100)
    copies = [Copy(listing, tmp_path / f"copy-{number}", cache) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda copy: copy.make(node.open_store, lambda _: None), copies))
    assert [read(copy.path) for copy in copies] == [FILES] * 4
    assert node.opened == dict.fromkeys(FILES, 1)


def test_on_yarn_a_later_job_goes_to_the_disk_that_has_its_data(node, source, monkeypatch):
    monkeypatch.delenv(data_cache.FOLDER_VARIABLE)
    disks = [node.folder / f"disk{n}/usercache/yarn/appcache/application_1" for n in (1, 2)]
    for disk in disks:
        disk.mkdir(parents=True)
    monkeypatch.setenv("LOCAL_DIRS", str(disks[1]))
    node.start(f"{source}/")
    monkeypatch.setenv("LOCAL_DIRS", f"{disks[0]},{disks[1]}")
    copy = node.start(f"{source}/")
    assert (copy.parent, read(copy), node.opened) == (disks[1] / "container_2", FILES, {})
    assert len(read(node.folder / "disk2/usercache/yarn/yarn-gpu-data")) == 5
