"""Which checkpoints a job resumes from, and which of them stay."""

import itertools
import math

import pytest

from yarn_gpu import BestCheckpoint, CheckpointPolicy
from yarn_gpu.master.checkpoints.retention import Retention
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, Progress
from yarn_gpu.v1.gang_pb2 import Task


class Folder:
    """A job's kept checkpoints, across its allocations."""

    def __init__(self, **policy):
        self.policy, self.kept = CheckpointPolicy(**policy), {}
        self.attempt, self.numbers = 0, itertools.count(1)
        self.begin()

    def begin(self, choice=None):
        """Returns the names that the new allocation would try to restore, in turn."""
        self.attempt += 1
        self.retention = Retention(Task(choice=choice), self.policy, self.kept.values())
        return [each.name for each in self.retention.history(self.kept.values())]

    def choice(self, name):
        return {"checkpoint": name, "after_attempt": self.attempt}

    def save(self, *names, logged=None, **fields):
        for name in names:
            checkpoint = Checkpoint(name=name, attempt=self.attempt, **fields)
            self.retention.label(checkpoint, None if logged is None else Progress(step=logged))
            self.kept = self.retention.to_keep({next(self.numbers): checkpoint, **self.kept})
        return [each.name for each in self.kept.values()]


def test_the_checkpoints_after_a_chosen_one_outlast_every_later_save():
    folder = Folder(keep=3)
    folder.save("a", "b", "c")
    assert folder.begin(folder.choice("a")) == ["a"]
    assert folder.save("d") == ["d", "c", "b", "a"]
    assert folder.begin() == ["d", "a"]
    assert folder.save("e", "f", "g") == ["g", "f", "e", "c", "b"]


def test_a_choice_holds_until_the_job_has_saved_again():
    folder = Folder()
    folder.save("a", "b")
    choice = folder.choice("a")
    assert folder.begin(choice) == folder.begin(choice) == ["a"]
    folder.save("c")
    assert folder.begin(choice) == ["c", "a"]


def test_a_run_from_the_start_never_falls_into_the_run_before():
    folder = Folder(keep=2)
    folder.save("a", "b")
    assert folder.begin(folder.choice("")) == []
    folder.save("c")
    assert folder.begin() == ["c"]
    assert folder.save("d", "e") == ["e", "d", "b", "a"]


def test_a_checkpoint_that_was_set_aside_can_be_chosen_with_its_own_ancestors():
    folder = Folder()
    folder.save("a", "b")
    folder.begin(folder.choice("a"))
    folder.save("c")
    assert folder.begin(folder.choice("b")) == ["b", "a"]
    assert folder.save("d", "e", "f") == ["f", "e", "d", "c"]


def test_what_was_set_aside_stays_so_when_the_checkpoint_that_says_it_is_damaged():
    folder = Folder()
    folder.save("a", "b")
    folder.begin(folder.choice("a"))
    folder.save("damaged")
    folder.begin()
    del folder.kept[max(folder.kept)]
    folder.save("c")
    assert folder.begin() == ["c", "a"]


def test_saves_of_nothing_but_logs_leave_a_checkpoint_to_fall_back_to():
    folder = Folder(keep=2)
    folder.save("a", "b", "c")
    assert folder.save("d", "e", "f", only_logs_changed=True) == ["f", "e", "c", "b"]
    assert folder.save("g") == ["g", "f"]


@pytest.mark.parametrize("kind", ["logged", "step"])
def test_the_furthest_checkpoint_stays_until_the_job_has_passed_it(kind):
    folder = Folder(keep=1)
    folder.save("far", **{kind: 15})
    folder.save("none yet", **{kind: 0})
    assert folder.save("near", **{kind: 10}) == ["near", "far"]
    assert folder.save("level", **{kind: 15}) == ["level"]


def test_steps_that_count_one_epoch_keep_no_checkpoint():
    folder = Folder(keep=1)
    folder.save("first epoch", logged=90)
    assert folder.save("second epoch", logged=None) == ["second epoch"]


@pytest.mark.parametrize("direction", ["min", "max"])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_only_finite_values_rank(direction, value):
    folder = Folder(keep=1, best=BestCheckpoint(metric="loss", direction=direction))
    folder.save("diverged early", metrics={"loss": value})
    folder.save("good", metrics={"loss": 1})
    assert folder.save("diverged", "last", metrics={"loss": value}) == ["last", "good"]
