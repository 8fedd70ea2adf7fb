"""Early masters save a job its wait, and never cost any job anything."""

import pytest

from simulation.scenes import staged
from yarn_gpu.v1.api_pb2 import ResumeJobRequest
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.reconcile import early_masters

USED, UNUSED, USUAL = ("early", True), ("early", False), ("usual", True)


@pytest.fixture
def scene():
    with staged() as scene:
        yield scene


def test_the_next_jobs_wait_with_their_masters_and_no_more_than_the_setting():
    with staged(early_masters=2) as scene:
        scene.submit(0, "first", 90)
        waiting = [scene.submit(3 + number, f"job{number}", 6) for number in range(4)]
        seen = []

        def look():
            jobs = [scene.scheduler.engine.job(user_job.id) for user_job in waiting]
            seen.append([master.application.launch.label for master in scene.waiting_masters()])
            seen.append({(job.state, len(job.allocations)) for job in jobs})

        # Longer than the start timeout.
        scene.at(85, look)
        scene.play()

        assert seen == [[f"{user_job.id}-1.early" for user_job in waiting[:2]], {("PENDING", 0)}]
        assert [scene.applications(user_job) for user_job in waiting] == [[USED]] * 4
        scene.paid_nothing(*waiting)


def test_jobs_that_take_turns_have_their_masters_ready(scene):
    first = scene.submit(0, "first", 40, saves=True, time_slice_s=20)
    second = scene.submit(3, "second", 40, saves=True, time_slice_s=20)
    scene.play()
    for user_job in (first, second):
        assert len(scene.job(user_job).allocations) >= 3
        assert USUAL not in scene.applications(user_job)[user_job is first :]
    scene.paid_nothing(first, second)


def test_a_job_that_preempts_has_its_master_started_during_the_save(scene):
    low = scene.submit(0, "low", 4, step_s=10, saves=True)
    urgent = scene.submit(14, "urgent", 8, priority=1)
    scene.play()
    assert (scene.applications(low), scene.applications(urgent)) == ([USUAL], [USED])
    scene.paid_nothing(low, urgent)


def test_one_is_given_up_with_its_job_or_for_a_more_urgent_one():
    with staged(early_masters=1) as scene:
        scene.submit(0, "first", 40)
        cancelled, later = scene.submit(3, "cancelled", 2), scene.submit(4, "later", 6)
        scene.users._later(10, scene.users._cancel, cancelled)
        urgent = scene.submit(25, "urgent", 6, priority=1)
        scene.play()
        assert scene.applications(cancelled) == [UNUSED]
        assert scene.applications(urgent) == [USED]
        assert scene.applications(later) == [UNUSED, USED]
        scene.paid_nothing(later, urgent)


def test_one_made_for_an_older_spec_does_not_serve(scene):
    scene.submit(0, "first", 20)
    user_job = scene.submit(3, "changed", 2, saves=True)

    async def change():
        scene.scheduler.engine.handle(ev.SuspendRequested(user_job.id))
        request = ResumeJobRequest(job_id=user_job.id, spec=user_job.spec.to_proto())
        request.spec.resources.cpus = 2
        await scene.scheduler.submissions.resume(request, Caller(user_job.owner, False))

    scene.at(10, change)
    scene.play()
    served = [each for each in scene.yarn.applications.values() if each.workers]
    assert served[-1].launch.declared[0].size.cpus == 2
    assert scene.applications(user_job)[0] == UNUSED
    scene.paid_nothing(user_job)


def test_one_is_replaced_after_a_reload(scene):
    scene.submit(0, "first", 30)
    user_job, queues = scene.submit(3, "next", 2), {"default": QueueLimits()}
    scene.at(12, lambda: scene.scheduler.engine.change_queues(queues))
    scene.play()
    assert scene.applications(user_job) == [UNUSED, USED]
    scene.paid_nothing(user_job)


