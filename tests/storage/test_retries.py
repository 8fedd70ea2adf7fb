"""The retry policy, on a real folder whose calls fail on cue."""

import errno
import io
import random
import threading

import pytest
from harness import until

from yarn_gpu.base.threads import start_thread
from yarn_gpu.errors import BadInputError
from yarn_gpu.storage import retries as retries_module
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.retries import Retries
from yarn_gpu.storage.store import OutageError, Store, StoreFullError, is_unreachable, open_store
from yarn_gpu.v1.gang_pb2 import Task


class Flaky(Store):
    """Calls `fault` before and after each change, and before each read."""

    def __init__(self, url, fault):
        self.url, self._real, self._fault = url, open_store(url), fault

    def _call(self, name, *args):
        self._fault()
        result = getattr(self._real, name)(*args)
        self._fault()
        return result

    def make_folder(self, *args):
        self._call("make_folder", *args)

    def create_from(self, path, source):
        self._call("create_from", path, source)

    def _names(self, path):
        return self._call("names", path)

    def remove(self, path):
        self._call("remove", path)

    def move(self, source, target):
        self._call("move", source, target)

    def open(self, path):
        fault = self._fault

        class File(io.BytesIO):
            def readinto(self, buffer):
                count = super().readinto(memoryview(buffer)[:1000])
                fault()
                return count

        return File(self._real.read(path))


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries_module, "_FIRST_PAUSE_S", 0.0001)
    monkeypatch.setattr(retries_module, "_MAX_PAUSE_S", 0.001)


def flaky(folder, fault):
    retries = Retries(lambda url: Flaky(url, fault))
    return retries, retries.open_store(str(folder))


@pytest.mark.parametrize("seed", range(20))
def test_every_call_has_its_one_effect_whichever_requests_and_replies_are_lost(tmp_path, seed):
    rng = random.Random(seed)

    def fault():
        if rng.random() < 0.3:
            raise rng.choice([OutageError("no answer"), OSError(errno.ESTALE, "Stale handle")])

    _, store = flaky(tmp_path, fault)
    data = rng.randbytes(4500)
    store.create("a/record", b"first")
    with pytest.raises(FileExistsError):
        store.create("a/record", b"second")
    store.upload("a/large", lambda: iter([data[:10], data[10:]]))
    store.move("a", "b")
    store.create("c/other", b"other")
    with pytest.raises(FileExistsError):
        store.move("c", "b")
    store.remove("c")
    assert (store.read("b/record"), store.read("b/large")) == (b"first", data)
    with store.open_part("b/large", 1200, 4000) as part:
        assert part.read(2800) == data[1200:4000]
    assert (store.names(""), store.names("b")) == (["b"], ["large", "record"])


def test_a_call_says_why_it_waits_until_it_is_told_to_give_up(tmp_path):
    def fault():
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    retries, store = flaky(tmp_path, fault)
    call = start_thread(store.create, "a", b"")
    assert until(lambda: retries.cause) == f"{tmp_path} is full: Disk quota exceeded"
    retries.gives_up = True
    assert isinstance(call.exception(60), StoreFullError)
    assert not retries.cause


def test_a_full_store_counts_as_an_outage_for_a_worker_that_leaves_early(tmp_path):
    def fault():
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    retries, store = flaky(tmp_path, fault)
    retries.close()
    with pytest.raises(OSError, match="Disk quota exceeded") as raised:
        store.create("a", b"")
    assert is_unreachable(raised.value)


def test_a_call_that_hangs_counts_as_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(retries_module, "_NO_ANSWER_S", 0.01)
    answers = threading.Event()
    retries, store = flaky(tmp_path, answers.wait)
    call = start_thread(store.create, "a", b"")
    assert until(lambda: retries.cause) == f"{tmp_path} is slow to answer"
    answers.set()
    call.result(60)
    assert not retries.cause


def test_a_refusal_is_not_retried(tmp_path):
    def fault():
        raise PermissionError("not yours")

    with pytest.raises(PermissionError):
        flaky(tmp_path, fault)[1].create("a", b"")


def test_a_checkpoint_dir_that_the_nodes_do_not_share_is_found_out(tmp_path):
    task = Task(job_id="1-job", allocation=1, spec={"checkpoint": {"dir": "/data/saves"}})
    master, beside, apart = (
        CheckpointLayout(task, lambda _, disk=disk: open_store(str(tmp_path / disk)))
        for disk in "aab"
    )
    master.check_writable()
    beside.check_shared(0)
    with pytest.raises(BadInputError, match="do not share it"):
        apart.check_shared(1)
    master.remove_partial()
    assert not list((tmp_path / "a").iterdir())
