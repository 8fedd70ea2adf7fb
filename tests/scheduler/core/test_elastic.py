import random

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Constraints, Group
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.model.training import Progress, Training

POLICIES = ["fifo", "gpu-fifo", "fair", "fair-share"]
MASTER = Resources(0, 1, 512)


def elastic(rig, workers, min_workers=1, gpus=4, **fields):
    fields = {"can_save": True, "grow_after_s": 300, **fields}
    job = rig.submit(gpus, workers=workers, min_workers=min_workers, **fields)
    return rig.start(job) if job.allocation else job


def settle(rig):
    """Every job that was asked to stop does, and every gang that is placed starts."""
    while busy := [job for job in rig.jobs if job.state in (State.STOPPING, State.STARTING)]:
        if busy[0].state == State.STOPPING:
            rig.end(busy[0], busy[0].status.stop)
        else:
            rig.start(busy[0])


def wait(rig, seconds):
    """As the service does, this wakes the core only when it asks for that."""
    until_s = rig.now_s + seconds
    while rig.core.wake_s <= until_s:
        rig.wait(max(0, rig.core.wake_s - rig.now_s))
        settle(rig)
    rig.now_s = until_s


def report(rig, job, **training):
    rig.handle(ev.TrainingReported(rig.name(job), Training(**training), job.attempt.number))


def only(rig, node):
    return Constraints(avoid=tuple(name for name in rig.totals if name != node))


def sizes(job):
    return [len(attempt.slots) for attempt in job.attempts]


def test_it_starts_with_what_fits_and_grows_once_gpus_have_been_idle():
    rig = Rig(nodes=3)
    other = rig.run(4)
    job = elastic(rig, 3)
    wait(rig, 1000)
    rig.end(other)
    wait(rig, 299)
    assert sizes(job) == [2]
    wait(rig, 1)
    assert sizes(job) == [2, 3]
    assert job.attempts[0].outcome.reason == EndReason.RESIZED
    assert (job.retry.retries_spent, job.retry.infra_failures, rig.warnings(job)) == (0, 0, ())


def test_gpus_that_are_used_now_and_then_are_not_idle():
    rig = Rig()
    other = rig.run(4)
    job = elastic(rig, 2)
    for _ in range(5):
        rig.end(other)
        wait(rig, 200)
        other = rig.run(4)
    assert sizes(job) == [1]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_any_job_gets_the_surplus_within_max_grace(policy, priority):
    rig = Rig(nodes=3, policy=policy, max_grace_s=60)
    job = elastic(rig, 3)
    other = rig.submit(1, priority=priority)
    assert (job.status.stop, job.status.stop_grace_s) == (EndReason.RESIZED, 60)
    assert rig.core.is_awaited(job)
    assert rig.core.upcoming(1) == [job]
    settle(rig)
    assert (sizes(job), other.state) == ([3, 2], State.RUNNING)


def test_it_gives_up_the_very_node_that_another_job_needs():
    for node in ("n1", "n2"):
        rig = Rig()
        job = elastic(rig, 2)
        rig.submit(4, constraints=Constraints(avoid=(node,)))
        settle(rig)
        assert job.attempt.nodes == (node,)


def test_later_jobs_never_get_its_last_workers_even_while_it_shrinks():
    rig = Rig(nodes=3)
    job = elastic(rig, 3)
    whole = rig.submit(4, workers=3)
    assert job.state == State.RUNNING
    rig.handle(ev.CancelRequested(whole.id))
    others = [rig.submit(4) for _ in range(3)]
    settle(rig)
    assert sizes(job) == [3, 1]
    assert [other.state for other in others] == [State.RUNNING, State.RUNNING, State.PENDING]


def test_it_is_stopped_whole_only_if_its_surplus_is_too_little():
    rig = Rig(nodes=3)
    job = elastic(rig, 3, min_workers=2)
    rig.submit(4, workers=2, priority=1)
    assert job.status.stop == EndReason.PREEMPTED


