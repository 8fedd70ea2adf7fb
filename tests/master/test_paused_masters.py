"""A master is paused before any of its calls for records, while later allocations come and go."""

import contextlib
import hashlib
import io
import itertools
import json

import pytest

from yarn_gpu import BestCheckpoint, CheckpointPolicy
from yarn_gpu.base.system import System
from yarn_gpu.master.checkpoints import publisher
from yarn_gpu.storage import records
from yarn_gpu.storage.checkpoints.files import locations
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.records import Records, SupersededError
from yarn_gpu.storage.store import Store
from yarn_gpu.v1.checkpoint_pb2 import CheckpointFile
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.worker_pb2 import SaveId, SavePart

FOLDER = "/jobs/1-job"
POLICY = CheckpointPolicy(keep=1, best=BestCheckpoint(metric="loss", direction="min"))
# Enough to free the number of each record that a paused master has seen.
MANY = 4


@pytest.fixture(autouse=True)
def few_spare_claims(monkeypatch):
    for module in (records, publisher):
        monkeypatch.setattr(module, "SPARE_CLAIMS", 1)


class InMemory(Store):
    """It calls `pause` before each call for records, and may repeat a create, as a retry does."""

    def __init__(self, files, url, pause, repeats):
        self._files, self.url, self._pause, self._repeats = files, url, pause, repeats

    def _path(self, path):
        if path.startswith("records"):
            self._pause()
        return f"{self.url}/{path}".rstrip("/")

    def _under(self, top):
        return [path for path in self._files if f"{path}/".startswith(f"{top}/")]

    def create_from(self, path, source):
        data = source.read()
        if (full := self._path(path)) in self._files:
            raise FileExistsError(full)
        self._files[full] = data
        if self._repeats and self._files.setdefault(self._path(path), data) != data:
            raise FileExistsError(full)

    def open(self, path):
        if (full := self._path(path)) not in self._files:
            raise FileNotFoundError(full)
        return io.BytesIO(self._files[full])

    def _names(self, path):
        top = self._path(path)
        return list({each.removeprefix(f"{top}/").split("/")[0] for each in self._under(top)})

    def remove(self, path):
        for each in self._under(self._path(path)):
            del self._files[each]

    def move(self, source, target):
        old, new = self._path(source), self._path(target)
        if self._under(new):
            raise FileExistsError(new)
        for each in self._under(old):
            self._files[new + each.removeprefix(old)] = self._files.pop(each)

    make_folder = size_bytes = None


class WithoutBackground(System):
    def start_thread(self, function):
        function()


class Job:
    """Its first master is paused at the calls in `pauses`, each time for so many allocations."""

    def __init__(self, pauses, *, repeats=False):
        self.files = {f"{FOLDER}/job.json": json.dumps({"format": 2}).encode()}
        self.allocation, self.calls, self._pauses = 0, 0, {}
        self.first = self.start(lambda url: InMemory(self.files, url, self._pause, repeats))
        self.save(self.first, "best", loss=1)
        self.save(self.first, "second", loss=2)
        self.calls, self._pauses = 0, pauses

    def open(self, url):
        return InMemory(self.files, url, lambda: None, False)

    def start(self, opener):
        self.allocation += 1
        task = Task(job_id="1-job", folder=FOLDER, allocation=self.allocation)
        master = publisher.Publisher(task, POLICY, opener, opener, WithoutBackground())
        master.found, master.layout = master.claim(), CheckpointLayout(task, self.open)
        return master

    def save(self, master, text, loss, unchanged=()):
        save = SaveId(step=len(master._kept) and 1 + max(c.step for c in master._kept.values()))
        master.layout.store.create(f"{master.layout.staging(save)}/0/{text}", text.encode())
        digest = hashlib.sha256(text.encode()).hexdigest()
        new = CheckpointFile(path=text, size_bytes=len(text), sha256=digest)
        part = SavePart(files=[new, *unchanged], metrics={"loss": loss})
        return master.publish(save, [part], 1, ())

    def _pause(self):
        self.calls += 1
        for _ in range(self._pauses.get(self.calls, 0)):
            self.last = self.start(self.open)
            # Each refers to the oldest file of the checkpoint that it resumed from.
            resumed, unchanged = self.last.found[0], CheckpointFile()
            unchanged.CopyFrom(resumed.files[0])
            unchanged.stored_place = unchanged.stored_place or resumed.place
            self.save(self.last, f"z-{self.allocation}", 3, [unchanged])

    def check(self):
        kept = Records(self.open(FOLDER)).kept()
        assert kept == (self.last if self.allocation > 1 else self.first)._kept
        assert {f"{place}/{path}" for place, path in locations(kept.values())} <= self.files.keys()


def schedules(calls):
    """Each pair of calls, with the lengths of the two pauses. A second pause may never come."""
    for first, second in itertools.combinations(range(1, calls + 2), 2):
        for lengths in ((1, MANY), (MANY, 1), (MANY, MANY)):
            yield dict(zip((first, second), lengths, strict=True))


@pytest.mark.parametrize("repeats", [False, True])
def test_a_save_that_is_paused_twice_removes_nothing_that_the_job_keeps(repeats):
    unpaused = Job({}, repeats=repeats)
    unpaused.save(unpaused.first, "new", loss=0)
    for pauses in schedules(unpaused.calls):
        job = Job(pauses, repeats=repeats)
        with contextlib.suppress(SupersededError):
            job.save(job.first, "stale", loss=0)
        job.check()


def test_a_replaced_master_knows_it_although_the_record_that_it_listed_is_gone():
    job = Job({1: 1, 2: MANY})
    with pytest.raises(SupersededError):
        job.first._records.check_claim(1)


def test_a_repeated_manifest_keeps_its_files_if_a_slow_claim_has_taken_its_number():
    job = Job({4: 1}, repeats=True)
    pause = job._pause

    def pause_and_claim():
        pause()
        if job.calls == 4:
            Records(job.open(FOLDER))._create(4, "claim", 2, [2, 3])

    job.first._records._store._pause = pause_and_claim
    with pytest.raises(SupersededError):
        job.save(job.first, "stale", loss=4)
    job.check()


@pytest.mark.parametrize("act", [lambda it: it.claim(2), lambda it: it.fence(1)])
def test_a_claim_that_is_paused_twice_neither_ends_a_later_master_nor_drops_its_checkpoints(act):
    for pauses in schedules(calls=4):
        job = Job({call: 2 * length for call, length in pauses.items()})
        with contextlib.suppress(SupersededError):
            act(job.first._records)
        job.check()
        if job.allocation > 1:
            job.save(job.last, "next", loss=3)
