"""What the scheduler does with a job whose store is out of service or full."""

import errno

import pytest
from core_harness import Rig

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.store import OutageError
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, State
from yarn_gpu_scheduler.core.model.messages import current_cause
from yarn_gpu_scheduler.core.policies.retry_policy import MAX_INFRA_FAILURES
from yarn_gpu_scheduler.files.storage_watch import launch_failure

QUOTA = "The DiskSpace quota of /user/ann is exceeded"


def preempted_into_an_outage(**fields):
    rig = Rig(nodes=1)
    victim = rig.run(4, can_save=True, **fields)
    urgent = rig.submit(4, priority=5)
    rig.handle(ev.StorageWaitChanged(rig.name(victim), "HDFS is in safe mode"))
    return rig, victim, urgent


def test_a_job_that_waits_for_storage_outlasts_max_grace_and_the_waiting_job_is_told():
    rig, victim, urgent = preempted_into_an_outage()
    assert "waiting for storage: HDFS is in safe mode" in victim.message
    rig.wait(1800)
    assert victim.allocation.outcome is None
    assert f"Job {victim.id} is waiting for storage" in rig.why(urgent).message


def test_a_master_cannot_wait_for_storage_for_ever():
    rig, victim, _ = preempted_into_an_outage()
    assert ev.KillApplication(rig.name(victim)) in rig.wait(1800 + 600)


@pytest.mark.parametrize(("claimed_s", "used_s"), [(1500, 100), (10**6, 0)])
def test_the_wait_does_not_use_up_the_time_limit(claimed_s, used_s):
    rig, victim, _ = preempted_into_an_outage(time_limit_s=1000)
    rig.now_s += 1600
    outcome = Outcome(EndReason.PREEMPTED, "", exits_confirmed=True, storage_wait_s=claimed_s)
    rig.handle(ev.AllocationEnded(rig.name(victim), outcome))
    assert (victim.state, victim.time_used_s) == (State.PENDING, used_s)


@pytest.mark.parametrize(("waited_s", "state"), [(1600, State.PENDING), (500, State.FAILED)])
def test_a_time_limit_that_passes_during_the_wait_fails_only_a_job_that_used_it(waited_s, state):
    rig, victim, _ = preempted_into_an_outage(time_limit_s=1000)
    rig.wait(1600)
    outcome = Outcome(victim.status.stop, "", exits_confirmed=True, storage_wait_s=waited_s)
    rig.handle(ev.AllocationEnded(rig.name(victim), outcome))
    assert victim.state == state


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OutageError("HDFS is in safe mode"), "safe mode"),
        (OSError(errno.ENOSPC, "No space left on device"), "is full"),
        (YarnGpuError(f"Failed to submit application, exception: {QUOTA}: quota = 1 B"), QUOTA),
    ],
)
def test_a_job_that_storage_keeps_from_starting_waits_however_long_that_takes(error, cause):
    rig = Rig()
    job = rig.submit(4)
    for _ in range(50):
        rig.handle(ev.AllocationEnded(rig.name(job), launch_failure(error)))
        assert (job.state, job.reason) == (State.PENDING, "STORAGE_LOST")
        assert cause in job.message
        rig.wait(64)
    assert (job.state, job.retry.infra_failures) == (State.STARTING, 0)


def test_a_job_that_holds_its_gpus_for_the_whole_timeout_in_vain_does_not_do_so_for_ever():
    rig = Rig()
    job = rig.submit(4)
    for _ in range(MAX_INFRA_FAILURES + 1):
        rig.wait(100)
        rig.claim(job)
        rig.handle(ev.StorageWaitChanged(rig.name(job), "a block is missing"))
        rig.now_s += 1800
        rig.end(job, EndReason.STORAGE_LOST)
    assert job.state == State.FAILED


def test_a_stop_is_awaited_only_once_another_job_counts_on_its_gpus():
    rig = Rig(nodes=1)
    job = rig.run(4, can_save=True)
    rig.handle(ev.SuspendRequested(job.id))
    assert not rig.core.is_awaited(job)
    rig.submit(4, priority=5)
    assert rig.core.is_awaited(job)


def test_a_starting_job_shows_how_far_its_copy_has_come():
    rig = Rig(nodes=1)
    job = rig.submit(4)
    rig.handle(ev.FetchProgressed(rig.name(job), "Worker 0 is copying."))
    assert current_cause(job).message == f"{job.message} Worker 0 is copying."
    rig.handle(ev.FetchProgressed(rig.name(job), ""))
    assert current_cause(job).message == job.message