def test_surplus_goes_before_any_job_is_stopped_whole():
    rig = Rig(nodes=3)
    job, later = elastic(rig, 2), rig.run(4, can_save=True)
    rig.submit(4, priority=1)
    assert (job.status.stop, later.status.stop) == (EndReason.RESIZED, None)


def test_surplus_and_a_preempted_job_can_make_room_together():
    rig = Rig(nodes=1)
    job, later = elastic(rig, 3, gpus=1, priority=2), rig.run(1, can_save=True)
    urgent = rig.submit(3, priority=1)
    settle(rig)
    assert (sizes(job), later.state, urgent.state) == ([3, 1], State.PENDING, State.RUNNING)


def test_it_preempts_only_for_the_workers_that_it_cannot_do_without():
    rig = Rig(nodes=3)
    others = [rig.run(4, can_save=True) for _ in range(3)]
    job = elastic(rig, 3, priority=1)
    settle(rig)
    assert (sizes(job), [other.state for other in others].count(State.RUNNING)) == ([1], 2)


@pytest.mark.parametrize("limits", [QueueLimits(max_gpus=8), QueueLimits(max_gpus_per_user=8)])
def test_it_shrinks_for_a_job_under_the_same_cap_and_grows_only_within_it(limits):
    rig = Rig(nodes=4, queues={"default": limits})
    job = elastic(rig, 4)
    other = rig.submit(4)
    settle(rig)
    wait(rig, 3000)
    assert (sizes(job), other.state) == ([2, 1], State.RUNNING)
    rig.end(other)
    wait(rig, 300)
    assert sizes(job) == [2, 1, 2]


def test_it_goes_on_without_a_lost_node():
    rig = Rig()
    job = elastic(rig, 2)
    del rig.totals["n2"]
    rig.see()
    rig.end(job, EndReason.NODE_LOST)
    settle(rig)
    assert (job.attempt.nodes, job.retry.retries_spent) == (("n1",), 0)


def test_a_job_that_saves_slowly_gets_no_surplus_and_is_told_so():
    rig = Rig()
    job = elastic(rig, 2, grace_s=600)
    wait(rig, 3000)
    assert sizes(job) == [1]
    assert "could not give more back within the scheduler's max_grace" in rig.warnings(job)[0]


def test_it_uses_only_the_sizes_that_its_script_can():
    rig = Rig(nodes=4)
    job = elastic(rig, 4)
    report(rig, job, usable_workers=(1, 2, 4, 8))
    other = rig.submit(4)
    settle(rig)
    wait(rig, 3000)
    assert sizes(job) == [4, 2]
    rig.end(other)
    wait(rig, 300)
    assert sizes(job) == [4, 2, 4]


def test_a_start_at_an_unusable_size_costs_nothing_but_only_if_it_is_unusable():
    rig = Rig(nodes=3)
    job = elastic(rig, 4)
    report(rig, job, usable_workers=(1, 2, 4))
    rig.end(job, EndReason.RESIZED)
    settle(rig)
    assert (sizes(job), job.retry.infra_failures) == ([3, 2], 0)
    rig.end(job, EndReason.RESIZED)
    assert job.retry.infra_failures == 1


def test_a_job_that_is_nearly_done_does_not_grow():
    rig = Rig()
    other = rig.run(4)
    job = elastic(rig, 2)
    rig.end(other)
    report(rig, job, save_s=20, progress=Progress(90, 100, time_left_s=70))
    wait(rig, 300)
    assert sizes(job) == [1]
    report(rig, job, progress=Progress(90, 1000, time_left_s=9000))
    wait(rig, 300)
    assert sizes(job) == [1, 2]


@pytest.mark.parametrize(("nodes", "max_gpus"), [(3, None), (4, 12)])
def test_two_jobs_do_not_stop_for_the_same_idle_gpus(nodes, max_gpus):
    rig = Rig(nodes=nodes, queues={"default": QueueLimits(max_gpus=max_gpus)})
    other = rig.run(4)
    first, second = elastic(rig, 2), elastic(rig, 2)
    settle(rig)
    rig.end(other)
    rig.wait(300)
    assert rig.stopping() == [first]
    settle(rig)
    wait(rig, 3000)
    assert (first.workers, sizes(second)) == (2, [1])


