import asyncio
import logging
import time

import pytest
from past import DAY, engine_on, past_job, record

from yarn_gpu.spec import After, JobSpec, Runtime
from yarn_gpu_scheduler.api.usage import usage_between
from yarn_gpu_scheduler.config.file import Retention
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.holds import COPIED
from yarn_gpu_scheduler.core.model.jobs import Condition, State, Sweep
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.operations import pruning

MONTH = Retention(jobs_s=30 * DAY)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "jobs"


@pytest.fixture
def add(journal, root):
    def call(*numbers, days=40, state=State.SUCCEEDED, **spec):
        jobs = [past_job(n, state=state, end_s=time.time() - days * DAY) for n in numbers]
        record(journal, jobs, root, JobSpec(command="true", **spec).to_proto())
        for job in jobs:
            (root / job.id / "checkpoints").mkdir(parents=True)

    return call


@pytest.fixture
def left(journal, root):
    """The jobs with a record, and those with a folder."""
    return lambda: (
        sorted(job.number for job in journal.newest((), before=10**6, limit=10**6)),
        sorted(int(path.name.partition("-")[0]) for path in root.iterdir()),
    )


def prune(journal, retention=MONTH, running=None):
    return asyncio.run(
        pruning.Pruning(
            retention, engine_on(journal), journal, Stores(), lambda: running or {}
        ).prune()
    )


def test_only_old_jobs_that_nothing_needs_are_pruned(journal, root, add, left):
    add(1, days=20)
    add(2, state=State.SUSPENDED, params={"weights": f"{root}/3-bcdfg/checkpoints/step-9"})
    add(3, 4)
    add(5, state=State.PENDING)
    add(*range(6, 240), state=State.FAILED)
    usage = usage_between(journal.database, 0, time.time(), time.time())
    assert prune(journal, running={"application_1": "4-bcdfg-2"})
    assert left() == ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5])
    assert usage_between(journal.database, 0, time.time(), time.time()) == usage
    assert (usage[0].jobs, journal.last_number()) == (239, 239)


def test_a_sweep_stays_whole_while_an_unfinished_job_names_it(journal, root, add, left):
    for number in range(1, 5):
        sweep = Sweep(f"sweep-{1 if number < 3 else 3}-bcdfg", "tuning", 2)
        record(journal, [past_job(number, end_s=time.time() - 40 * DAY, sweep=sweep)], root)
    add(5, state=State.SUSPENDED, after=After(succeeded="sweep-1-bcdfg"))
    assert prune(journal)
    assert left()[0] == [1, 2, 5]


def test_a_sweep_stays_whole_while_one_of_its_jobs_is_used(journal, root, add, left):
    """The job that was left would otherwise pass for the sweep's best."""
    sweep, old = Sweep("sweep-1-bcdfg", "tuning", 2), time.time() - 40 * DAY
    record(journal, [past_job(number, end_s=old, sweep=sweep) for number in (1, 2)], root)
    add(3, state=State.SUSPENDED, runtime=Runtime(files={"a": "job://2-bcdfg/outputs"}))
    assert prune(journal)
    assert left()[0] == [1, 2, 3]


def test_a_job_or_a_sweep_stays_while_an_unfinished_job_takes_its_files(journal, root, add, left):
    for number in (1, 2):
        sweep = Sweep("sweep-1-bcdfg", "tuning", 2)
        record(journal, [past_job(number, end_s=time.time() - 40 * DAY, sweep=sweep)], root)
    add(3, 4)
    files = {"a": "job://sweep-1-bcdfg/best/outputs", "b": "job://3-bcdfg/checkpoints/last"}
    add(5, state=State.SUSPENDED, runtime=Runtime(files=files))
    assert prune(journal)
    assert left()[0] == [1, 2, 3, 5]


def test_a_job_stays_until_another_has_copied_its_checkpoint(journal, root, add, left):
    add(1, 2)
    after = (Condition("1-bcdfg", COPIED),)
    record(journal, [past_job(3, state=State.SUSPENDED, after=after, gated=True)], root)
    assert prune(journal)
    assert left()[0] == [1, 3]


@pytest.mark.parametrize("last", [{"end_s": time.time()}, {"state": State.SUSPENDED}])
def test_a_sweep_is_as_old_as_its_last_job(journal, root, last):
    sweep = Sweep("sweep-1-bcdfg", "tuning", 2)
    old = {"end_s": time.time() - 40 * DAY}
    jobs = [past_job(1, sweep=sweep, **old), past_job(2, sweep=sweep, **last), past_job(3, **old)]
    record(journal, jobs, root)
    assert prune(journal)
    assert [job.number for job in journal.newest((), limit=9)] == [2, 1]


@pytest.mark.parametrize("retention", [Retention(), Retention(jobs_s=DAY, dry_run=True)])
def test_nothing_goes_by_default_or_in_a_dry_run(journal, root, add, left, caplog, retention):
    add(1)
    with caplog.at_level(logging.INFO):
        prune(journal, retention)
    assert left() == ([1], [1])
    assert (f"Would prune job 1-bcdfg: {root}/1-bcdfg" in caplog.text) == retention.dry_run


def test_nothing_outside_a_jobs_folder_is_touched(journal, root, add, left, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "model").touch()
    add(1, 2)
    (root / "1-bcdfg/checkpoints/link").symlink_to(outside)
    (root / "2-bcdfg").rename(tmp_path / "moved")
    (root / "2-bcdfg").symlink_to(outside)
    assert prune(journal)
    assert left() == ([], [])
    assert (outside / "model").exists()


@pytest.mark.parametrize("failure", [SystemExit, PermissionError])
def test_a_pass_that_crashes_or_fails_is_finished_by_the_next(
    journal, add, left, monkeypatch, failure
):
    def store_for(stores, url, owner, real=Stores.store_for):
        if url.endswith("2-bcdfg"):
            raise failure
        return real(stores, url, owner)

    add(1, 2, 3)
    with monkeypatch.context() as patch:
        patch.setattr(Stores, "store_for", store_for)
        if failure is SystemExit:
            with pytest.raises(SystemExit):
                prune(journal)
        else:
            assert not prune(journal)
    assert left() == ([], [2, 3] if failure is SystemExit else [2])
    assert prune(journal)
    assert left() == ([], [])
    assert journal.pruned_folders(after="", limit=9) == []


def test_a_job_that_is_resumed_during_a_pass_stays(journal, add, left):
    async def resume():
        engine.handle(ev.JobResumed(engine.job("1")))

    def applications():
        asyncio.run_coroutine_threadsafe(resume(), loop).result()
        return {}

    add(1, 2)
    engine = engine_on(journal)
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        runner.run(pruning.Pruning(MONTH, engine, journal, Stores(), applications).prune())
    assert left() == ([1], [1])


def test_after_a_restore_every_job_gets_the_whole_period_again(journal, add, left):
    """It may have been resumed since the backup."""
    add(1)
    journal.last_restore.begin(time.time())
    prune(journal)
    assert left() == ([1], [1])
