"""A step of a node's clock costs a script that saves by itself no work."""

import pytest

from simulation.scenes import staged
from simulation.scripts import STYLES, Script

pytestmark = pytest.mark.slow


def step_clocks(scene, step_s):
    scene.clock.steps_s.update(n1=step_s, n2=step_s)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("step_s", [-7200, 7200])
def test_saves_are_still_captured(style, step_s):
    with staged() as scene:
        scene.submit_unchanged(Script(40, 2, False, 3, True, False, False, style))

        def kill_worker():
            [rank] = scene.promises.running
            scene.harm(0, rank.container.application)
            rank.container.process.kill()

        scene.clock.after(15, step_clocks, scene, step_s)
        scene.clock.after(60, kill_worker)
        scene.play()
        first, second = (gang.ranks[0] for gang in scene.promises.gangs.values())
        assert second.first_step >= first.saved_step - 3 > 15


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("step_s", [-7200, 7200])
def test_the_save_of_a_handler_is_kept(style, step_s):
    with staged() as scene:
        script = Script(20, 2, False, 3, True, False, False, style, handles="SIGUSR1")
        scene.submit_unchanged(script, time_slice_s=30)
        scene.clock.after(15, step_clocks, scene, step_s)
        scene.play()
        first, second = (gang.ranks[0] for gang in scene.promises.gangs.values())
        assert second.first_step == first.step > 9
