"""A backup that has jobs outside the queue, beside job folders that have moved on."""

import asyncio
import time

import pytest
from past import engine_on, past_job, record

from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu_scheduler.core.model.jobs import Condition, State, Sweep
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.reconcile.restore_recovery import RestoreRecovery


def waiting(number, **fields):
    job = past_job(number, state=State.PENDING, gpus=1, end_s=time.time() - 100 + number, **fields)
    job.allocations, job.attempts = [], []
    return job


def after(number, ending, target):
    return waiting(number, after=(Condition(target, ending),), gated=True)


@pytest.fixture
def restore(journal, tmp_path):
    """Given how jobs ended after the backup and which still run, what became of each."""

    def call(jobs, ended, running=()):
        record(journal, jobs, tmp_path)
        journal.last_restore.begin(time.time())
        for number, reason in ended.items():
            folder = JobFolder(f"{tmp_path}/{number}-bcdfg")
            folder.records.claim(1)
            code = job_pb2.EndReason.Value(f"END_REASON_{reason}")
            folder.write_outcome(1, Outcome(reason=code, exits_confirmed=True, attempt=1))
        engine = engine_on(journal)
        assert not list(engine.placed())
        labels = {f"application_{number}": f"{number}-bcdfg-1" for number in running}
        catch_up = RestoreRecovery(engine, Stores(), lambda: labels)
        for _ in range(2):
            asyncio.run(catch_up.check())
        found = [engine.job(job.id) for job in jobs]
        return ["placed" if j.allocation else engine.waiting_reason(j).reason for j in found]

    return call


@pytest.mark.parametrize(
    ("ended", "running", "then"),
    [
        ({}, [], ["placed", "AFTER", "AFTER"]),
        ({1: "COMPLETED"}, [], ["COMPLETED", "placed", "AFTER"]),
        ({1: "COMPLETED"}, [2], ["COMPLETED", "RESTORED", "AFTER"]),
        ({1: "COMPLETED", 2: "COMPLETED"}, [], ["COMPLETED", "COMPLETED", "placed"]),
        ({1: "RANK_FAILED"}, [], ["RANK_FAILED", "AFTER_UNMET", "AFTER_UNMET"]),
        # Its owner had resumed it with `after=null`, which does not bring back the third.
        ({1: "RANK_FAILED", 2: "COMPLETED"}, [], ["RANK_FAILED", "COMPLETED", "AFTER_UNMET"]),
    ],
)
def test_a_pipeline_goes_on_from_where_it_had_got_to(restore, ended, running, then):
    jobs = [waiting(1), after(2, "succeeded", "1-bcdfg"), after(3, "succeeded", "2-bcdfg")]
    assert restore(jobs, ended, running) == then


def test_a_sweep_runs_no_job_twice_and_keeps_its_cap(restore):
    sweep = Sweep("sweep-1-bcdfg", "tuning", 6, max_running=2)
    jobs = [waiting(number, sweep=sweep, gated=number > 2) for number in range(1, 7)]
    jobs.append(after(7, "ended", sweep.id))
    then = restore(jobs, dict.fromkeys((1, 2, 4), "COMPLETED"), running=[3])
    assert then == [*["COMPLETED"] * 2, "RESTORED", "COMPLETED", "placed", "SWEEP_CAP", "AFTER"]
