"""Promise 3: later jobs may pass a blocked job, until nodes are reserved for it."""

import math
import random

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Constraints
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob, simulate

HOUR_S = 3600
DAY_S = 24 * HOUR_S


def teach(rig, run_s, gpus=1, **fields):
    job = rig.run(gpus, **fields)
    rig.wait(run_s)
    rig.end(job)


def blocked_rig(**settings):
    """Each node runs a job, of which n2's ends first. A job has waited an hour for a whole node."""
    rig = Rig(**settings)
    rig.run(3, time_limit_s=9 * HOUR_S), rig.run(2, time_limit_s=3 * HOUR_S)
    big = rig.submit(4)
    rig.wait(HOUR_S)
    return rig, big


@pytest.mark.parametrize(
    ("policy", "reserve_after", "passes_at_s", "kept_out_at_s"),
    [
        ("gpu-fifo", None, HOUR_S - 1, HOUR_S),
        ("fair-share", None, HOUR_S - 1, HOUR_S),
        ("fair", None, DAY_S - 2, DAY_S),
        ("gpu-fifo", 60, 59, 60),
        ("fair", 60, 58, 60),
        ("gpu-fifo", math.inf, 100 * DAY_S, None),
        ("gpu-fifo", "strict", None, 0),
        ("fifo", math.inf, None, 0),
    ],
)
def test_a_job_passes_until_the_first_has_waited_reserve_after(
    policy, reserve_after, passes_at_s, kept_out_at_s
):
    rig = Rig(nodes=1, policy=policy, reserve_after=reserve_after)
    rig.run(1), rig.submit(4)
    for at_s, state in (passes_at_s, State.STARTING), (kept_out_at_s, State.PENDING):
        if at_s is not None:
            rig.wait(at_s - rig.now_s)
            job = rig.submit(1)
            assert job.state == state
            if job.allocation:
                rig.start(job)


def test_the_node_that_clears_first_is_reserved_and_the_others_stay_in_use():
    rig, big = blocked_rig()
    assert big.message.endswith("It has waited for reserve_after, so node n2 is reserved for it.")
    assert rig.run(1).allocation.nodes == ("n1",)
    kept_out = rig.submit(1)
    assert (kept_out.reason, kept_out.message) == (
        "QUEUE_ORDER",
        "It is behind job 3-job, which has waited for reserve_after, so node n2 is reserved for "
        "that job. It could pass with a time_limit under 2h, or with a checkpoint that it can "
        "save within the scheduler's max_grace.",
    )
    rig.wait(1800)
    assert "a time_limit under 1h30m," in kept_out.message
    rig.end(rig.jobs[1])
    assert big.allocation.nodes == ("n2",)


def test_in_a_large_cluster_a_few_events_find_the_node_that_clears_first():
    rig = Rig(nodes=200, reserve_after=0)
    jobs = [rig.job(3, time_limit_s=9 * HOUR_S) for _ in range(199)] + [rig.job(3, time_limit_s=60)]
    for number, job in enumerate(jobs):
        job.id, job.number = f"running-{number}", number - len(jobs)
    rig.core.handle_all(map(ev.JobSubmitted, jobs), rig.now_s)
    big = rig.submit(4)
    rig.wait(1)
    rig.submit(1)
    assert f"node {jobs[-1].allocation.nodes[0]} is reserved" in big.message


def test_the_scheduler_wakes_when_a_reservation_is_due():
    rig = Rig(nodes=1)
    rig.run(1), rig.submit(4)
    assert rig.core.wake_s == HOUR_S
    rig.wait(HOUR_S)
    assert rig.core.wake_s == math.inf


@pytest.mark.parametrize(
    ("fields", "passes"),
    [
        ({"gpus": 2, "can_save": True}, True),
        ({"gpus": 2, "can_save": True, "grace_s": 900}, False),
        ({"gpus": 2, "time_limit_s": 2 * HOUR_S}, True),
        ({"gpus": 2, "time_limit_s": 2 * HOUR_S + 1}, False),
        ({"gpus": 2, "priority": 1}, True),
        ({"gpus": 0, "cpus": 14, "constraints": Constraints(avoid=("n1",))}, True),
        ({"gpus": 0, "cpus": 15, "constraints": Constraints(avoid=("n1",))}, False),
    ],
)
def test_who_may_use_a_reserved_node(fields, passes):
    rig, _ = blocked_rig()
    assert (rig.submit(**fields).state == State.STARTING) == passes


def test_learnt_run_times_let_a_short_job_pass_even_from_behind_a_long_one():
    rig = Rig(nodes=1)
    teach(rig, 60, owner="quick"), teach(rig, DAY_S, owner="slow")
    blocker = rig.run(3, owner="slow")
    rig.submit(4)
    filler = rig.run(1, owner="other")
    slow, quick = rig.submit(1, owner="slow"), rig.submit(1, owner="quick")
    rig.wait(HOUR_S)
    rig.end(filler)
    assert (blocker.state, slow.state, quick.state) == ("RUNNING", "PENDING", "STARTING")


