"""What a master reports about an attempt's progress past the checkpoint that it resumed from."""

import pytest

from yarn_gpu.master.gang.resumption import Resumption
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Task, Training
from yarn_gpu.v1.worker_pb2 import WorkerReport
from yarn_gpu.worker.metrics.recorder import LoggedSteps


class Resumed:
    def __init__(self, *history, **task):
        self.resumption, self.now_s = Resumption(Task(**task)), 0
        self.training = Training(checkpoint=history[0], resumed_from=history[0].name)
        self.resumption.start(history, self.training)
        self.steps = LoggedSteps()
        self.report()

    def report(self, **library):
        self.now_s += 1
        self.resumption.follow([WorkerReport(library=library)], self.training, self.now_s)
        return self.training

    def logs(self, *seconds, total=0):
        """Each argument is the step, or the steps, that it logs in one second."""
        for steps in seconds:
            for step in [steps] if isinstance(steps, int) else steps:
                self.steps.add((0, True), step)
            self.report(logged=self.steps.summary, progress={"total_steps": total})
        return self.training

    def publishes(self, checkpoint):
        self.training.checkpoint.CopyFrom(checkpoint)
        return self.report()


def saved(name, **fields):
    return Checkpoint(name=name, attempt=1, **fields)


def test_the_checkpoint_before_is_offered_until_a_rank_has_taken_a_later_step():
    attempt = Resumed(saved("b", step=20), saved("a", step=10, files=[{"path": "weights"}]))
    assert attempt.report(pulses=[{"step": 0}]).fallback == saved("a", step=10)
    assert not attempt.report(pulses=[{"step": 0}, {"step": 21}]).HasField("fallback")


def test_a_plain_command_that_only_names_its_checkpoints_step_has_not_got_further():
    attempt = Resumed(saved("b", logged_step=20), saved("a"))
    assert attempt.logs(0, 20).fallback.name == "a"
    assert not attempt.logs(21).HasField("fallback")


def test_new_logs_are_not_new_state():
    attempt = Resumed(saved("c", only_logs_changed=True), saved("b"), saved("a"))
    training = attempt.publishes(saved("d", only_logs_changed=True))
    assert (training.fallback.name, training.wrote_state) == ("a", False)
    attempt.publishes(saved("e"))
    training = attempt.publishes(saved("f", only_logs_changed=True))
    assert (training.fallback.name, training.wrote_state) == ("", True)


def test_nothing_is_offered_after_a_change_of_code_or_with_one_checkpoint():
    assert Resumed(saved("b", revision=1), saved("a"), revision=1).training.fallback.name == "a"
    assert not Resumed(saved("b"), saved("a"), revision=1).training.HasField("fallback")
    assert not Resumed(saved("a")).training.HasField("fallback")


@pytest.mark.parametrize("last", [90, 100, 110])
def test_a_script_that_loads_nothing_repeats_its_steps_whatever_its_pace(last):
    attempt = Resumed(saved("a", logged_step=100))
    training = attempt.logs(*range(0, last + 1, 5))
    assert (training.repeats_steps, training.first_step) == (True, 5)
    assert attempt.resumption.logged.step == last


@pytest.mark.parametrize(
    ("seconds", "total"),
    [
        pytest.param([*range(101, 120)], 0, id="goes on"),
        pytest.param([0, *range(100, 120)], 1000, id="draws an empty bar first"),
        pytest.param([range(50), range(50, 100), *range(100, 120)], 0, id="skips batches"),
        pytest.param([*range(60, 160, 5)], 0, id="saves less often than it logs"),
        pytest.param([100], 0, id="logs seldom"),
        pytest.param([*range(1, 20), *range(1, 30)], 0, id="counts each epoch"),
        pytest.param([*range(1, 100, 5)], 900, id="counts the steps that are left"),
    ],
)
def test_a_healthy_script_does_not_seem_to_start_over(seconds, total):
    attempt = Resumed(saved("a", logged_step=100, logged_total_steps=1000))
    assert not attempt.logs(*seconds, total=total).repeats_steps


def test_the_steps_of_one_epoch_are_not_recorded_in_a_checkpoint():
    wraps, fills = Resumed(saved("a")), Resumed(saved("a"))
    wraps.logs([1, 2, 3, 1, 2])
    fills.logs(1, 2, 3, total=3)
    assert wraps.resumption.logged is fills.resumption.logged is None


def test_the_step_of_another_jobs_checkpoint_is_not_this_jobs():
    assert not Resumed(Checkpoint(name="a", logged_step=100)).logs(1, 2, 3).repeats_steps


@pytest.mark.parametrize(("given", "repeats"), [({"logged_step": 7}, False), ({"step": 7}, True)])
def test_a_script_that_had_no_library_save_to_load_is_not_starting_over(given, repeats):
    attempt = Resumed(saved("a", **given))
    for step in range(1, 6):
        attempt.report(pulses=[{"step": step}])
    assert attempt.publishes(saved("b", step=5)).repeats_steps == repeats
