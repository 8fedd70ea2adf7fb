import copy

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits


def test_each_job_has_its_position_its_cause_and_an_estimate_or_why_not():
    rig = Rig(reserve_after="strict", queues={"small": QueueLimits(max_gpus=1)})
    rig.run(1, queue="small", memory_mib=20000, time_limit_s=500)
    rig.run(1, memory_mib=20000, time_limit_s=1000)
    waiting = [
        rig.submit(1, queue="small", time_limit_s=100),
        rig.submit(4, workers=2, time_limit_s=2000),
        rig.submit(1, memory_mib=30000),
        rig.submit(1),
        rig.submit(4, workers=2),
    ]
    whys = [rig.why(job) for job in waiting]
    assert [(why.position, why.reason, why.start_s) for why in whys] == [
        (1, "QUEUE_CAP", 500),
        (2, "GPUS", 1000),
        (3, "MEMORY", 3000),
        (4, "QUEUE_ORDER", 3000),
        (5, "GPUS", None),
    ]
    assert whys[3].message.startswith("It is behind job 4-job")
    assert "2 jobs with no time limit, such as 5-job" in whys[4].no_estimate


def test_a_dry_run_says_where_and_when_and_changes_nothing():
    rig = Rig()
    rig.run(4, time_limit_s=600)
    rig.run(2, can_save=True)
    before = copy.deepcopy(rig.jobs)
    at_once, later, urgent = (
        rig.why(rig.job(2)),
        rig.why(rig.job(4)),
        rig.why(rig.job(4, priority=1)),
    )
    assert (at_once.start_s, at_once.nodes) == (0, ("n2",))
    assert (later.start_s, later.nodes, later.reason) == (600, ("n1",), "GPUS")
    assert (urgent.start_s, urgent.nodes, urgent.reason) == (120, ("n2",), "PREEMPTING")
    assert (rig.jobs, rig.wait(1)) == (before, [])


def test_an_estimate_counts_on_borrowers_giving_way():
    rig = Rig()
    rig.run(4, time_limit_s=600)
    big = rig.submit(4, workers=2)
    rig.run(4, can_save=True, grace_s=30)
    assert rig.why(big).start_s == 630


def test_a_new_job_rewrites_no_other():
    rig = Rig()
    rig.run(4, workers=2)
    waiting = [rig.submit(1) for _ in range(20)]
    assert len(rig.see(n1=rig.totals["n1"])) == 0
    assert rig.why(waiting[-1]).position == 20


SHARES = {"ours": QueueLimits(), "theirs": QueueLimits(guaranteed_gpus=2)}


@pytest.mark.parametrize("submitted", [False, True])
def test_a_job_that_waits_for_another_queues_share_gets_that_cause_and_an_estimate(submitted):
    rig = Rig(queues=SHARES)
    rig.run(0, queue="ours")
    rig.run(3, workers=2, queue="theirs", time_limit_s=500)
    why = rig.why((rig.submit if submitted else rig.job)(4, queue="ours"))
    assert (why.reason, why.start_s) == ("QUEUE_SHARE", 500)
    assert "held by their jobs" in why.message


def test_jobs_that_can_give_gpus_back_do_not_count_in_the_forecast_of_a_share():
    rig = Rig(queues=SHARES)
    rig.run(2, queue="ours", can_save=True)
    rig.run(1, workers=2, queue="ours", time_limit_s=500)
    assert rig.why(rig.submit(1, workers=6, queue="ours")).start_s == 500


@pytest.mark.parametrize("queues", [{}, {"default": QueueLimits(max_gpus=4)}])
def test_only_a_job_that_holds_what_is_lacking_is_named_for_the_missing_estimate(queues):
    rig = Rig(nodes=1, queues=queues)
    rig.run(0)
    rig.run(4)
    assert rig.why(rig.job(1)).no_estimate.endswith("1 job with no time limit, such as 2-job.")


def test_other_applications_are_blamed_only_if_they_are_the_cause():
    rig = Rig(nodes=1)
    rig.run(0)
    rig.see(n1=Resources(4, 2, 2048))
    assert rig.why(rig.job(1)).no_estimate == "What it needs is used by other YARN applications."
    rig.see(n1=Resources(0, 1, 1024))
    rig.handle(ev.CancelRequested("1-job"))
    rig.let_stop()
    rig.handle(ev.YarnLimitsSeen({"default": Resources(1, 99, 99999)}))
    assert rig.why(rig.job(2)).no_estimate == "What it needs is more than its YARN queue has left."


def test_without_limits_the_estimate_is_a_guess_from_finished_jobs():
    rig = Rig(nodes=1)
    first, second, third = rig.run(4), rig.submit(4), rig.submit(4)
    assert "no time limit" in rig.why(second).no_estimate
    rig.wait(1000)
    rig.end(first)
    rig.start(second)
    rig.wait(100)
    whys = rig.why(third), rig.why(rig.job(4))
    assert [(why.start_s, why.start_is_guess) for why in whys] == [(2000, True), (3000, True)]
    rig.wait(1900)
    assert rig.why(third).start_s == 5000


def test_an_estimate_from_limits_is_no_guess():
    rig = Rig(nodes=1)
    rig.end(rig.run(4))
    rig.run(4, time_limit_s=600)
    why = rig.why(rig.submit(4))
    assert (why.start_s, why.start_is_guess) == (600, False)


def test_an_estimate_lets_a_job_pass_a_larger_one_until_that_has_its_reservation():
    for limit_s, start_s in (600, 600), (5000, 9100):
        rig = Rig(nodes=1)
        rig.run(3, time_limit_s=9000), rig.run(1, time_limit_s=limit_s)
        rig.submit(4, time_limit_s=100)
        assert rig.why(rig.submit(1)).start_s == start_s


def test_a_start_that_is_too_far_off_to_be_a_date_gets_no_estimate():
    rig, decade_s = Rig(nodes=1), 3650 * 86400
    rig.run(4, time_limit_s=decade_s)
    jobs = [rig.submit(4, time_limit_s=decade_s) for _ in range(11)]
    assert rig.why(jobs[9]).start_s == 10 * decade_s
    why = rig.why(jobs[10])
    assert (why.start_s, why.no_estimate.endswith("over 100 years.")) == (None, True)
