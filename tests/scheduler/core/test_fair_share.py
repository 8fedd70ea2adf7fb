"""The `fair-share` policy, and the accounts behind it."""

import random
from collections import Counter

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.model.shares import Shares, Use
from yarn_gpu_scheduler.core.policies.fair_share import FairShare
from yarn_gpu_scheduler.core.scheduler import Scheduler

HOUR = 3600


def rig_with(shares=None, nodes=1, **settings):
    rig = Rig(nodes, policy="fair-share", **settings)
    rig.core = Scheduler(rig.core.settings, FairShare(shares))
    rig.see()
    return rig


def flood(rig, count, owner, gpus=1, **fields):
    for _ in range(count):
        rig.jobs.append(rig.job(gpus, owner=owner, **fields))
    jobs = rig.jobs[-count:]
    rig.core.handle_all(map(ev.JobSubmitted, jobs), rig.now_s)
    return jobs


def start_all(rig):
    while starting := [job for job in rig.jobs if job.state == State.STARTING]:
        rig.start(starting[0])
    return [job for job in rig.jobs if job.state == State.RUNNING]


def test_use_counts_half_after_each_half_life_in_whatever_order_it_is_loaded():
    uses = [Use("ann", 2, 0, 10), Use("ann", 1, HOUR, HOUR + 10)]
    for earlier in (uses, uses[::-1]):
        shares = Shares(HOUR, earlier=earlier)
        assert shares.gpu_s("ann", 2 * HOUR + 5) == pytest.approx(20 / 4 + 10 / 2)
        assert shares.gpu_s("bob", HOUR) == 0


def test_running_jobs_count_as_they_would_if_they_were_loaded_later():
    rig = rig_with(shares := Shares(HOUR))
    ended, _ = rig.run(3, owner="ann"), rig.run(1, owner="ann")
    rig.wait(HOUR)
    rig.end(ended)
    rig.handle(ev.QueuesChanged({"default": QueueLimits()}))
    loaded = Shares(HOUR, earlier=[Use("ann", 3, 0, HOUR), Use("ann", 1, 0, 3 * HOUR)])
    assert shares.gpu_s("ann", 3 * HOUR) == pytest.approx(loaded.gpu_s("ann", 3 * HOUR))


@pytest.mark.parametrize("can_save", [False, True])
@pytest.mark.parametrize(("gpus", "cpus"), [(1, 1), (0, 4)])
def test_a_job_behind_a_thousand_of_another_user_waits_for_one_to_end(can_save, gpus, cpus):
    rig = rig_with()
    many = flood(rig, 1000, "ann", gpus, cpus=cpus, can_save=can_save)
    del rig.jobs[6:]
    start_all(rig)
    late = rig.job(gpus, cpus=cpus, owner="bob")
    late.id, late.number = "1001-job", 1001
    rig.handle(ev.JobSubmitted(late))
    assert (rig.why(late).position, rig.why(many[-1]).position, rig.stopping()) == (1, 997, [])
    rig.end(many[2])
    assert (late.state, many[4].state) == (State.STARTING, State.PENDING)


def test_why_gives_the_users_share_and_a_dry_run_gets_the_same_position():
    rig = rig_with(Shares(weights={"ann": 2}))
    rig.run(4, owner="ann")
    own, *_ = [rig.submit(1, owner=owner) for owner in ("ann", "bob", "bob")]
    rig.wait(HOUR)
    assert rig.why(own).position == 3
    assert rig.why(own).message.endswith(
        "ann has 3.99 recent GPU-hours and a weight of 2. "
        "The jobs of 1 user with less for their weight go first."
    )
    assert rig.why(rig.job(2, owner="bob")).position == 3
    assert [e.job.owner for e in sorted(rig.core.queued())] == ["bob", "bob", "ann"]


def test_a_priority_goes_before_a_share():
    rig = rig_with()
    running = rig.run(4, owner="ann")
    rig.wait(HOUR)
    light, urgent = rig.submit(4, owner="bob"), rig.submit(4, owner="ann", priority=1)
    rig.end(running)
    assert (light.state, urgent.state) == (State.PENDING, State.STARTING)


def test_jobs_that_were_preempted_at_different_times_do_not_make_planning_cost_more():
    rig = rig_with()
    for _ in range(4):
        rig.run(1, can_save=True)
    for _ in range(4):
        rig.wait(1)
        rig.submit(1, priority=1)
        rig.let_stop()
    assert len({entry.request_class for entry in rig.core.queued()}) == 1


def test_busy_users_get_gpu_time_in_proportion_to_their_weights_and_nobody_is_stopped():
    rig = rig_with(Shares(10 * HOUR, {"ann": 3}))
    for owner in ("ann", "bob"):
        flood(rig, 70, owner, can_save=True)
    for _ in range(80):
        oldest = min(start_all(rig), key=lambda job: job.attempt.start_s)
        rig.wait(900)
        assert not rig.stopping()
        rig.end(oldest)
    done = Counter(job.owner for job in rig.jobs if job.state.ended)
    assert done["ann"] / done["bob"] == pytest.approx(3, rel=0.15)


def test_a_job_that_passed_another_gives_way_whatever_the_shares_do_and_across_a_restart():
    rig = rig_with()
    holder = rig.run(2, owner="cat")
    large = rig.submit(4, owner="ann")
    rig.run(2, owner="ann", can_save=True)
    rig.wait(HOUR)
    rig.submit(2, owner="bob", can_save=True)
    rig.restart()
    holder, large, passer, light = rig.jobs
    assert "It has got its turn" in large.message
    rig.end(holder)
    assert rig.stopping() == [passer]
    rig.let_stop()
    assert large.state == State.STARTING
    rig.end(rig.start(large))
    assert light.allocation.start_s == passer.allocation.start_s


def test_a_job_that_started_in_its_turn_does_not_give_way_to_one_passed_in_the_same_instant():
    rig = rig_with(Shares(earlier=[Use("ann", 1, -99, 0), Use("cat", 9, -99, 0)]))
    holder = rig.run(4, owner="dan")
    light, _, passer = (
        rig.submit(gpus, owner=owner, can_save=True)
        for gpus, owner in ((2, "bob"), (4, "ann"), (1, "cat"))
    )
    rig.end(holder)
    assert start_all(rig) == [light, passer]


def test_a_job_at_its_users_cap_gets_no_turn_from_the_jobs_of_others():
    rig = rig_with(queues={"default": QueueLimits(max_gpus_per_user=1)})
    rig.run(1, owner="ann")
    capped = rig.submit(1, owner="ann", priority=1)
    assert rig.submit(1, owner="bob").allocation
    assert capped.turn_s is None


@pytest.mark.parametrize("seed", range(10))
def test_every_job_ends_with_few_stops_while_shares_keep_crossing(seed):
    rng, rig = random.Random(seed), rig_with(Shares(600), nodes=2)
    for _ in range(30):
        gpus, workers = rng.choice([(1, 1), (1, 1), (2, 1), (4, 1), (4, 2)])
        rig.submit(gpus, workers=workers, owner=rng.choice("abc"), can_save=rng.random() < 0.8)
    for _ in range(30):
        start_all(rig)
        while rig.stopping():
            rig.let_stop()
            start_all(rig)
        rig.wait(rng.uniform(1, 900))
        assert not rig.stopping()
        rig.end(rng.choice(start_all(rig)))
    assert {job.state for job in rig.jobs} == {State.SUCCEEDED}
    assert sum(len(job.attempts) - 1 for job in rig.jobs) < 30