def test_a_growth_that_is_soon_undone_doubles_the_next_wait():
    rig = Rig()
    job, idle_s = elastic(rig, 2), []
    for _ in range(4):
        other = rig.submit(4)
        settle(rig)
        rig.end(other)
        since_s = rig.now_s
        while job.workers == 1:
            wait(rig, 100)
        idle_s.append(rig.now_s - since_s)
    assert idle_s == [300, 600, 1200, 2400]


def test_a_stream_of_small_jobs_does_not_restart_it_for_each():
    rig = Rig(nodes=8)
    job = elastic(rig, 32, gpus=1)
    for _ in range(16):
        rig.submit(1)
        settle(rig)
        wait(rig, 10)
    assert sizes(job) == [32, 31, 30, 15]


def test_a_resize_does_not_begin_a_new_time_slice():
    rig = Rig()
    job = elastic(rig, 2, time_slice_s=1000)
    stop_at_s = job.attempt.stop_at_s
    rig.wait(100)
    rig.submit(4)
    settle(rig)
    assert (sizes(job), job.attempt.stop_at_s) == ([2, 1], stop_at_s)


def test_a_resize_outlasts_a_restart_of_the_scheduler():
    rig = Rig(nodes=3)
    elastic(rig, 3)
    rig.submit(4)
    rig.restart()
    settle(rig)
    assert [sizes(job) for job in rig.jobs] == [[3, 2], [1]]


def test_a_job_that_is_limited_to_some_devices_resizes_within_them():
    rig = Rig(nodes=1)
    other = rig.run(1, devices=("n1/0",))
    job = elastic(rig, 2, gpus=1, devices=("n1/0", "n1/1"))
    wait(rig, 1000)
    assert sizes(job) == [1]
    rig.end(other)
    wait(rig, 300)
    assert [gpu.uuid for gpus in job.attempt.gpus for gpu in gpus] == ["n1/0", "n1/1"]


@pytest.mark.parametrize("policy", POLICIES[1:])
@pytest.mark.parametrize("seed", range(6))
def test_no_job_waits_for_what_elastic_jobs_hold_above_their_smallest_size(seed, policy):
    chance = random.Random(seed)
    rig = Rig(4, policy=policy, reserve_after=float("inf"), master=MASTER)
    for _ in range(60):
        action, live = chance.random(), [job for job in rig.jobs if job.allocation]
        fields = {"priority": chance.choice([0, 0, 1]), "owner": chance.choice("uv")}
        if action < 0.2:
            fields |= {"can_save": True, "grow_after_s": 300, "min_workers": chance.randint(1, 2)}
            rig.submit(chance.randint(1, 4), workers=chance.randint(2, 4), **fields)
        elif action < 0.3:
            groups = (
                Group(2, Resources(1, 1, 1), role="a"),
                Group(1, Resources(2, 1, 1), role="b"),
            )
            rig.submit(0, groups=groups, can_save=chance.random() < 0.5, **fields)
        elif action < 0.5:
            rig.submit(chance.randint(1, 4), can_save=chance.random() < 0.5, **fields)
        elif action < 0.8 and live:
            rig.end(chance.choice(live))
        elif action < 0.85:
            rig.restart()
        if chance.random() < 0.4:
            continue
        settle(rig)
        wait(rig, chance.choice([0, 200]))
        room = {node: rig.core.cluster.free(node).gpus for node in rig.totals}
        for job, allocation in rig.core.placed():
            for node in {*allocation.nodes}:
                surplus = min(allocation.nodes.count(node), job.workers - job.worker_counts[0])
                room[node] += surplus * allocation.slots[0].size.gpus
        for job in rig.jobs:
            if job.state == State.PENDING and job.worker_counts[0] == 1:
                assert job.request.groups[0].size.gpus > max(room.values()), job.id
            assert (job.retry.retries_spent, job.retry.infra_failures) == (0, 0)


