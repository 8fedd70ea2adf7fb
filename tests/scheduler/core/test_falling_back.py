"""A job that fails right after a resume, and one that starts over in every slice."""

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, State
from yarn_gpu_scheduler.core.model.training import Checkpoint, Choice, Training

OLD, NEW = Checkpoint("old", attempt=1), Checkpoint("new", attempt=1)


class Story:
    """One job, which has saved OLD and NEW in its first attempt."""

    def __init__(self, **fields):
        self.rig = Rig(nodes=1)
        self.rig.submit(1, can_save=True, **fields)
        self.attempt(EndReason.YARN_PREEMPTED, saves="new")

    @property
    def job(self):
        return self.rig.jobs[0]

    def attempt(self, reason=EndReason.RANK_FAILED, saves="", run_s=1, **training):
        """With no reason, it is left running."""
        rig, job = self.rig, self.job
        if job.state == State.PENDING:
            rig.wait(30)
        rig.start(job)
        number, start = len(job.attempts), job.status.checkpoint
        checkpoint = Checkpoint(saves, attempt=number) if saves else start
        told = Training(None, checkpoint, start.name if start else "", **training)
        rig.handle(ev.TrainingReported(rig.name(job), told, number))
        rig.now_s += run_s
        if reason:
            rig.end(job, reason)
        return job

    @property
    def standing(self):
        job = self.job
        return (
            job.status.checkpoint.name,
            job.status.choice and job.status.choice.checkpoint,
            job.retry.retries_spent,
        )


@pytest.mark.parametrize("reason", [EndReason.RANK_FAILED, EndReason.OUT_OF_MEMORY])
def test_the_checkpoint_before_is_tried_with_no_retry_left(reason):
    story = Story(retries=0)
    job = story.attempt(reason, fallback=OLD)
    assert (job.state, story.standing) == (State.STARTING, ("old", "old", 0))
    assert "resumed from new, so the job falls back to old" in job.status.choice.note
    assert story.attempt(EndReason.COMPLETED).state == State.SUCCEEDED


def test_if_the_older_one_fails_too_the_job_returns_to_the_newest_and_spends_a_retry():
    story = Story(retries=1)
    story.attempt(fallback=OLD)
    story.rig.restart()
    job = story.attempt(saves="its last logs", fallback=Checkpoint("oldest"))
    assert story.standing == ("new", "new", 1)
    assert "older checkpoint old too, so it returns to new. It spends retry 1" in job.message
    assert story.attempt(fallback=OLD).state == State.FAILED
    assert story.standing == ("new", "new", 1)


def test_a_job_that_fails_from_both_is_left_at_its_newest_and_may_fall_back_after_a_resume():
    story = Story()
    story.attempt(fallback=OLD)
    assert (story.attempt().state, story.standing) == (State.FAILED, ("new", "new", 0))
    story.rig.handle(ev.JobResumed(story.job))
    story.attempt(fallback=OLD)
    assert story.standing == ("old", "old", 0)


def test_a_fault_of_the_cluster_does_not_end_the_trial():
    story = Story()
    story.attempt(fallback=OLD)
    story.attempt(EndReason.NODE_LOST)
    assert story.standing == ("old", "old", 0)
    story.attempt()
    assert story.standing == ("new", "new", 0)


@pytest.mark.parametrize(
    "trial",
    [{"wrote_state": True}, {"reason": EndReason.NODE_LOST}, {"run_s": 4000}],
    ids=["new state", "logs of a healthy run", "logs of a long run"],
)
def test_work_that_was_saved_since_the_fall_back_is_not_given_up(trial):
    story = Story(retries=5)
    story.attempt(fallback=OLD)
    story.attempt(saves="newer", **trial)
    story.attempt()
    assert story.standing[:2] == ("newer", None)


def test_a_job_that_spoils_every_save_does_not_fall_back_for_ever():
    story = Story()
    story.attempt(fallback=OLD)
    story.attempt(EndReason.YARN_PREEMPTED, saves="spoilt", wrote_state=True)
    assert story.attempt(fallback=OLD).state == State.FAILED


@pytest.mark.parametrize(
    "attempt",
    [
        pytest.param({}, id="its master offers nothing, as an older one never does"),
        pytest.param({"fallback": OLD, "run_s": 4000}, id="it ran for long"),
        pytest.param({"fallback": OLD, "reason": EndReason.CHECKPOINT_FAILED}, id="it finished"),
    ],
)
def test_other_failures_spend_a_retry(attempt):
    story = Story(retries=1)
    story.attempt(**attempt)
    assert story.standing == ("new", None, 1)


def test_a_checkpoint_that_the_owner_chose_is_not_replaced():
    story = Story()
    story.job.status.choice = Choice("new", 1, by_owner=True)
    assert story.attempt(fallback=OLD).state == State.FAILED
    assert story.standing == ("new", "new", 0)


def test_containers_that_hold_the_wrong_checkpoint_are_given_up():
    story = Story(retries=3)
    for expected in [("old", "old", 0), ("new", "new", 1)]:
        job = story.attempt(None, fallback=OLD)
        allocation = job.allocation
        crash = Outcome(EndReason.RANK_FAILED, "It crashed.", attempt=len(job.attempts))
        story.rig.handle(ev.AttemptEnded(story.rig.name(job), crash))
        assert allocation.end_s is not None
        assert story.standing == expected


def run_slices(*slices):
    """Each is the first step, and whether the slice repeated the steps of the one before."""
    story = Story(time_slice_s=60)
    for number, (first, repeats) in enumerate(slices):
        assert not story.job.state.ended
        story.attempt(
            EndReason.TIME_SLICE, f"save-{number}", first_step=first, repeats_steps=repeats
        )
    return story.job


def test_a_job_that_starts_over_fails_after_its_second_slice():
    job = run_slices((5, False), (5, True))
    assert (job.state, job.reason) == (State.FAILED, "NO_PROGRESS")
    assert "It starts over in every time slice" in job.message


def test_slices_that_repeat_steps_save_nothing_new_wherever_they_begin():
    assert "It starts over" in run_slices((7, False), (8, True), (6, True), (7, True)).message


def test_slices_that_get_further_or_log_no_step_go_on():
    assert run_slices(*[(1, False)] * 5).state == State.STARTING
    assert run_slices(*[(0, False)] * 5).state == State.STARTING
    assert run_slices((1, False), (501, True), (501, False)).state == State.STARTING
