"""Calls that share a commit, and what each of them and everyone else can see meanwhile."""

import asyncio
import contextlib
import sqlite3

import pytest
from past import submissions_on

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.v1.api_pb2 import SubmitJobRequest
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.config.file import Access, Config
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.engine import group_commit
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.spool import Spool


class Rig:
    def __init__(self, folder, journal):
        access = Access(max_jobs_per_user=4, trust_all_users=True)
        config = Config(state_dir=str(folder), backend="local", access=access)
        self.engine = engine = Engine(
            Scheduler(Settings(), POLICIES["gpu-fifo"]()), journal, Host()
        )
        engine.handle(ev.NodesSeen((ev.NodeReport("node", Resources(0, 2, 8192)),), 0))
        spool = Spool(folder)
        self.folders = folders = JobFolders(engine, spool, Stores())
        self._submissions = submissions_on(config, engine, spool, folders)
        self.statements, self._journal_path = [], journal.database.path
        journal.database.connection.set_trace_callback(self.statements.append)

    def durable(self):
        """By another connection, which sees only what has been committed."""
        with contextlib.closing(sqlite3.connect(self._journal_path)) as db:
            return {job_id for (job_id,) in db.execute("SELECT id FROM jobs")}

    async def submit(self, key, **keys):
        request = SubmitJobRequest(spec=JobSpec(command="true", **keys).to_proto(), request_id=key)
        try:
            job = await self._submissions.submit(request, Caller("ada", False, "token"), None)
        except YarnGpuError as error:
            return error.reason
        assert job.id in self.durable()
        return job.id


@pytest.fixture
def rig(tmp_path, journal):
    return Rig(tmp_path, journal)


def test_submits_share_a_commit_and_each_gets_its_own_answer(rig):
    heard = []
    rig.engine.listeners.append(lambda order: heard.append((type(order), rig.durable())))

    async def run():
        calls = [rig.submit(key) for key in "aabcde"]
        answers = asyncio.gather(rig.submit("large", workers=100), *calls)
        while not answers.done():
            assert set(rig.engine.jobs) == rig.durable()
            await asyncio.sleep(0)
        return answers.result()

    large, first, repeat, *others, over = asyncio.run(run())
    assert (large, repeat, over) == ("NEVER_FITS", first, "TOO_MANY_JOBS")
    assert rig.durable() == {first, *others}
    assert len(rig.durable()) == 4
    assert rig.statements.count("COMMIT") == 1
    assert {kind for kind, _ in heard} == {ev.SaveJob, ev.StartApplication}
    assert all(durable == rig.durable() for _, durable in heard)


def test_a_crowd_is_committed_in_groups_of_bounded_size(rig, monkeypatch):
    monkeypatch.setattr(group_commit, "_MAX_GROUP", 3)
    # Not even a listener that fails leaves the rest waiting.
    rig.engine.listeners.append(lambda _: 1 / 0)

    async def run():
        return await asyncio.gather(*map(rig.submit, "abcd"))

    assert set(asyncio.run(run())) == rig.durable()
    assert rig.statements.count("COMMIT") == 2


def test_a_caller_who_has_gone_leaves_no_job_and_holds_up_nobody(rig):
    async def run():
        gone, other = (asyncio.ensure_future(rig.submit(key)) for key in "ab")
        await asyncio.sleep(0)
        gone.cancel()
        return {await other, await rig.submit("c")}

    assert asyncio.run(run()) == rig.durable()


def test_folders_are_written_in_the_background_and_at_once_for_a_launch(rig, tmp_path):
    def written():
        return {path.parent.name for path in tmp_path.glob("jobs/*/job.json")}

    async def scene():
        ids = [await rig.submit(key) for key in "abcd"]
        await rig.folders.write(ids[-1])
        assert written() == {ids[-1]}
        writer = asyncio.create_task(rig.folders.keep_writing())
        async with asyncio.timeout(60):
            while written() != set(ids):
                await asyncio.sleep(0.01)
        writer.cancel()

    asyncio.run(scene())