@pytest.mark.parametrize(("nodes", "max_gpus"), [(1, None), (3, 4)])
def test_jobs_that_shrink_together_each_go_on_as_soon_as_they_have_stopped(nodes, max_gpus):
    rig = Rig(nodes=nodes, queues={"default": QueueLimits(max_gpus=max_gpus)})
    first, second = elastic(rig, 2, gpus=1), elastic(rig, 2, gpus=1)
    other = rig.submit(2)
    rig.end(first, EndReason.RESIZED)
    assert (first.state, second.status.stop) == (State.STARTING, EndReason.RESIZED)
    settle(rig)
    assert (sizes(first), sizes(second), other.state) == ([2, 1], [2, 1], State.RUNNING)


def test_it_keeps_its_last_worker_on_a_node_that_has_no_room_for_a_master():
    rig = Rig(master=MASTER)
    job = elastic(rig, 2, cpus=12)
    rig.run(0, cpus=3, constraints=Constraints(avoid=("n1",)))
    other = rig.submit(4, constraints=Constraints(avoid=("n2",)))
    settle(rig)
    assert (job.attempt.nodes, other.state) == (("n2",), State.RUNNING)


def test_it_keeps_the_other_nodes_if_one_goes_during_a_resize():
    rig = Rig(nodes=4)
    job = elastic(rig, 4)
    rig.submit(4, constraints=Constraints(avoid=("n1", "n2", "n3")))
    del rig.totals["n1"]
    rig.see()
    settle(rig)
    assert job.attempt.nodes == ("n2", "n3")


def test_it_does_not_restart_for_a_worker_that_its_own_master_would_crowd_out():
    rig = Rig(master=MASTER)
    rig.run(4, cpus=8, constraints=Constraints(avoid=("n1",)))
    other = rig.run(2)
    job = rig.submit(2, workers=2, cpus=7, min_workers=1, can_save=True, grow_after_s=300)
    rig.totals["n1"] = rig.totals["n1"]._replace(cpus=15)
    rig.claim(job, "n2")
    rig.start(job)
    rig.see()
    rig.end(other)
    wait(rig, 300)
    assert sizes(job) == [1, 2]


def test_it_does_not_grow_by_one_worker_only_to_lose_another():
    rig = Rig(nodes=3, master=MASTER)
    other = rig.run(4, cpus=12)
    job = elastic(rig, 3, cpus=12)
    rig.run(0, cpus=3, constraints=only(rig, job.attempt.nodes[1]))
    rig.end(other)
    wait(rig, 3000)
    assert sizes(job) == [2]


def test_its_surplus_is_spent_where_it_makes_most_room():
    rig = Rig(nodes=3)
    others = [rig.run(gpus, constraints=only(rig, f"n{n}")) for n, gpus in enumerate((1, 3, 3), 1)]
    job = elastic(rig, 5, min_workers=2, gpus=1)
    for other in others:
        rig.end(other)
    assert sorted(job.attempt.nodes) == ["n1", "n1", "n1", "n2", "n3"]
    wide = rig.submit(4, workers=2)
    settle(rig)
    assert (wide.attempt.nodes, sizes(job)) == (("n2", "n3"), [5, 4])


def test_its_surplus_does_not_use_up_its_queues_guarantee():
    rig = Rig(nodes=3, queues={"default": QueueLimits(guaranteed_gpus=12), "b": QueueLimits()})
    borrower = rig.run(4, queue="b", can_save=True)
    job = elastic(rig, 2)
    other = rig.submit(4, workers=2, can_save=True)
    settle(rig)
    assert (sizes(job), other.state, borrower.state) == ([2, 1], State.RUNNING, State.PENDING)