def test_a_job_preempts_only_beside_the_reserved_nodes():
    rig = Rig()
    rig.run(2, time_limit_s=3 * HOUR_S), rig.run(2, can_save=True, priority=-1)
    rig.run(2, time_limit_s=9 * HOUR_S)
    beside = rig.run(2, can_save=True, priority=-1)
    rig.submit(4)
    rig.wait(HOUR_S)
    rig.submit(2)
    assert rig.stopping() == [beside]


def test_a_reservation_leaves_a_node_that_is_drained():
    rig, big = blocked_rig()
    rig.handle(ev.DrainChanged("n2", "A fan is broken."))
    assert "node n1 is reserved" in big.message
    assert rig.submit(1).reason == "QUEUE_ORDER"


def test_a_reservation_leaves_a_node_that_another_application_takes():
    rig, big = blocked_rig()
    rig.wait(1)
    rig.see(n2=Resources(3, 2, 2048))
    assert "node n1 is reserved" in big.message


def test_a_reservation_is_made_again_after_a_restart():
    rig, _ = blocked_rig()
    rig.restart()
    assert rig.submit(2).reason == "QUEUE_ORDER"


def test_a_cancel_ends_a_reservation():
    rig, big = blocked_rig()
    kept_out = rig.submit(2)
    rig.handle(ev.CancelRequested(big.id))
    assert kept_out.state == State.STARTING


def test_jobs_that_want_different_nodes_each_get_a_reservation():
    rig = Rig(facts={"n1": {"label": "a"}, "n2": {"label": "b"}})
    labels = [Constraints(label=label) for label in "ab"]
    for constraints in labels:
        rig.run(1, constraints=constraints), rig.submit(4, constraints=constraints)
    rig.wait(HOUR_S)
    assert [rig.submit(1, constraints=each).reason for each in labels] == ["QUEUE_ORDER"] * 2


def test_a_job_that_needs_a_node_that_is_reserved_for_another_has_no_reservation_yet():
    rig = Rig(facts={"n1": {"label": "a"}})
    rig.run(1, constraints=Constraints(label="a"))
    first, second = rig.submit(4, constraints=Constraints(label="a")), rig.submit(4, workers=2)
    rig.wait(HOUR_S)
    assert ("reserved" in first.message, "reserved" in second.message) == (True, False)


def test_a_reservation_does_not_keep_another_queue_from_its_guarantee():
    rig = Rig(queues={"a": QueueLimits(), "b": QueueLimits(guaranteed_gpus=2)})
    rig.run(1, queue="a"), rig.submit(4, workers=2, queue="a", can_save=True)
    rig.wait(HOUR_S)
    assert [rig.submit(2, queue="b").state for _ in range(2)] == ["STARTING", "PENDING"]


def test_room_under_a_cap_is_reserved_too():
    rig = Rig(queues={"default": QueueLimits(max_gpus=4)})
    rig.run(1, time_limit_s=3 * HOUR_S)
    big = rig.submit(4)
    rig.run(1, time_limit_s=2 * HOUR_S)
    rig.wait(HOUR_S)
    assert "the room that comes free under its caps is reserved for it" in big.message
    assert rig.submit(1).reason == "QUEUE_ORDER"
    assert rig.submit(1, time_limit_s=HOUR_S).state == State.STARTING
    assert rig.submit(1, queue="other").state == State.STARTING


def test_later_jobs_do_not_use_up_the_cap_of_a_job_that_waits_for_its_nodes():
    rig = Rig(queues={"default": QueueLimits(max_gpus=5)})
    rig.run(2, queue="other", time_limit_s=9 * HOUR_S)
    rig.run(3, queue="other", time_limit_s=2 * HOUR_S)
    rig.submit(4)
    rig.wait(HOUR_S)
    assert [rig.submit(1).state for _ in range(2)] == ["STARTING", "PENDING"]


def test_another_queue_does_not_keep_taking_the_gpus_that_are_guaranteed_to_nobody():
    rig = Rig(queues={name: QueueLimits(guaranteed_gpus=2) for name in "ab"})
    own, beyond = rig.run(2, queue="b"), rig.run(2, queue="b")
    big = rig.submit(3, workers=2, queue="a")
    rig.wait(HOUR_S)
    later = rig.submit(1, queue="b")
    assert (big.reason, later.reason) == ("QUEUE_SHARE", "QUEUE_ORDER")
    rig.end(own), rig.end(beyond)
    assert (big.state, later.state) == (State.STARTING, State.STARTING)


def test_a_dry_run_respects_a_reservation():
    rig, _ = blocked_rig()
    assert (rig.why(rig.job(1)).nodes, rig.why(rig.job(2)).reason) == (("n1",), "QUEUE_ORDER")


