"""Scripts that save by themselves, in scenes that have cost them work."""

import itertools

import pytest

from simulation.scenes import staged
from simulation.scripts import STYLES, Script
from yarn_gpu_scheduler.core.model.events import CancelRequested

pytestmark = pytest.mark.slow


def step_clocks(scene, step_s):
    scene.clock.steps_s.update(n1=step_s, n2=step_s)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("step_s", [-7200, 7200])
def test_saves_are_still_captured_after_a_clock_step(style, step_s):
    """A kill can cost two saves, with or without a clock step.

    The script saves every 6 s, so a capture may begin 6 s after its save. The next capture is
    published within 12 s more: two uploads of 2 s, the 4 s of `every`, 2 s until the worker looks,
    and 2 s of quiet from that look, since a deletion has no time. That is before a third save ends.
    """
    with staged() as scene:
        scene.submit_unchanged(script := Script(40, 2, False, 3, True, False, False, style))

        def kill_worker():
            [rank] = scene.promises.running
            scene.harm(0, rank.container.application)
            rank.container.process.kill()

        scene.clock.after(15, step_clocks, scene, step_s)
        scene.clock.after(60, kill_worker)
        scene.play()
        first, second = (gang.ranks[0] for gang in scene.promises.gangs.values())
        assert second.first_step >= first.saved_step - 2 * script.every_steps >= 15


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("step_s", [-7200, 7200])
def test_the_save_of_a_handler_is_kept_after_a_clock_step(style, step_s):
    with staged() as scene:
        script = Script(20, 2, False, 3, True, False, False, style, handles="SIGUSR1")
        scene.submit_unchanged(script, time_slice_s=30)
        scene.clock.after(15, step_clocks, scene, step_s)
        scene.play()
        first, second = (gang.ranks[0] for gang in scene.promises.gangs.values())
        assert second.first_step == first.step > 9


@pytest.mark.parametrize("late_s", [0.1, 5])
def test_a_worker_that_signals_late_keeps_the_save_of_its_neighbours_handler(late_s):
    """Workers of one node share the checkpoint folder, and so see each other's saves."""
    with staged() as scene:
        script = Script(12, 2, False, 99, True, False, False, "in place", "SIGUSR1", "checkpoint")
        scene.submit_unchanged(script, workers=2, gpus=0, time_slice_s=12)

        def delay_worker_1(moment, _application):
            if moment == "signal" and scene.clock.process.container.worker == 0:
                for rank in scene.promises.running:
                    if rank.index == 1 and not rank.signalled:
                        scene.count("worker is late")
                        rank.container.process.pause(late_s)

        scene.faults.moment = delay_worker_1
        scene.play()
        gangs = list(scene.promises.gangs.values())
        assert scene.counts["worker is late"]
        assert all(len({rank.host for rank in gang.ranks}) == 1 for gang in gangs)
        for before, after in itertools.pairwise(gangs):
            assert after.ranks[0].first_step == max(rank.saved_step for rank in before.ranks) > 0


@pytest.mark.parametrize("style", STYLES)
def test_a_crash_in_a_save_leaves_no_torn_checkpoint_if_the_worker_hears_of_it_late(style):
    with staged() as scene:
        scene.submit_unchanged(Script(12, 2, False, 3, True, False, False, style), retries=1)

        def crash(rank):
            scene.count("rank crashes while saving" if rank.files.open else "too late")
            rank.gang.at_fault = True
            rank.container.process.pause(5)
            rank.die(-9)

        def crash_in_third_save(moment, _application):
            for rank in scene.promises.running:
                if moment == "save" and (rank.number, rank.step) == (1, 9):
                    scene.clock.after(0.001, crash, rank)

        scene.faults.moment = crash_in_third_save
        scene.play()
        assert scene.counts["rank crashes while saving"] == 1
        assert [gang.ranks[0].first_step for gang in scene.promises.gangs.values()] == [0, 6]


@pytest.mark.parametrize("style", STYLES)
def test_a_job_that_is_cancelled_in_its_last_save_does_not_succeed_without_that_save(style):
    """Its other worker may own the shared checkpoint folder, and have scanned it too early."""
    with staged() as scene:
        script = Script(2, 0.1, False, 99, False, False, False, style, "", "checkpoint")
        user_job = scene.submit_unchanged(script, workers=2, gpus=0)

        def cancel_while_saving(moment, _application):
            if moment == "save" and all(rank.step == 2 for rank in scene.promises.running):
                user_job.cancelled = True
                scene.at(0, lambda: scene.scheduler.engine.handle(CancelRequested(user_job.id)))

        scene.faults.moment = cancel_while_saving
        scene.play()
        assert scene.job(user_job).state == "CANCELLED"