def test_its_surplus_does_not_cost_it_the_protection_of_its_guarantee():
    rig = Rig(queues={"default": QueueLimits(guaranteed_gpus=4), "b": QueueLimits()})
    job = elastic(rig, 2)
    rig.submit(4, workers=2, queue="b", priority=1, can_save=True)
    assert job.state == State.RUNNING
    report(rig, job, usable_workers=(2,))
    rig.submit(4, queue="b", priority=1, can_save=True)
    assert job.status.stop == EndReason.PREEMPTED


def test_its_surplus_under_a_cap_does_not_make_another_gang_smaller_for_good():
    rig = Rig(nodes=8, queues={"default": QueueLimits(max_gpus=16)})
    job = elastic(rig, 3)
    other = rig.submit(4, workers=3, min_workers=1)
    settle(rig)
    assert (sizes(job), sizes(other)) == ([3, 1], [3])


def test_a_job_that_has_no_time_left_to_run_does_not_grow():
    rig = Rig()
    other = rig.run(4)
    job = elastic(rig, 2)
    rig.end(other)
    report(rig, job, save_s=5, progress=Progress(100, 100, time_left_s=0))
    wait(rig, 3000)
    assert sizes(job) == [1]


def test_it_does_not_give_up_the_end_of_its_time_slice_in_order_to_grow():
    rig = Rig()
    other = rig.run(4)
    job = elastic(rig, 2, time_slice_s=2000)
    wait(rig, 1400)
    rig.end(other)
    wait(rig, 400)
    assert (sizes(job), job.status.requeue_s) == ([1], None)


def test_the_first_job_in_the_queues_order_grows_first_whatever_its_workers_size():
    rig = Rig(nodes=3)
    other = rig.run(4)
    first, urgent = elastic(rig, 2, cpus=2), elastic(rig, 2, cpus=3, priority=1)
    settle(rig)
    rig.end(other)
    wait(rig, 300)
    assert (first.workers, urgent.workers) == (1, 2)


def test_a_script_that_refuses_every_size_in_turn_fails():
    rig = Rig()
    job = elastic(rig, 2)
    while not job.state.ended:
        assert len(job.attempts) < 10
        report(rig, job, usable_workers=(3 - job.workers, 0, 2**31))
        rig.end(job, EndReason.RESIZED)
        settle(rig)
        wait(rig, 100)
    assert job.state == State.FAILED


def test_why_says_that_the_script_needs_more_than_min_workers():
    rig = Rig(nodes=3)
    job = elastic(rig, 8, min_workers=3)
    report(rig, job, usable_workers=(1, 2, 4, 8))
    rig.end(job, EndReason.RESIZED)
    assert job.reason == "NODES_MISSING"
    assert job.message.endswith("can keep its global batch with no fewer than 4 workers.")


def test_estimates_allow_max_grace_for_a_shrink():
    rig = Rig(nodes=3, max_grace_s=60)
    rig.run(4, time_limit_s=1000)
    elastic(rig, 2)
    assert rig.why(rig.job(4, priority=1)).start_s == 60
    assert rig.why(rig.job(4, workers=2)).start_s == 1060


def test_its_new_master_does_not_crowd_out_the_job_that_it_shrank_for():
    rig = Rig(nodes=1, master=MASTER)
    rig.totals["n2"] = Resources(0, 4, 1024)
    rig.see()
    job = rig.submit(2, workers=2, cpus=3, min_workers=1, can_save=True, grow_after_s=300)
    rig.claim(job, "n2")
    rig.start(job)
    other = rig.submit(2, cpus=12)
    rig.let_stop()
    assert (job.workers, job.state, other.state) == (1, State.STARTING, State.STARTING)


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_one_worker_makes_room_both_on_a_node_and_under_a_cap(node):
    rig = Rig(queues={"default": QueueLimits(max_gpus=8)})
    job = elastic(rig, 2)
    other = rig.submit(4, constraints=only(rig, node))
    settle(rig)
    assert (sizes(job), other.attempt.nodes) == ([2, 1], (node,))
