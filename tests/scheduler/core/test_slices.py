from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, State
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.model.training import Checkpoint, Training


def run_slices(steps):
    rig = Rig()
    job = rig.submit(1, can_save=True, time_slice_s=60)
    for number, step in enumerate(steps, 1):
        rig.start(job)
        saved = Checkpoint(f"save-{number}", step=step, attempt=number)
        rig.handle(
            ev.TrainingReported(rig.name(job), Training(checkpoint=saved), len(job.attempts))
        )
        rig.end(job, EndReason.TIME_SLICE)
    return job


def test_a_script_that_starts_over_in_every_slice_makes_no_progress():
    assert run_slices([15, 14, 15, 13]).reason == "NO_PROGRESS"
    assert run_slices([15, 14, 15, 16, 14]).state == State.STARTING


def test_the_schedulers_own_absence_is_not_charged_to_the_time_limit():
    rig = Rig()
    job = rig.run(1, can_save=True, time_slice_s=60, time_limit_s=600)
    rig.now_s += 3600
    late = Outcome(EndReason.TIME_SLICE, "", exits_confirmed=True, run_s=55)
    rig.handle(ev.AllocationEnded(rig.name(job), late))
    assert (job.state, job.time_left_s) == (State.STARTING, 545)


def test_a_slice_leaves_room_for_its_save_and_the_default_grace_follows_the_save_time():
    job = Rig().submit(1, can_save=True, time_slice_s=7200)
    assert (timing.grace_s(job), timing.planned_stop(job).after_s) == (120, 7080)
    job.status.save_s = 100
    assert (timing.grace_s(job), timing.planned_stop(job).after_s) == (330, 6870)
    job.status.save_s = 1e9
    assert timing.grace_s(job) == 1800


def at_the_end_of_a_slice(**settings):
    rig = Rig(nodes=1, **settings)
    job = rig.run(4, can_save=True, time_slice_s=60)
    assert not rig.core.may_stay(job)
    rig.wait(55)
    return rig, job


def stop_in_its_containers(rig, job, saved=True):
    number = len(job.attempts)
    checkpoint = Checkpoint(f"step-{number}", step=number, attempt=number) if saved else None
    rig.handle(ev.TrainingReported(rig.name(job), Training(checkpoint=checkpoint), number))
    rig.handle(ev.AttemptEnded(rig.name(job), Outcome(EndReason.TIME_SLICE, "", attempt=number)))


def test_with_nobody_waiting_a_job_keeps_its_containers_and_gets_a_whole_slice():
    rig, job = at_the_end_of_a_slice()
    assert rig.core.may_stay(job)
    stop_in_its_containers(rig, job)
    assert (job.state, job.status.stop, len(job.allocations)) == (State.STARTING, None, 1)
    rig.handle(ev.GangReady(rig.name(job), job.attempts[0].gpus, after_attempt=1))
    assert (job.state, job.attempt.stop_at_s - rig.now_s) == (State.RUNNING, 48)
    assert (job.retry.retries_spent, job.retry.infra_failures) == (0, 0)


def test_a_job_that_comes_during_the_save_gets_its_turn():
    rig, job = at_the_end_of_a_slice()
    other = rig.submit(4)
    assert not rig.core.may_stay(job)
    rig.now_s += 1
    stop_in_its_containers(rig, job)
    assert (job.state, other.state) == (State.PENDING, State.STARTING)


def test_it_queues_as_usual_with_nothing_saved_old_tokens_or_a_lower_cap():
    rig, job = at_the_end_of_a_slice()
    stop_in_its_containers(rig, job, saved=False)
    assert (len(job.allocations), job.retry.idle_slices) == (2, 1)

    rig, job = at_the_end_of_a_slice(token_lifetime_s=200)
    assert not rig.core.may_stay(job)

    rig, job = at_the_end_of_a_slice()
    rig.handle(ev.QueuesChanged({"default": QueueLimits(max_gpus=2)}))
    stop_in_its_containers(rig, job)
    assert job.state == State.PENDING
