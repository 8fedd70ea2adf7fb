"""The simulation is worth only what it catches.

A bug that needs a certain fault returns its kind, which only saves CI the seeds that lack it.
"""

import asyncio

import pytest
from msgspec.structs import replace

from simulation.faults import Faults
from simulation.world import BrokenPromiseError, simulate
from yarn_gpu.master.gang.start_barrier import StartBarrier
from yarn_gpu.protocol import leases
from yarn_gpu.storage.checkpoints.layout import CheckpointLayout
from yarn_gpu.storage.downloads import TreeWriter
from yarn_gpu.storage.records import Records
from yarn_gpu.storage.retries import Retries
from yarn_gpu.worker.checkpoints.job_files import JobFiles
from yarn_gpu.worker.checkpoints.pauser import Pauser
from yarn_gpu.worker.files.save_detector import SaveDetector
from yarn_gpu_scheduler.core.lifecycle import lifecycle
from yarn_gpu_scheduler.core.lifecycle.device_ledger import DeviceLedger
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.queries import Wait
from yarn_gpu_scheduler.core.policies import retry_policy
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.reconcile import reports
from yarn_gpu_scheduler.reconcile.failure_detector import FailureDetector
from yarn_gpu_scheduler.state import clock
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import Lease

pytestmark = pytest.mark.slow


def one_ready_worker_opens_the_barrier(patch):
    real = StartBarrier._unready
    patch(StartBarrier, "_unready", lambda it: real(it) if real(it) == it._workers else [])


def gpus_that_are_given_out_are_not_noted(patch):
    patch(DeviceLedger, "own", lambda *_: None)
    patch(DeviceLedger, "_problem", lambda _ledger, gpu, _allocation: gpu.defect)


def gpus_come_free_before_the_leases_end(patch):
    patch(leases, "ranks_gone_s", lambda _: 3)
    return ["master_killed"]


def a_stop_gives_no_time_to_save(patch):
    real = reports.order_for

    def order_for(*args):
        order = real(*args)
        order.ClearField("grace")
        return order

    patch(reports, "order_for", order_for)


def pruning_takes_the_kept_checkpoints(patch):
    real = CheckpointLayout.prune
    patch(CheckpointLayout, "prune", lambda layout, dropped, kept: real(layout, kept, dropped))


def pruning_takes_the_claims_too(patch):
    real = Records.prune
    patch(Records, "prune", lambda it, old: real(it, {n - 1: each for n, each in old.items()}))


def an_allocation_is_launched_before_it_is_journaled(patch):
    real = Journal.save

    def save(journal, job, event, now_s):
        if job.state != State.STARTING or len(job.allocations) == 1:
            real(journal, job, event, now_s)

    patch(Journal, "save", save)


def nothing_is_said_while_the_cluster_is_out_of_reach(patch):
    real = Scheduler.waiting_reason
    patch(
        Scheduler,
        "waiting_reason",
        lambda s, job: Wait("", "") if s.paused_reason else real(s, job),
    )


def a_lost_node_spends_a_retry(patch):
    patch(retry_policy, "OWN_FAULTS", (*retry_policy.OWN_FAULTS, EndReason.NODE_LOST))


def a_recovering_resource_manager_is_believed(patch):
    patch(FailureDetector, "is_quiet", lambda *_: True)
    patch(FailureDetector, "is_missing", lambda *_: True)
    return ["resource_manager_restarts"]


def leases_are_waited_for_without_end(patch):
    patch(lifecycle.Lifecycle, "_release_within", lambda *_: None)
    return ["master_killed"]


def a_job_succeeds_before_its_files_are_stored(patch):
    real = JobFiles.finish

    async def finish(files, **how):
        await real(files, **how)
        files._report.storing_files = False

    patch(JobFiles, "finish", finish)


def the_last_look_at_the_files_is_skipped(patch):
    patch(Pauser, "ranks_ended", lambda _: asyncio.sleep(0))


def files_are_captured_in_the_middle_of_a_save(patch):
    patch(SaveDetector, "is_between_saves", lambda *_, **__: True)
    patch(SaveDetector, "left_out", lambda _: set())
    return ["rank_crashes"]


def restored_files_lose_their_modes(patch):
    real = TreeWriter.write
    patch(TreeWriter, "write", lambda to, entry, *rest: real(to, replace(entry, mode=None), *rest))


def no_upload_is_retried(patch):
    patch(Retries, "run", lambda _retries, _url, call, _again=None: call())
    return ["safe_mode"]


def a_lease_does_not_outlast_a_pause(patch):
    patch(leases, "worker_lease_s", lambda _: 15)
    return ["master_paused"]


def the_scheduler_keeps_time_by_the_wall_clock(patch):
    def step_far_ahead(faults):
        """Other steps seldom show the bug, and would cost CI hundreds of seeds."""
        host, steps_s = faults._scheduler_host, faults.world.clock.steps_s
        steps_s[host] = steps_s.get(host, 0) + 7200
        return host

    patch(Faults, "clock_steps", step_far_ahead)
    patch(clock.Clock, "now_s", lambda c: c._host.monotonic_s() + c._host.wall_clock_lead_s())
    return ["clock_steps"]


def a_commit_trusts_the_lease_and_checks_no_epoch(patch):
    patch(Lease, "check_epoch", Lease.check)
    return ["scheduler_frozen"]


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (one_ready_worker_opens_the_barrier, "1"),
        (gpus_that_are_given_out_are_not_noted, "2"),
        (gpus_come_free_before_the_leases_end, "2"),
        (a_stop_gives_no_time_to_save, "4"),
        (pruning_takes_the_kept_checkpoints, "5"),
        (pruning_takes_the_claims_too, "5"),
        (an_allocation_is_launched_before_it_is_journaled, "6"),
        (nothing_is_said_while_the_cluster_is_out_of_reach, "7"),
        (a_job_succeeds_before_its_files_are_stored, "8"),
        (the_last_look_at_the_files_is_skipped, "8"),
        (files_are_captured_in_the_middle_of_a_save, "9"),
        (restored_files_lose_their_modes, "9"),
        (a_lost_node_spends_a_retry, "retries"),
        (a_recovering_resource_manager_is_believed, "outage"),
        (no_upload_is_retried, "outage"),
        (a_lease_does_not_outlast_a_pause, "outage"),
        (the_scheduler_keeps_time_by_the_wall_clock, "result"),
        (a_commit_trusts_the_lease_and_checks_no_epoch, "stale"),
        (leases_are_waited_for_without_end, "progress"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, promise):
    faults = plant(monkeypatch.setattr) or ()
    told = (str(error) for error in failures(faults) if error.promise == promise)
    assert "Replay it with" in next(told, "No seed caught it.")


def failures(faults):
    for seed in range(400):
        try:
            simulate(seed, faults)
        except BrokenPromiseError as error:
            yield error
