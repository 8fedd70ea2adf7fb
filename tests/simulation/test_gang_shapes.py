"""Jobs with roles, and elastic jobs, beside other jobs and with no faults."""

import dataclasses

import pytest

from simulation.scenes import staged
from yarn_gpu.spec import Elastic, ResourceRequest, Role

pytestmark = pytest.mark.slow


def test_an_elastic_job_lends_a_worker_to_a_later_job_and_takes_it_back():
    with staged() as scene:
        keys = {"min_workers": 1, "elastic": Elastic(grow_after_s=5)}
        elastic = scene.submit(0, "elastic", 120, saves=True, **keys)
        later = scene.submit(20, "later", 10, workers=1)
        scene.play()
        attempts = scene.job(elastic).attempts
        assert [(len(each.slots), each.outcome.reason) for each in attempts] == [
            (2, "RESIZED"),
            (1, "RESIZED"),
            (2, "COMPLETED"),
        ]
        assert scene.job(later).attempts[0].start_s < attempts[2].start_s
        gangs = [scene.promises.gangs[elastic.id, each.number] for each in attempts]
        assert sum(gang.first.step - gang.first.first_step for gang in gangs) == 120


@pytest.mark.parametrize("helper", ["serves", "leaves", "follows"])
def test_all_roles_give_way_together_and_go_on_at_no_cost(helper):
    with staged() as scene:
        small = ResourceRequest(gpus=0, cpus=2, memory_mib=256)
        roles = {"server": Role(workers=1, resources=small, helper=True), "trainer": Role()}
        user_job = scene.submit(0, "roles", 40, saves=True, roles=roles)
        scripts = scene.users.scripts
        scripts["roles"] = dataclasses.replace(scripts["roles"], helper=helper)
        scene.submit(20, "urgent", 5, workers=1, priority=1)
        scene.play()
        job = scene.job(user_job)
        assert [each.outcome.reason for each in job.attempts] == ["PREEMPTED", "COMPLETED"]
        assert [slot.role for slot in job.attempts[1].slots] == ["trainer", "trainer", "server"]
        assert job.retry.retries_spent == 0