def misleading_stream(chance, nodes, longest_s):
    """Long jobs that keep the cluster full, each after enough short ones to look short itself."""
    jobs, now_s = [], 0
    while now_s < 8 * longest_s:
        user, gpus = f"user{len(jobs)}", chance.choice([1, 2, 4])
        jobs.append(TraceJob(f"bait{len(jobs)}", now_s, 1, gpus, user))
        duration_s = chance.uniform(longest_s / 2, longest_s)
        jobs.append(TraceJob(f"long{len(jobs)}", now_s + 2, duration_s, gpus, user))
        now_s += chance.uniform(0.5, 1.5) * gpus * 0.75 * longest_s / (8 * nodes)
    return jobs


@pytest.mark.parametrize("policy", ["gpu-fifo", "fair", "fair-share"])
@pytest.mark.parametrize("seed", range(6))
def test_wrong_guesses_cost_the_reserved_job_at_most_five_of_the_longest_run(seed, policy):
    chance = random.Random(seed)
    nodes, longest_s = chance.randint(1, 3), chance.choice([2, 10]) * HOUR_S
    big = TraceJob("big", longest_s, 60, 8 * chance.randint(1, nodes), "patient")
    result = simulate(
        [big, *misleading_stream(chance, nodes, longest_s)],
        partitions={"": nodes},
        policy=policy,
        reserve_after=HOUR_S,
        checkpoint_share=0,
    )
    starts_s = {row.job: row.start_s for row in result.schedule}
    earlier_s = [starts_s[job.name] for job in result.jobs if job.submit_s < big.submit_s]
    assert starts_s["big"] <= max(big.submit_s + HOUR_S, *earlier_s) + 5 * longest_s


def test_without_a_reservation_such_a_stream_starves_a_large_job():
    stream = misleading_stream(random.Random(0), 2, 2 * HOUR_S)
    jobs = [TraceJob("big", 2 * HOUR_S, 60, 16), *stream]
    result = simulate(
        jobs, partitions={"": 2}, policy="gpu-fifo", reserve_after=math.inf, checkpoint_share=0
    )
    assert result.jobs[0].end_s > stream[-1].submit_s


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("seed", range(8))
def test_the_first_job_starts_in_time_and_until_it_is_due_whatever_fits_starts(seed, share):
    """Judged from the schedule alone, with run times that no guess could get right."""
    chance = random.Random(seed)
    nodes, after_s, longest_s = chance.randint(1, 4), chance.choice([0, 600, HOUR_S]), 5000
    trace, now_s = [], 0
    for number in range(80):
        now_s += chance.choice([0, 5, 50, 400])
        gpus = min(8 * nodes, chance.choice([1, 1, 1, 2, 4, 8, 16, 24]))
        duration_s = chance.choice([1, 1, 90, 700, longest_s])
        limit_s = chance.choice([None, None, 4 * duration_s])
        trace.append(TraceJob(str(number), now_s, duration_s, gpus, f"u{number % 3}", "", limit_s))
    result = simulate(
        trace,
        partitions={"": nodes},
        policy="gpu-fifo",
        reserve_after=after_s,
        checkpoint_share=share,
        seed=seed,
    )
    first, first_since_s = None, 0
    for now_s in sorted({row.end_s for row in result.schedule} | {job.submit_s for job in trace}):
        rows = [row for row in result.schedule if row.start_s <= now_s < row.end_s]
        free = [8 - sum(row.gpus for row in rows if row.node == f"n{n + 1}") for n in range(nodes)]
        running = {row.job for row in rows}
        waiting = [
            j for j in result.jobs if j.submit_s <= now_s < j.end_s and j.name not in running
        ]
        if first:
            assert now_s <= first_since_s + after_s + 5 * longest_s, f"job {first.name} starves"
        if first is not (first := waiting[0] if waiting else None):
            first_since_s = now_s
        anyone_due = first and now_s >= first.submit_s + after_s
        for job in waiting:
            if job is first or job.can_save or not anyone_due:
                room = sum(gpus >= min(job.gpus, 8) for gpus in free)
                assert room < max(1, job.gpus // 8), f"job {job.name} fits at {now_s}"


def test_nodes_are_not_kept_idle_while_another_application_is_in_the_way():
    rig = Rig()
    rig.see(n1=Resources(1, 1, 1024))
    big = rig.submit(4, workers=2)
    rig.wait(2 * HOUR_S)
    longer = rig.submit(1, time_limit_s=3 * HOUR_S)
    shorter = rig.run(1, time_limit_s=HOUR_S)
    assert longer.state == State.PENDING
    rig.see()
    assert rig.submit(1, time_limit_s=2 * HOUR_S).state == State.PENDING
    rig.end(shorter)
    assert big.state == State.STARTING


def test_a_borrower_that_yarn_reports_early_does_not_pass_for_another_application():
    rig = Rig(nodes=1)
    first = rig.run(1, time_limit_s=2 * HOUR_S)
    rig.submit(4)
    rig.wait(HOUR_S)
    assert rig.submit(1, time_limit_s=600).state == State.STARTING
    rig.end(first)
    rig.wait(1)
    rig.see(n1=Resources(2, 2, 2048))
    assert rig.submit(1, time_limit_s=1800).state == State.PENDING