def test_one_that_lacks_the_jobs_nodes_does_not_serve(scene, monkeypatch):
    monkeypatch.setattr(early_masters, "MAX_NODES", 1)
    scene.submit(0, "first", 10)
    user_job = scene.submit(3, "wide", 2)
    scene.play()
    assert scene.applications(user_job) == [UNUSED, USUAL]
    scene.paid_nothing(user_job)


@pytest.mark.parametrize("harm", ["kill", "freeze"])
def test_one_that_is_lost_costs_its_job_nothing(scene, harm):
    scene.submit(0, "first", 15)
    user_job = scene.submit(3, "next", 2)

    def strike():
        [master] = scene.waiting_masters()
        master.process.kill() if harm == "kill" else master.process.pause(30)

    scene.at(12, strike)
    scene.play()
    assert scene.applications(user_job) == [UNUSED, USUAL]
    scene.paid_nothing(user_job)


def test_one_leaves_a_node_that_is_drained(scene):
    scene.submit(0, "first", 30)
    user_job, left = scene.submit(3, "next", 2, workers=1), []

    def drain():
        [master] = scene.waiting_masters()
        scene.scheduler.engine.handle(ev.DrainChanged(master.node.name, "Repairs."))

    scene.at(10, drain)
    scene.at(20, lambda: left.extend(scene.waiting_masters()))
    scene.play()
    assert (left, scene.applications(user_job)) == ([], [UNUSED, USUAL])
    scene.paid_nothing(user_job)


def test_after_a_restart_the_old_ones_exit_and_new_ones_serve(scene):
    scene.submit(0, "first", 40)
    user_job = scene.submit(3, "next", 2)
    scene.clock.after(12, lambda: scene.scheduler.kill(3))
    scene.play()
    assert scene.applications(user_job) == [UNUSED, USED]
    assert not [line for line in scene.story if "not in the journal" in line]
    scene.paid_nothing(user_job)


def test_they_give_way_on_nodes_that_a_gang_fills(scene):
    """Each node has room for a worker and one master, and four masters are waiting."""
    scene.submit(0, "first", 20)
    waiting = [scene.submit(3 + number, f"job{number}", 2, cpus=15) for number in range(4)]
    scene.play()
    scene.paid_nothing(*waiting)
    assert any(UNUSED in scene.applications(user_job) for user_job in waiting)
    for user_job in waiting:
        job = scene.job(user_job)
        assert job.attempts[0].start_s - job.allocations[0].start_s < 10


def test_they_give_way_where_yarn_allows_few_masters(scene):
    scene.yarn.max_masters = 2
    scene.submit(0, "first", 60)
    waiting = scene.submit(3, "waiting", 2)
    passing = scene.submit(10, "passing", 2, gpus=0)
    scene.play()
    scene.paid_nothing(waiting, passing)
    job = scene.job(passing)
    assert job.attempts[0].start_s - job.submit_s < 10


@pytest.mark.parametrize(("held_s", "masters"), [(22, [USED]), (40, [UNUSED, USED])])
def test_they_give_way_to_an_unexplained_delay_only_after_half_the_timeout(scene, held_s, masters):
    scene.submit(0, "first", 80)
    waiting = scene.submit(3, "waiting", 2)
    slow = scene.submit(10, "slow", 2, gpus=0)
    grant = scene.yarn._grant

    def grant_late(container, now_s):
        if container.application.launch.allocation.job_id != slow.id or now_s > 10 + held_s:
            grant(container, now_s)

    scene.yarn._grant = grant_late
    scene.play()
    assert scene.applications(waiting) == masters
    scene.paid_nothing(waiting, slow)


def test_one_is_replaced_before_it_has_used_much_of_its_tokens():
    with staged(token_lifetime_s=3000) as scene:
        scene.submit(0, "first", 80)
        user_job = scene.submit(3, "next", 2)
        # It would end just before its tokens, if they were new.
        tight = scene.submit(4, "tight", 2, time_limit_s=2990)
        scene.play()
        assert scene.applications(user_job) == [UNUSED, USED]
        assert scene.applications(tight) == [USUAL]
