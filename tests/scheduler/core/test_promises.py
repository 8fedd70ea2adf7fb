"""The promises, over random clusters and workloads."""

import random
from collections import Counter

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Constraints, Group
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob, simulate

SEEDS = range(12)
QUEUES = {
    "a": QueueLimits(guaranteed_gpus=4, max_gpus_per_user=6),
    "b": QueueLimits(guaranteed_gpus=2, max_gpus=8),
    "c": QueueLimits(stop_any=True),
}


def random_trace(chance, nodes):
    jobs, now_s = [], 0
    for number in range(60):
        now_s += chance.choice([0, 5, 50, 400])
        gpus = min(8 * nodes, chance.choice([1, 1, 2, 3, 4, 8, 12, 16, 24]))
        jobs.append(TraceJob(str(number), now_s, chance.choice([1, 90, 700, 5000]), gpus))
    return jobs


def fits(gpus, free):
    whole, rest = divmod(gpus, 8)
    parts = [8] * whole + [rest] * bool(rest)
    return all(have >= need for have, need in zip(sorted(free)[::-1], parts, strict=False))


@pytest.mark.parametrize("share", [1, 0.5, 0])
@pytest.mark.parametrize("seed", SEEDS)
def test_under_strict_no_later_job_keeps_gpus_from_an_earlier_one(seed, share):
    """Judged from the schedule alone. A stop takes no time there, so no grace is allowed for."""
    chance = random.Random(seed)
    nodes = chance.randint(1, 5)
    trace = random_trace(chance, nodes)
    result = simulate(
        trace,
        partitions={"": nodes},
        policy="gpu-fifo",
        reserve_after="strict",
        checkpoint_share=share,
    )
    for now_s in {row.end_s for row in result.schedule} | {job.submit_s for job in trace}:
        rows = [row for row in result.schedule if row.start_s <= now_s < row.end_s]
        free = {f"n{number + 1}": 8 for number in range(nodes)}
        for job in result.jobs:
            if own := [row for row in rows if row.job == job.name]:
                assert sum(row.gpus for row in own) == job.gpus
                for row in own:
                    free[row.node] -= row.gpus
            elif job.submit_s <= now_s < job.end_s:
                assert not fits(job.gpus, free.values()), f"job {job.name} at {now_s}"
                if share < 1:
                    # The next may be unable to save, and so be right to wait behind this one.
                    break
        assert min(free.values()) >= 0


@pytest.mark.parametrize("policy", ["fifo", "gpu-fifo", "fair", "fair-share"])
@pytest.mark.parametrize("seed", range(5))
def test_a_job_holds_its_gpus_for_its_run_time_and_the_cost_of_its_stops(seed, policy):
    trace = random_trace(random.Random(seed), 3)
    result = simulate(trace, partitions={"": 3}, policy=policy)
    for job in result.jobs:
        spans = {
            row.attempt: row.end_s - row.start_s for row in result.schedule if row.job == job.name
        }
        cost_s = job.stops * (60 if job.gpus > 8 else 40)
        assert sum(spans.values()) == pytest.approx(job.duration_s + cost_s)


def act(rig, chance, submit):
    live = [job for job in rig.jobs if job.allocation]
    action = chance.choice(["submit"] * 3 + ["start"] * 3 + ["end", "stop", "stop", "wait", "rare"])
    starting = [job for job in live if job.state == State.STARTING]
    if action == "submit" or not live:
        submit()
    elif action == "start":
        for job in starting:
            if job.state == State.STARTING:
                rig.start(job)
    elif action == "end":
        rig.end(chance.choice(live))
    elif action == "stop" and rig.stopping():
        rig.end(chance.choice(rig.stopping()), EndReason.PREEMPTED)
    elif action == "wait":
        rig.wait(1)
    return action


