"""Deleting, on a real journal and real folders, with nothing launched."""

import asyncio
import threading

import pytest
from past import engine_on, past_job, record
from people import refused

from yarn_gpu.spec import After, JobSpec
from yarn_gpu.v1.api_pb2 import DeleteJobRequest
from yarn_gpu_scheduler.api import deletion
from yarn_gpu_scheduler.config.file import Retention
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.holds import COPIED
from yarn_gpu_scheduler.core.model.jobs import Condition, State, Sweep
from yarn_gpu_scheduler.core.model.training import Checkpoint
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.operations.pruning import Pruning
from yarn_gpu_scheduler.state.spool import Spool

SWEEP = Sweep("sweep-1-bcdfg", "tuning", 1)


class Site:
    def __init__(self, journal, folder):
        self.journal, self.root, self.spool = journal, folder / "jobs", Spool(folder)

    def add(self, number, spec=None, **fields):
        job = past_job(number, **fields)
        record(self.journal, [job], self.root, JobSpec(command="true", **spec or {}).to_proto())
        (self.root / job.id / "logs").mkdir(parents=True)
        (self.root / job.id / "logs/0").write_text("12345")

    def start(self, applications=dict, retention=None):
        self.engine, stores = engine_on(self.journal), Stores()
        self.pruning = Pruning(retention or Retention(), self.engine, self.journal, stores, dict)
        self.folders = JobFolders(self.engine, self.spool, stores)
        self.api = deletion.DeletionApi(
            self.engine, self.pruning.removal, self.folders, stores, applications
        )
        return self

    def delete(self, number, dry_run=False):
        request = DeleteJobRequest(job_id=f"{number}-bcdfg", dry_run=dry_run)
        return self.api.DeleteJob(request, None)

    def left(self):
        """The jobs with a record, and those with a folder."""
        return (
            sorted(job.number for job in self.journal.newest((), limit=99)),
            sorted(int(path.name.partition("-")[0]) for path in self.root.iterdir()),
        )


@pytest.fixture
def site(journal, tmp_path):
    return Site(journal, tmp_path)


def saved_in(folder):
    return Checkpoint("step-1", f"{folder}/step-1", 1, 1, 5, "", 0, {})


def test_a_dry_run_says_what_goes_and_only_the_jobs_own_folder_does(site, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "weights").write_text("of two jobs")
    for number in (1, 2):
        site.add(number, {"checkpoint": {"dir": str(shared)}}, checkpoint=saved_in(shared))
    (site.root / "1-bcdfg/link").symlink_to(shared)
    preview = asyncio.run(site.start().delete(1, dry_run=True))
    assert (preview.stored_bytes, preview.kept_folder) == (5 + len(str(shared)), str(shared))
    assert (preview.refusal, site.left()) == ("", ([1, 2], [1, 2]))
    assert asyncio.run(site.delete(1)) == preview
    assert (site.left(), (shared / "weights").exists()) == (([2], [2]), True)


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ({"env": {"WEIGHTS": "hdfs:///jobs/1-bcdfg/checkpoints"}}, {}),
        ({"after": After(ended=SWEEP.id)}, {}),
        ({"runtime": {"files": {"weights": "job://1-bcdfg/checkpoints/best"}}}, {}),
        ({"runtime": {"files": {"winner": f"job://{SWEEP.id}/best/outputs"}}}, {}),
        ({}, {"after": (Condition("1-bcdfg", COPIED),), "gated": True}),
    ],
)
def test_a_job_stays_until_the_job_that_needs_it_has_ended(site, spec, fields):
    site.add(1, sweep=SWEEP)
    site.add(2, spec, state=State.SUSPENDED, **fields)
    with refused("JOB_IN_USE", "still needed by 2-bcdfg"):
        asyncio.run(site.start().delete(1))
    with refused("WRONG_STATE", "`yarn-gpu cancel 2-bcdfg`"):
        asyncio.run(site.delete(2))
    site.engine.handle(ev.CancelRequested("2-bcdfg"))
    asyncio.run(site.delete(1))
    assert site.left() == ([2], [2])


def test_neither_delete_nor_pruning_takes_the_checkpoint_of_another_ended_job(site):
    site.add(1, end_s=10**6)
    site.add(2, checkpoint=saved_in(site.root / "1-bcdfg/checkpoints"))
    asyncio.run(site.start(retention=Retention(jobs_s=10**7)).pruning.prune())
    with refused("JOB_IN_USE", "checkpoints of 2-bcdfg"):
        asyncio.run(site.start().delete(1))
    assert asyncio.run(site.delete(1, dry_run=True)).delete_first == ["2-bcdfg"]
    asyncio.run(site.delete(2))
    asyncio.run(site.delete(1))
    assert site.left() == ([], [])


def test_a_job_stays_while_its_checkpoint_is_copied(site):
    site.add(1)
    with site.start().engine.copying("1-bcdfg"), refused("JOB_IN_USE", "being copied"):
        asyncio.run(site.delete(1))


@pytest.mark.parametrize(("resumed", "reason"), [("1", "WRONG_STATE"), ("2", "JOB_IN_USE")])
def test_a_resume_during_the_call_wins(site, resumed, reason):
    async def resume():
        site.engine.handle(ev.JobResumed(site.engine.job(resumed)))

    def applications():
        asyncio.run_coroutine_threadsafe(resume(), loop).result()
        return {}

    site.add(1)
    site.add(2, {"after": After(ended="1-bcdfg")})
    with asyncio.Runner() as runner, refused(reason):
        loop = runner.get_loop()
        runner.run(site.start(applications).delete(1))
    assert site.left() == ([1, 2], [1, 2])


def test_the_folder_goes_only_after_its_last_writers(site, monkeypatch):
    """The job's master is still there at first, and the scheduler is writing the job's spec."""

    def applications():
        if masters:
            return {"application_1": masters.pop()}
        may_write.set()
        return {}

    def create(folders, task, owner, real=JobFolders._create):
        may_write.wait()
        real(folders, task, owner)

    async def both():
        await asyncio.gather(site.folders.write("1-bcdfg"), site.delete(1))

    masters, may_write = ["1-bcdfg-1"] * 2, threading.Event()
    monkeypatch.setattr(deletion, "_POLL_S", 0)
    monkeypatch.setattr(JobFolders, "_create", create)
    site.add(1)
    site.start(applications)
    asyncio.run(both())
    assert site.left() == ([], [])


@pytest.mark.parametrize("failure", [SystemExit, PermissionError])
def test_what_a_crash_or_a_failure_leaves_goes_after_a_restart(site, monkeypatch, failure):
    def remove(_path):
        raise failure

    site.add(1)
    with monkeypatch.context() as patch:
        patch.setattr("yarn_gpu.storage.store.remove_path", remove)
        if failure is SystemExit:
            with pytest.raises(SystemExit):
                asyncio.run(site.start().delete(1))
        else:
            assert "cannot be removed now" in asyncio.run(site.start().delete(1)).warnings[0]
    assert site.left() == ([], [1])
    assert asyncio.run(site.start().pruning.prune())
    assert site.left() == ([], [])
