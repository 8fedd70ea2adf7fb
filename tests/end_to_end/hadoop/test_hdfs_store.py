"""The store on a real HDFS: what it promises, and how it fails on a bad day."""

import contextlib
import errno
import io
import random
import select
import socket
import threading
import uuid
from pathlib import PurePosixPath

import pytest
from harness import until

from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.site import Site
from yarn_gpu.storage.hdfs import transfers, webhdfs
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.store import CorruptFileError, OutageError, StoreFullError, open_store

pytestmark = pytest.mark.hadoop

LARGE = random.Random(0).randbytes(20 << 20)


@pytest.fixture
def folder():
    return f"/tmp/{uuid.uuid4().hex}"


@pytest.fixture
def store(yarn, folder):
    store = open_store(f"hdfs://{folder}")
    store.create("old", b"kept")
    yield store
    yarn.heal()
    until(lambda: works(store))
    assert store.read("old") == b"kept"


def works(store):
    with contextlib.suppress(OutageError):
        store.create(uuid.uuid4().hex, b"x")
        return True


def with_settings(yarn, url, **changes):
    values = {key: yarn.conf.get(key) for key in yarn.conf.names()}
    return HdfsStore(url, settings=Site(HadoopConf(yarn.conf.folder, values | changes)))


def test_a_part_of_a_file_is_read_and_none_beyond_its_end(store):
    for start, end, part in ((1, 3, b"ep"), (2, None, b"pt"), (3, 9, b"t"), (7, 9, b"")):
        with store.open_part("old", start, end) as file:
            assert file.read() == part
    with pytest.raises(FileNotFoundError), store.open_part("none", 1, 2):
        pass


def test_nothing_is_replaced_or_moved_into_a_folder(store):
    store.create("full/file", b"a")
    store.create("empty/file", b"")
    store.remove("empty/file")
    store.create("other/file", b"b")
    for taken in ("old", "full", "empty"):
        with pytest.raises(FileExistsError):
            store.create(taken, b"new")
        for source in ("other", "other/file"):
            with pytest.raises(FileExistsError):
                store.move(source, taken)
    assert [store._names(name) for name in ("full", "empty", "other")] == [["file"], [], ["file"]]
    assert sorted(store._names("")) == ["empty", "full", "old", "other"]


def test_what_is_missing_or_of_the_wrong_kind_is_told_apart(store):
    store.create("folder/empty", b"")
    assert (store.read("folder/empty"), store.names("none"), store.names("old")) == (b"", [], [])
    store.remove("none")
    for error, call in [
        (FileNotFoundError, lambda: store.open("none").__enter__()),
        (FileNotFoundError, lambda: store.move("none", "other")),
        (IsADirectoryError, lambda: store.read("folder")),
        (NotADirectoryError, lambda: store.create("old/a/b", b"")),
    ]:
        with pytest.raises(error):
            call()
    for name in ("a:b", "folder/../b", "\udcff"):
        with pytest.raises(OSError, match=r"refused|does not allow") as refusal:
            store.create(name, b"")
        assert refusal.value.errno == errno.EINVAL


def test_no_character_in_a_name_is_special(store):
    names = ["a b+c", "%2F%20%", "a;b=c&op=DELETE", "?#[]{x}", "\\\"'<>|^`", "é e\u0301 😀"]
    for name in names:
        store.create(f"{name}/{name}", name.encode())
        store.move(name, f"moved/{name}")
        assert store.read(f"moved/{name}/{name}") == name.encode()
    assert store.names("moved") == sorted(names)
    assert store.names("") == ["moved", "old"]


def test_a_source_that_fails_leaves_nothing_and_is_no_outage(store):
    class Failing(io.BytesIO):
        def read(self, count):
            if self.tell() > 3 << 20:
                raise OSError(errno.EIO, "the local disk failed")
            return super().read(count)

    with pytest.raises(OSError, match="local disk") as failure:
        store.create_from("new", Failing(LARGE))
    assert (type(failure.value), store._names("")) == (OSError, ["old"])


def test_all_is_private_under_an_open_parent_with_a_default_acl(yarn, store, folder):
    hdfs = webhdfs.WebHdfs(Site(yarn.conf), yarn.conf.get("fs.defaultFS"), None)
    hdfs.call("PUT", "SETPERMISSION", PurePosixPath(folder), permission="1777")
    acl = "default:user:user2:rwx,default:group::rwx,default:other::rwx"
    hdfs.call("PUT", "MODIFYACLENTRIES", PurePosixPath(folder), aclspec=acl)
    store.create("a/b/file", b"weights")
    store.move("a/b/file", "c/d/file")
    open_store(f"{store.url}/e/f").make_folder(0o700)
    assert {store.status(path).mode for path in ("a", "a/b", "c", "c/d", "e", "e/f")} == {0o700}
    assert store.status("c/d/file").mode == 0o600
    hdfs.call("PUT", "SETPERMISSION", PurePosixPath("/tmp"), permission="1777")
    other = HdfsStore(store.url, "user2", as_owner=True)
    assert "c" in other.names("")
    for call in (other.read, other.remove):
        with pytest.raises(PermissionError):
            call("c/d/file")


def test_viewfs_follows_its_mount_table(yarn, store, folder):
    mounts = {
        "fs.defaultFS": "viewfs://site",
        "dfs.namenode.rpc-address": yarn.conf.get("fs.defaultFS").removeprefix("hdfs://"),
        "fs.viewfs.mounttable.site.link./data/ml": f"{yarn.conf.get('fs.defaultFS')}{folder}",
    }
    view = with_settings(yarn, "viewfs:///data", **mounts)
    view.create("ml/a/b", b"x")
    view.move("ml/a", "ml/c")
    assert (view.read("ml/old"), store.read("c/b")) == (b"kept", b"x")
    with pytest.raises(FileNotFoundError, match="no mount point"):
        view.create("other/a", b"")


