"""A sweep's jobs share one stored copy of their snapshot."""

import asyncio
import shutil

import pytest
from past import engine_on, submissions_on

from yarn_gpu.spec import JobSpec, Sweep
from yarn_gpu.v1.api_pb2 import SubmitJobRequest
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.config.file import Access, Config, Retention
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.operations.pruning import Pruning
from yarn_gpu_scheduler.state.spool import Spool


class Rig:
    def __init__(self, folder, journal):
        config = Config(state_dir=str(folder), backend="local", access=Access(trust_all_users=True))
        spool = Spool(folder)
        self.root, self.engine = folder / "jobs", engine_on(journal)
        self.journal = journal
        self.folders = JobFolders(self.engine, spool, Stores())
        self._submissions = submissions_on(config, self.engine, spool, self.folders)

    async def submit(self, user, size):
        """The sweep's folder, and its jobs."""

        async def pieces():
            yield b"the same code"

        sweep = Sweep(grid={"n": tuple(map(str, range(size)))})
        request = SubmitJobRequest(
            spec=JobSpec(command="echo ${params.n}", sweep=sweep).to_proto(),
            snapshot_id=await self._submissions.upload(pieces(), user),
        )
        first = await self._submissions.submit(request, Caller(user, False, "token"), None)
        return self.root / first.sweep.id, self.engine.sweep_jobs(first.sweep.id)

    async def write_all(self):
        while not self.folders._unwritten.empty():
            await self.folders._write_in_background(self.folders._unwritten.get_nowait())

    def cancel(self, ids):
        for job_id in reversed(ids):
            self.engine.handle(ev.CancelRequested(job_id))
            if job := self.engine.jobs.get(job_id):
                name = ev.AllocationId(job_id, job.allocations[-1].number)
                self.engine.handle(ev.ApplicationGone(name))

    def copies(self):
        return {path.parent.parent for path in self.root.glob("*/snapshots/*")}


@pytest.fixture
def rig(tmp_path, journal):
    return Rig(tmp_path, journal)


def test_each_sweep_has_one_private_copy_even_if_its_jobs_start_together(rig):
    async def scene():
        (adas, ids), (bobs, _) = await rig.submit("ada", 20), await rig.submit("bob", 20)
        await asyncio.gather(rig.write_all(), *map(rig.folders.write, ids))
        assert rig.copies() == {adas, bobs}
        assert [folder.stat().st_mode & 0o777 for folder in (adas, bobs)] == [0o700, 0o700]

    asyncio.run(scene())


def test_a_cancelled_sweep_stores_only_that_copy_which_goes_with_its_last_job(rig, monkeypatch):
    async def scene():
        folder, ids = await rig.submit("ada", 200)
        rig.cancel(ids)
        await rig.write_all()
        ended = [job_id for job_id in ids if rig.engine.job(job_id).state.ended]
        assert (len(ended), list(rig.root.iterdir()), rig.copies()) == (200, [folder], {folder})

        def prune(*running):
            applications = {job_id: f"{job_id}-1" for job_id in running}
            return Pruning(
                Retention(jobs_s=86400), rig.engine, rig.journal, Stores(), lambda: applications
            ).prune()

        later_s = rig.engine.clock.now_s() + 2 * 86400
        monkeypatch.setattr(rig.engine.clock, "now_s", lambda: later_s)
        assert await prune(ids[150])
        assert rig.engine.sweep_jobs(folder.name) == [ids[150]]
        assert rig.copies() == {folder}
        assert await prune()
        assert list(rig.root.iterdir()) == []

    asyncio.run(scene())


@pytest.mark.slow
def test_a_job_of_a_sweep_resumes_from_the_shared_copy_and_then_with_code_of_its_own(cluster):
    command = "cat code.txt; echo ${params.n} >> runs; exit 1"
    keys = {"sweep": {"grid": {"n": [1, 2]}}, "checkpoint": {}}
    file = cluster.job_file(command, {"code.txt": "old\n"}, **keys)
    sweep = cluster.run("submit", file).stdout.strip()
    number = int(sweep.split("-")[1])
    first, second = (cluster.until_state(str(n), "FAILED")["id"] for n in (number, number + 1))
    # As a day after the sweep's end, and once the first job has been pruned.
    (stored,) = (cluster.state_dir / "jobs" / sweep / "snapshots").iterdir()
    (cluster.state_dir / "snapshots" / stored.name.removesuffix(".tar.gz")).unlink()
    shutil.rmtree(cluster.state_dir / "jobs" / first)
    (file.parent / "code.txt").write_text("new\n")

    for attempt, flags, code in ((2, (), "old"), (3, ("--update-code",), "new")):
        cluster.run("resume", second, *flags)
        cluster.until_state(second, "FAILED")
        assert cluster.lines(second, attempt=attempt)[-1] == code
    assert len(list((cluster.state_dir / "jobs" / second / "snapshots").iterdir())) == 1