@pytest.mark.parametrize("reserve_after", ["strict", 3600])
@pytest.mark.parametrize("seed", SEEDS)
def test_room_is_on_its_way_to_every_job_that_later_ones_keep_it_from(seed, reserve_after):
    """Here stops take time: the later jobs must have been told to go within max_grace."""
    chance = random.Random(seed)
    rig = Rig(nodes=chance.randint(2, 4), max_grace_s=60, reserve_after=reserve_after)

    def submit():
        gpus, workers = chance.randint(1, 4), chance.randint(1, 2)
        rig.submit(gpus, workers=workers, cpus=chance.randint(1, 8), can_save=chance.random() < 0.7)

    for _ in range(80):
        act(rig, chance, submit)
        assert all(job.status.stop_grace_s <= 60 for job in rig.stopping())
        free, earlier_waits = dict(rig.totals), False
        # Unless the rule is strict, a later job that cannot save keeps what it has got.
        kept = [job for job in rig.jobs if job.allocation and not job.request.can_save]
        kept = [] if reserve_after == "strict" else kept
        for job in kept + [job for job in rig.jobs if job not in kept]:
            if job.allocation:
                for node in job.allocation.nodes:
                    free[node] = free[node].minus(job.request.groups[0].size)
            elif job.reason == "PREEMPTING":
                for node in rig.why(job).nodes:
                    free[node] = free[node].minus(job.request.groups[0].size)
            elif job.state == State.PENDING and (job.request.can_save or not earlier_waits):
                assert (
                    sum(node.count_of(job.request.groups[0].size) for node in free.values())
                    < job.workers
                )
            if reserve_after == "strict":
                earlier_waits |= job.state in (State.PENDING, State.STOPPING)


@pytest.mark.parametrize("policy", ["fifo", "gpu-fifo", "fair", "fair-share"])
@pytest.mark.parametrize("seed", SEEDS)
def test_limits_hold_through_faults_and_restarts_and_then_it_drains(seed, policy):
    chance = random.Random(seed)
    facts = {f"n{n}": {"rack": chance.choice("xy")} for n in range(1, 5)}
    rig = Rig(
        4,
        policy=policy,
        facts=facts,
        queues=QUEUES,
        master=Resources(0, 1, 512),
        reserve_after=[0, 2, "strict", None][seed % 4],
    )

    def submit():
        groups = tuple(
            Group(
                chance.randint(1, 2),
                Resources(chance.randint(0, 2 if role else 3), chance.randint(1, 7), 1024),
                constraints=Constraints(avoid=chance.choice([(), (), ("n1", "n2")])),
                min_workers=None if role else chance.choice([None, 1]),
                role=role,
            )
            for role in chance.choice([[""], [""], [""], ["a", "b"]])
        )
        if sum(group.workers * group.size.gpus for group in groups) > 4:
            groups = groups[:1]
        can_save = chance.random() < 0.7
        rig.submit(
            0,
            groups=groups,
            grow_after_s=chance.choice([None, 1]) if can_save and groups[0].min_workers else None,
            owner=chance.choice("uv"),
            queue=chance.choice("abc"),
            priority=chance.choice([0, 0, 1, 2]),
            can_save=can_save,
            grace_s=chance.choice([None, None, 900]),
            time_limit_s=chance.choice([None, 60, 6000]),
            retries=1,
        )

    for _ in range(100):
        if act(rig, chance, submit) == "rare":
            job = chance.choice(rig.jobs)
            rig.why(job)
            fault = chance.choice(["restart", "cancel", "fail", "wait"])
            if fault == "restart":
                rig.restart()
            elif fault == "cancel":
                rig.handle(ev.CancelRequested(job.id))
            elif fault == "wait":
                rig.wait(200)
            elif job.allocation:
                rig.end(job, chance.choice(list(EndReason)), chance.random() < 0.7)
        held = Counter()
        for job, allocation in rig.core.placed():
            held[job.request.queue] += job.total().gpus
            held[job.request.queue, job.owner] += job.total().gpus
            avoided = {group.role: group.constraints.avoid for group in job.request.groups}
            assert not any(slot.node in avoided[slot.role] for slot in allocation.slots)
            assert (
                job.status.stop != EndReason.PREEMPTED
                or job.request.can_save
                or job.request.queue == "c"
            )
        assert held["b"] <= 8
        assert max(held["a", "u"], held["a", "v"]) <= 6
    for _ in range(3 * len(rig.jobs)):
        if not rig.core.jobs:
            break
        for job in [job for job in rig.jobs if job.allocation]:
            rig.end(job)
        rig.wait(600)
    assert not rig.core.jobs
    assert {name: rig.core.cluster.free(name) for name in rig.totals} == rig.totals
