"""A burst of submits skips the plans that could change nothing."""

import random

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.planning import planner
from yarn_gpu_scheduler.core.policies import POLICIES


def story(policy, seed):
    """Every job's state and reason after each step, and how many plans were made."""
    rig, chance, states, plans = Rig(policy=policy), random.Random(seed), [], []
    for _ in range(60):
        running = [job for job in rig.jobs if job.state == State.RUNNING]
        if running and chance.random() < 0.15:
            rig.wait(chance.choice([1, 100]))
            if (job := chance.choice(running)).state == State.RUNNING:
                rig.end(job)
            rig.let_stop()
        else:
            rig.submit(
                chance.choice([1, 4]),
                time_limit_s=chance.choice([None, 60, 1000]),
                can_save=chance.random() < 0.3,
                priority=int(chance.random() < 0.1),
            )
        for job in rig.jobs:
            if job.state == State.STARTING:
                rig.start(job)
        states.append([(job.state, job.reason, job.message) for job in rig.jobs])
        plans.append(rig.core._planner.last_round)
    return states, len(set(map(id, plans)))


@pytest.mark.parametrize("policy", POLICIES)
def test_it_decides_what_planning_after_each_would(policy, monkeypatch):
    quick = [story(policy, seed) for seed in range(8)]
    monkeypatch.setattr(planner, "_PLAN_LASTS_S", 0)
    thorough = [story(policy, seed) for seed in range(8)]
    assert [states for states, _ in quick] == [states for states, _ in thorough]
    assert sum(plans for _, plans in quick) < sum(plans for _, plans in thorough)
