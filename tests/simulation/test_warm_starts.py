"""A master serves its owner's next matching job, and never costs any job anything."""

import pytest

from simulation.scenes import staged
from yarn_gpu.spec import Elastic
from yarn_gpu_scheduler.core.model import events as ev


@pytest.fixture
def scene():
    with staged() as scene:
        scene.linger_s = 30
        yield scene


def own(scene, at_s, name, steps=2, **keys):
    return scene.submit(at_s, name, steps, **{"owner": "user1", **keys})


def shared(scene, *user_jobs):
    return len({name for user_job in user_jobs for name in scene.application_ids(user_job)}) == 1


def gpus_held(scene):
    return sum(scene.yarn.used(node).gpus for node in scene.yarn.nodes.values())


def start_s(scene, user_job):
    job = scene.job(user_job)
    return job.attempts[0].start_s - job.allocations[0].start_s


def test_queued_jobs_take_over_the_containers_one_after_another(scene):
    user_jobs = [own(scene, 2 + number, f"job{number}", 5) for number in range(4)]
    scene.play()
    assert shared(scene, *user_jobs)
    assert sum(len(each.workers) for each in scene.yarn.applications.values()) == 2
    assert scene.counts["container taken over"] == 6
    scene.paid_nothing(*user_jobs)


def test_a_smaller_job_keeps_only_the_containers_that_it_needs(scene):
    first, second, held = own(scene, 0, "first", 5), own(scene, 3, "second", 20, workers=1), []
    scene.at(20, lambda: held.append(gpus_held(scene)))
    scene.play()
    assert (shared(scene, first, second), scene.counts["container taken over"], held) == (
        True,
        1,
        [1],
    )
    scene.paid_nothing(first, second)


def test_a_resized_job_keeps_its_master_and_gets_no_other(scene):
    keys = {"saves": True, "min_workers": 1, "elastic": Elastic(grow_after_s=5)}
    elastic, later = own(scene, 0, "elastic", 120, **keys), own(scene, 20, "later", 10, workers=1)
    scene.play()
    assert [len(each.slots) for each in scene.job(elastic).attempts] == [2, 1, 2]
    assert (shared(scene, elastic), len(scene.yarn.applications)) == (True, 2)
    scene.paid_nothing(later)


def test_a_master_lingers_with_no_gpu_and_only_for_a_while(scene):
    first, soon, late = (own(scene, at_s, f"job{at_s}") for at_s in (0, 20, 70))
    seen = []
    for at_s in (15, 68):
        scene.at(at_s, lambda: seen.append((gpus_held(scene), len(scene.yarn.containers))))
    scene.play()
    assert seen == [(0, 1), (0, 0)]
    assert (shared(scene, first, soon), shared(scene, soon, late)) == (True, False)
    assert not scene.counts["container taken over"]
    assert {each.ending for each in scene.yarn.applications.values()} == {("It exited.", True)}
    scene.paid_nothing(first, soon, late)


@pytest.mark.parametrize("at_s", [3, 15])
@pytest.mark.parametrize("keys", [{"owner": "user2"}, {"cpus": 2}, {"file_systems": ("hdfs://b",)}])
def test_a_job_that_does_not_match_gets_another_master(scene, at_s, keys):
    first, second = own(scene, 0, "first"), own(scene, at_s, "second", **keys)
    scene.play()
    assert not shared(scene, first, second)
    scene.paid_nothing(first, second)


def test_a_changed_file_of_the_runtime_needs_another_master(scene):
    first, second = own(scene, 0, "first"), own(scene, 15, "second")
    scene.at(12, lambda: setattr(scene, "runtime_version", 1))
    scene.play()
    assert not shared(scene, first, second)
    scene.paid_nothing(first, second)


def test_with_no_early_masters_every_start_is_cold():
    with staged(early_masters=0) as scene:
        first, second = own(scene, 0, "first"), own(scene, 3, "second")
        scene.play()
        assert not shared(scene, first, second)


def test_a_master_that_has_used_much_of_its_tokens_serves_no_other():
    with staged(token_lifetime_s=3000) as scene:
        user_jobs = [
            own(scene, 0, "first", 30),
            own(scene, 3, "second", 40),
            own(scene, 4, "third"),
        ]
        scene.play()
        assert (shared(scene, *user_jobs[:2]), shared(scene, *user_jobs[1:])) == (True, False)
        scene.paid_nothing(*user_jobs)


