"""Takeovers at moments that the seeds seldom hit. The promises are checked throughout."""

import pytest

from simulation.scenes import staged
from simulation.standby import DATABASE
from yarn_gpu_scheduler.core.model import events as ev

pytestmark = pytest.mark.slow

FOR_GOOD_S = 10_000


def freeze(scheduler, seconds):
    """Its clock stands still too, so only the database can tell it that it is stale."""
    scheduler.process.offset_s -= seconds
    scheduler.process.pause(seconds)


def ask(scene, at_s, event, user_job):
    scene.at(at_s, lambda: scene.scheduler.engine.handle(event(user_job.id)))


def reasons(job):
    return [attempt.outcome.reason for attempt in job.attempts]


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_master_finds_a_standby_that_was_added_after_it_started(fault):
    with staged(standby_after_s=15) as scene:
        user_job = scene.submit(0, "job", 300, saves=True)
        fail = (lambda it, seconds: it.kill(seconds)) if fault == "killed" else freeze
        scene.clock.after(25, lambda: fail(scene.scheduler, FOR_GOOD_S))
        ask(scene, 40, ev.SuspendRequested, user_job)
        ask(scene, 60, ev.CancelRequested, user_job)
        user_job.cancelled = True
        scene.play()
        job = scene.job(user_job)
        assert job.allocations[0].schedulers == ("scheduler:7390",)
        assert (reasons(job), bool(job.status.checkpoint)) == (["SUSPENDED"], True)


def test_a_master_that_knows_only_the_old_address_runs_on_and_loses_nothing_to_a_preemption():
    """So it is for a master of the first release, too."""
    with staged(standby_after_s=20) as scene:
        user_job = scene.submit(0, "job", 300, saves=True)
        urgent = scene.submit(30, "urgent", 2, priority=2)
        scene.clock.after(15, lambda: scene.scheduler.kill(FOR_GOOD_S))
        scene.play()
        assert reasons(scene.job(user_job)) == reasons(scene.job(urgent)) == ["COMPLETED"]


def test_a_master_that_knows_only_the_old_address_can_be_cancelled():
    with staged(standby_after_s=20) as scene:
        user_job = scene.submit(0, "job", 1000, saves=True)
        scene.clock.after(15, lambda: scene.scheduler.kill(FOR_GOOD_S))
        ask(scene, 30, ev.CancelRequested, user_job)
        user_job.cancelled = True
        scene.play()
        assert reasons(scene.job(user_job)) == ["CANCELLED"]
        assert scene.clock.now_s < 300


def test_a_master_obeys_a_scheduler_whose_database_has_lower_epochs():
    with staged(standby_after_s=FOR_GOOD_S) as scene:
        user_job = scene.submit(0, "job", 300, saves=True)

        def move():
            scene.scheduler.kill(1)
            scene.clock.steps_s[DATABASE] = -86_400
            scene.scheduler.journal.database.unguarded("UPDATE lease SET epoch = 1")

        scene.clock.after(15, move)
        ask(scene, 30, ev.SuspendRequested, user_job)
        ask(scene, 50, ev.CancelRequested, user_job)
        user_job.cancelled = True
        scene.play()
        job = scene.job(user_job)
        assert (reasons(job), bool(job.status.checkpoint)) == (["SUSPENDED"], True)


def test_a_stale_launch_gets_no_container_and_ends():
    with staged(standby_after_s=1, early_masters=0) as scene:
        user_job = scene.submit(0, "job", 60)
        launched = scene.promises.launched

        def freeze_before_the_first_launch(launch):
            scene.promises.launched = launched
            freeze(scene.scheduler, 40)

        scene.promises.launched = freeze_before_the_first_launch
        scene.play()
        assert scene.applications(user_job) == [("usual", True), ("usual", False)]
        job = scene.job(user_job)
        assert (reasons(job), job.retry.retries_spent) == (["COMPLETED"], 0)


def test_a_woken_scheduler_neither_kills_nor_disowns_what_the_new_one_started():
    with staged(standby_after_s=1) as scene:
        user_job = scene.submit(15, "job", 60)
        admitted = []

        def act_on_its_old_view(old):
            (application,) = scene.yarn.applications.values()
            old.reconciler._kill(application.id)
            gate = scene.network.servers[old.address].gate
            admitted.append(gate("", application.launch.credentials.scheduler.token))

        def strike():
            freeze(old := scene.scheduler, 40)
            old.process.call_soon(act_on_its_old_view, old)

        scene.clock.after(5, strike)
        scene.play()
        assert (admitted, reasons(scene.job(user_job))) == ([True], ["COMPLETED"])
