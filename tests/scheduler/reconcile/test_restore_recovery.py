"""A restored journal beside job folders that have moved on."""

import asyncio
import time

import pytest
from core_harness import Rig
from past import engine_on, past_job, record

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.records import SupersededError
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model import jobs
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.reconcile import restore_recovery


class Restored:
    """The backup has one job, after its first allocation and attempt."""

    def __init__(self, journal, root, state):
        record(journal, [past_job(1, state=state, can_save=True)], root)
        journal.last_restore.begin(time.time())
        self.engine, self.running = engine_on(journal), {}
        self.recovery = restore_recovery.RestoreRecovery(
            self.engine, Stores(), lambda: self.applications()
        )
        self.folder = JobFolder(f"{root}/1-bcdfg")
        self.ran(1, "TIME_SLICE")

    def applications(self):
        return self.running

    def ran(self, number, reason=None):
        self.folder.records.claim(number)
        self.folder.logs(number, 0).write(0, b"\n")
        if reason:
            code = job_pb2.EndReason.Value(f"END_REASON_{reason}")
            outcome = Outcome(reason=code, exits_confirmed=True, attempt=number)
            outcome.run_time.seconds = 60
            outcome.training.checkpoint.name = f"step-{number}"
            outcome.training.checkpoint.attempt = number
            self.folder.write_outcome(number, outcome)

    def check(self):
        asyncio.run(self.recovery.check())
        return self.engine.job("1")


@pytest.fixture
def restored(journal, tmp_path):
    return lambda state=State.PENDING: Restored(journal, tmp_path / "jobs", state)


@pytest.mark.parametrize(
    ("state", "since", "then", "allocation"),
    [
        (State.PENDING, [], State.STARTING, 2),
        (State.PENDING, ["TIME_SLICE", "PREEMPTED"], State.STARTING, 4),
        (State.PENDING, ["TIME_SLICE", "COMPLETED"], State.SUCCEEDED, 3),
        (State.PENDING, ["CANCELLED"], State.CANCELLED, 2),
        (State.PENDING, ["SUSPENDED"], State.SUSPENDED, 2),
        (State.PENDING, ["RANK_FAILED"], State.FAILED, 2),
        (State.PENDING, ["RANK_FAILED", "COMPLETED"], State.SUCCEEDED, 3),
        (State.SUSPENDED, ["TIME_SLICE"], State.SUSPENDED, 2),
        (State.SUSPENDED, ["COMPLETED"], State.SUCCEEDED, 2),
    ],
)
def test_a_job_goes_on_from_where_its_folder_left_off(restored, state, since, then, allocation):
    rig = restored(state)
    for number, reason in enumerate(since, 2):
        rig.ran(number, reason)
    assert rig.engine.job("1").allocation is None
    job = rig.check()
    assert (job.state, job.allocations[-1].number, job.status.restored) == (then, allocation, False)
    assert [attempt.outcome.reason for attempt in job.attempts[1:]] == since
    assert job.time_used_s == pytest.approx(3600 + 60 * len(since))


def test_an_ended_job_that_was_resumed_since_is_not_started_beside_itself(restored):
    rig = restored(State.FAILED)
    rig.ran(2)
    rig.running = {"application_7": "1-bcdfg-2"}
    rig.engine.handle(ev.JobResumed(rig.engine.job("1")))
    job = rig.check()
    assert job.allocation is None
    assert "application_7" in rig.engine.explain(job, time.time()).message
    rig.folder.records.check_claim(2)


def test_a_master_that_vanished_is_fenced_and_its_leases_are_waited_out(restored, monkeypatch):
    rig = restored()
    rig.ran(2)
    assert "surely gone" in rig.check().message
    with pytest.raises(SupersededError):
        rig.folder.records.check_claim(2)
    assert rig.check().allocation is None
    later_s = time.monotonic() + 47
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    job = rig.check()
    assert (job.allocation.number, len(job.attempts), job.retry.retries_spent) == (3, 2, 0)


def test_the_leases_of_a_vanished_master_are_those_that_its_claim_names(restored):
    rig = restored()
    rig.ran(2)
    rig.folder.records.claim(2, silence_s=141)
    assert "waits 3m," in rig.check().message


def test_nothing_starts_while_the_cluster_or_the_folder_cannot_be_asked(restored, tmp_path):
    def unreachable():
        raise YarnGpuError("no ResourceManager")

    rig = restored()
    rig.applications = unreachable
    assert "no ResourceManager" in rig.check().message
    rig.applications = dict
    blocker = tmp_path / "jobs/1-bcdfg/records/00000002.json"
    blocker.mkdir()
    assert "folder cannot be checked" in rig.check().message
    blocker.rmdir()
    assert rig.check().state == State.STARTING


def test_a_job_whose_spec_changed_since_waits_for_its_owner(restored, journal):
    rig = restored()
    rig.folder.store.create("job-v1.json", b"{}")
    assert (rig.check().state, journal.task("1-bcdfg").revision) == (State.SUSPENDED, 2)


def test_a_job_that_crashed_and_then_completed_in_one_allocation_is_not_run_again(restored):
    """The core takes that outcome for a master that waited in vain after the crash."""
    rig = restored()
    rig.engine.job("1").allocations[0].outcome = jobs.Outcome(jobs.EndReason.RANK_FAILED, "")
    rig.folder.store.remove("outcomes")
    done = Outcome(reason=job_pb2.END_REASON_COMPLETED, exits_confirmed=True, attempt=2)
    rig.folder.write_outcome(1, done)
    assert rig.check().state == State.SUCCEEDED


@pytest.mark.parametrize("is_restored", [True, False])
def test_only_a_restored_job_is_believed_about_an_attempt_that_the_journal_lacks(is_restored):
    rig = Rig(nodes=1)
    job = rig.submit(1, workers=2)
    job.status.restored = is_restored
    rig.handle(ev.AttemptFound(rig.name(job), 1, ("n1/0", "n1/1")))
    assert (job.state == State.RUNNING) == is_restored
    assert (rig.run(1).attempt.gpus[0][0].uuid == "n1/2") == is_restored


def test_a_job_that_is_pruned_before_it_could_be_checked_is_dropped(restored, journal):
    rig = restored()
    rig.engine.handle(ev.CancelRequested("1-bcdfg"))
    journal.forget([rig.engine.job("1")])
    asyncio.run(rig.recovery.check())
    assert journal.job("1") is None