def test_a_container_that_cannot_be_cleared_is_replaced_at_no_cost(scene):
    scene.share_cleared = 0
    first, second = own(scene, 0, "first", 5), own(scene, 3, "second")
    scene.play()
    assert shared(scene, first, second)
    assert len(scene.yarn.applications[scene.application_ids(second)[0]].workers) == 4
    scene.paid_nothing(first, second)


def test_nothing_of_a_gang_that_lost_a_worker_is_used_again(scene):
    first, second = own(scene, 0, "first", 20), own(scene, 3, "second")
    scene.at(10, lambda: scene.harm(0, scene.promises.running[0].container.application))
    scene.clock.after(10.5, lambda: scene.promises.running[0].container.process.kill())
    scene.play()
    lost, *later = scene.application_ids(first) + scene.application_ids(second)
    assert lost not in later


def test_a_preempted_job_and_its_preemptor_pass_their_containers_back_and_forth(scene):
    low = own(scene, 0, "low", 8, step_s=2, saves=True)
    urgent = own(scene, 10, "urgent", 4, priority=1)
    scene.play()
    assert (shared(scene, low, urgent), scene.counts["container taken over"]) == (True, 4)
    scene.paid_nothing(low, urgent)


def test_cancelling_one_job_leaves_the_next_in_its_application_alone(scene):
    first, second = own(scene, 0, "first", 60), own(scene, 3, "second", 30)
    scene.users._later(10, scene.users._cancel, first)
    scene.users._later(20, scene.users._cancel, first)
    scene.play()
    assert (scene.job(first).state, shared(scene, first, second)) == ("CANCELLED", True)
    scene.paid_nothing(second)


@pytest.mark.parametrize("harm", ["kill", "freeze"])
def test_a_lingering_master_that_is_lost_costs_the_next_job_nothing(scene, harm):
    first, second = own(scene, 0, "first"), own(scene, 15, "second")

    def strike():
        [master] = scene.yarn.containers
        master.process.kill() if harm == "kill" else master.process.pause(30)

    scene.clock.after(14.9, strike)
    scene.play()
    assert not shared(scene, first, second)
    scene.paid_nothing(first, second)


def test_a_job_in_anothers_application_outlives_a_restart_of_the_scheduler(scene):
    user_jobs = [own(scene, 0, "first"), own(scene, 3, "second", 60), own(scene, 4, "third")]
    scene.clock.after(20, lambda: scene.scheduler.kill(3))
    scene.play()
    assert (shared(scene, *user_jobs[:2]), shared(scene, *user_jobs[1:])) == (True, False)
    assert not [line for line in scene.story if "not in the journal" in line]
    scene.paid_nothing(*user_jobs)


def test_a_lingering_master_exits_if_the_scheduler_is_away(scene):
    own(scene, 0, "first")
    left = []
    scene.clock.after(15, lambda: scene.scheduler.kill(60))
    scene.clock.after(40, lambda: left.extend(scene.yarn.containers))
    scene.play()
    assert left == []


@pytest.mark.parametrize(("is_shown", "within_s"), [(True, 5), (False, 12)])
def test_it_gives_way_where_yarn_allows_few_masters(scene, is_shown, within_s):
    scene.yarn.max_masters, scene.yarn.shows_master_limit = 1, is_shown
    first, other = own(scene, 0, "first"), own(scene, 15, "other", owner="user2")
    scene.play()
    assert start_s(scene, other) < within_s
    scene.paid_nothing(first, other)


def test_it_leaves_a_node_that_is_drained(scene):
    own(scene, 0, "first")
    left = []

    def drain():
        [master] = scene.yarn.containers
        scene.scheduler.engine.handle(ev.DrainChanged(master.node.name, "Repairs."))

    scene.at(15, drain)
    scene.at(22, lambda: left.extend(scene.yarn.containers))
    scene.play()
    assert left == []


def test_a_kill_for_a_restored_job_does_not_meet_the_next_in_its_application(scene):
    """A backup has the first job as starting, and the restored scheduler repeats its cancel."""
    first, second = own(scene, 0, "first", 5), own(scene, 3, "second", 30)

    def kill_first():
        scene.scheduler.journal.last_restore.begin(scene.scheduler.engine.clock.now_s())
        scene.scheduler.reconciler._execute(ev.KillApplication(ev.AllocationId(first.id, 1)))

    scene.at(25, kill_first)
    scene.play()
    assert shared(scene, first, second)
    scene.paid_nothing(second)