def test_a_small_file_that_is_slow_to_close_is_written_again_and_leaves_nothing(
    yarn, store, monkeypatch
):
    command, env = yarn.daemons.launch("datanode")
    uploads, upload = [], transfers.upload
    monkeypatch.setattr(transfers, "upload", lambda *args: uploads.append(1) or upload(*args))
    # A DataNode that has just started may take long to ask for the close.
    monkeypatch.setattr(transfers, "_CLOSE_WAITS_S", (0.02,) * 250)
    yarn.kill("datanode")
    # It now reports new blocks only with its heartbeats, so nearly every close has to wait.
    slow = "-Ddfs.blockreport.incremental.intervalMsec=60000"
    yarn.daemons.start("datanode", [*command, slow], env)
    try:
        until(lambda: works(store))
        uploads.clear()
        for name in "abc":
            store.create(f"slow/{name}", name.encode())
    finally:
        yarn.kill("datanode")
        yarn.daemons.start("datanode", command, env)
    assert 3 < len(uploads) <= 9
    until(lambda: works(store))
    assert {name: store.read(f"slow/{name}") for name in store._names("slow")} == {
        name: name.encode() for name in "abc"
    }


def test_a_read_goes_on_from_the_same_byte_after_its_datanode_restarts(yarn, store):
    store.create("large", LARGE)
    with store.open("large") as file:
        beginning = file.read(12345)
        yarn.restart("datanode")
        same = beginning + file.read() == LARGE
    assert same


@pytest.mark.parametrize("position", [0, 5 << 20])
def test_a_file_with_no_good_replica_is_corrupt_and_no_outage(yarn, store, position):
    content = random.Random(position + 1).randbytes(6 << 20)
    store.create("weights", content)
    yarn.corrupt(content[position : position + 64])
    with pytest.raises(CorruptFileError, match="weights fails HDFS's checksum"):
        store.read("weights")
    store.remove("weights")


def test_a_quota_makes_the_store_full_until_it_is_lifted(yarn, store, folder):
    yarn.set_quota(folder, space_bytes=1 << 20)
    for content in (b"x", LARGE):
        with pytest.raises(StoreFullError, match="DiskSpace quota"):
            store.create("new", content)
    yarn.set_quota(folder, names=2)
    for path in ("new", "new/file"):
        with pytest.raises(StoreFullError, match="NameSpace quota"):
            store.create(path, LARGE)
    assert store._names("") == ["old"]


def test_safe_mode_is_an_outage_for_writes_alone(yarn, store):
    class EntersSafeMode(io.BytesIO):
        def read(self, count):
            if self.tell() == 2 << 20:
                until(lambda: len(store._names("")) == 2)
                yarn.enter_safe_mode()
            return super().read(count)

    for source in (EntersSafeMode(LARGE), io.BytesIO(LARGE), io.BytesIO(b"x")):
        with pytest.raises(OutageError, match="safe mode"):
            store.create_from("new", source)
    assert store.read("old") == b"kept"
    yarn.leave_safe_mode()
    store.create("new", LARGE)
    assert (store.read("new") == LARGE, store._names("")) == (True, ["new", "old"])


def test_a_frozen_namenode_is_an_outage(yarn, store, monkeypatch):
    yarn.freeze("namenode")
    with monkeypatch.context() as patch:
        patch.setattr(webhdfs, "TIMEOUT_S", 0.1)
        with pytest.raises(OutageError, match="no answer"):
            store.names("")


def test_having_no_datanode_is_an_outage_for_reads_and_writes(yarn, store):
    yarn.kill("datanode")
    with pytest.raises(OutageError):
        store.read("old")
    with pytest.raises(OutageError):
        store.create("new", b"x")
    assert store.names("") == ["old"]


def test_a_create_that_is_cut_short_leaves_its_name_free(yarn, store, folder):
    with losing_one_reply(yarn, folder, b"op=CREATE") as (lossy, _):
        with pytest.raises(OutageError):
            lossy.create("new", b"first")
        lossy.create("new", b"second")
    assert (store.names(""), store.read("new")) == (["new", "old"], b"second")


def test_a_create_whose_last_reply_is_lost_still_counts(yarn, store, folder):
    with losing_one_reply(yarn, folder, b"op=RENAME") as (lossy, lost):
        lossy.create("new", b"mine")
        assert lost.is_set()
    assert (store.names(""), store.read("new")) == (["new", "old"], b"mine")


def test_a_refusal_whose_reply_is_lost_is_still_a_refusal(yarn, store, folder):
    with losing_one_reply(yarn, folder, b"op=RENAME") as (lossy, lost):
        with pytest.raises(FileExistsError):
            lossy.create("old", b"mine")
        assert lost.is_set()


@contextlib.contextmanager
def losing_one_reply(yarn, folder, request_name):
    """A store behind a relay, which hangs up instead of passing on one reply."""
    key = "dfs.namenode.http-address"
    host, port = yarn.conf.get(key).split(":")
    lost = threading.Event()

    def relay(client):
        with client, socket.create_connection((host, port)) as server:
            doomed = False
            while True:
                [source, *_], _, _ = select.select([client, server], [], [])
                if not (data := source.recv(1 << 16)):
                    return None
                if source is server and doomed:
                    return lost.set()
                doomed |= request_name in data and source is client and not lost.is_set()
                (server if source is client else client).sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            yield with_settings(yarn, f"hdfs://{folder}", **{key: address}), lost
        finally:
            listener.shutdown(socket.SHUT_RDWR)
