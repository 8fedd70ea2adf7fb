from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.training import Checkpoint, Training


def save(rig, job, save_s=1):
    checkpoint = Checkpoint(f"at-{rig.now_s}", attempt=job.attempt.number)
    training = Training(checkpoint=checkpoint, save_s=save_s)
    rig.handle(ev.TrainingReported(rig.name(job), training, len(job.attempts)))


def test_nobody_is_stopped_unless_that_frees_a_fit():
    rig = Rig()
    rig.run(3), rig.run(3), rig.run(1, can_save=True), rig.run(1, can_save=True)
    urgent = rig.submit(4, priority=10)
    assert (urgent.state, rig.stopping()) == (State.PENDING, [])
    assert "no single node can be freed" in urgent.message


def test_exactly_one_gang_is_stopped_and_it_evicts_no_other():
    rig = Rig()
    gangs = [rig.run(1, workers=2, can_save=True) for _ in range(4)]
    rig.wait(100)
    save(rig, gangs[0])
    urgent = rig.submit(2, priority=10)
    assert rig.stopping() == [gangs[0]]
    assert "preempted for job 5-job, which has a higher priority" in gangs[0].message
    rig.let_stop()
    rig.start(urgent)
    rig.wait(1000)
    assert [gang.state for gang in gangs] == [State.PENDING] + [State.RUNNING] * 3
    rig.end(urgent)
    assert gangs[0].state == State.STARTING


def test_the_fewest_victims_go():
    rig = Rig()
    small = [rig.run(1, can_save=True) for _ in range(4)]
    large = rig.run(4, can_save=True)
    rig.wait(100)
    for job in small:
        save(rig, job)
    rig.submit(3, priority=1)
    assert rig.stopping() == [large]


def test_the_cheapest_save_goes():
    rig = Rig(nodes=3)
    jobs = [rig.run(4, can_save=True) for _ in range(3)]
    rig.wait(100)
    for job, save_s in zip(jobs, (20, 2, 30), strict=True):
        save(rig, job, save_s)
    rig.submit(4, priority=1)
    assert rig.stopping() == [jobs[1]]


def test_the_lowest_priority_goes_and_has_its_own_grace():
    rig = Rig()
    low = rig.run(4, can_save=True, grace_s=900)
    rig.run(4, can_save=True, priority=1)
    rig.submit(4, priority=2)
    assert (rig.stopping(), low.status.stop_grace_s) == ([low], 900)


def test_two_urgent_jobs_share_one_victim():
    rig = Rig()
    rig.run(4, can_save=True), rig.run(4, can_save=True)
    urgent = [rig.submit(2, priority=1), rig.submit(2, priority=1)]
    assert len(rig.stopping()) == 1
    rig.let_stop()
    assert [job.allocation.nodes for job in urgent] == [("n2",), ("n2",)]


def test_an_urgent_job_takes_room_that_comes_free_during_the_save():
    rig = Rig()
    other, _ = rig.run(4), rig.run(4, can_save=True)
    urgent = rig.submit(4, priority=1)
    rig.end(other)
    assert urgent.allocation.nodes == ("n1",)


def test_a_job_that_yarn_refused_does_not_keep_stopping_others():
    rig = Rig(nodes=1)
    victim = rig.run(4, can_save=True)
    urgent = rig.submit(4, priority=1)
    rig.let_stop()
    rig.end(urgent, EndReason.NOT_GRANTED)
    rig.start(victim)
    rig.wait(599)
    assert (victim.state, "stops nobody" in urgent.message) == (State.RUNNING, True)
    rig.wait(1)
    assert victim.state == State.STOPPING


def test_fifo_stops_nobody():
    rig = Rig(nodes=1, policy="fifo")
    rig.run(4, can_save=True)
    assert (rig.submit(4, priority=1).reason, rig.stopping()) == ("GPUS", [])
