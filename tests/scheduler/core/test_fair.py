from statistics import fmean

import pytest
from core_harness import Rig

from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob, simulate
from yarn_gpu_scheduler.tools.simulator.report import delay_s
from yarn_gpu_scheduler.tools.simulator.synthetic import make_workload

HOUR_S = 3600


def test_a_job_that_has_run_long_gives_way_to_a_new_one_if_it_can_save():
    for can_save, state in ((True, State.STOPPING), (False, State.RUNNING)):
        rig = Rig(nodes=1, policy="fair")
        old = rig.run(4, can_save=can_save)
        rig.wait(5 * HOUR_S)
        rig.submit(4)
        assert old.state == state


def test_a_similar_job_is_not_worth_a_stop():
    rig = Rig(nodes=1, policy="fair")
    rig.run(4, can_save=True)
    rig.wait(10)
    rig.submit(4, can_save=True)
    assert rig.stopping() == []


def test_the_user_whose_jobs_were_short_goes_first():
    rig = Rig(nodes=1, policy="fair")
    for owner, run_s in [("slow", 10 * HOUR_S), ("quick", 60)] * 5:
        job = rig.run(4, owner=owner)
        rig.wait(run_s)
        rig.end(job)
    running, slow, quick = rig.run(4), rig.submit(4, owner="slow"), rig.submit(4, owner="quick")
    rig.end(running)
    assert (slow.state, quick.state) == (State.PENDING, State.STARTING)


def test_a_stream_of_small_jobs_starves_no_large_one():
    stream = [TraceJob(f"small-{n}", 500 * n, 2000, 1) for n in range(700)]
    large = TraceJob("large", 1, 20 * HOUR_S, 16)
    result = simulate([large, *stream], partitions={"": 2}, policy="fair")
    assert result.jobs[0].end_s - large.duration_s < 25 * HOUR_S


def test_in_an_overload_a_short_job_passes_those_that_have_waited_for_days():
    backlog = [TraceJob(f"long-{n}", n, 12 * HOUR_S, 4, "slow") for n in range(30)]
    short = [TraceJob(f"short-{n}", 12 * HOUR_S * n, 60, 1, "quick") for n in range(8)]
    result = simulate([*short, *backlog], partitions={"": 1}, policy="fair")
    assert max(map(delay_s, result.jobs[:8])) == 0


@pytest.mark.parametrize("share", [0, 1])
def test_an_overload_costs_far_less_than_under_fifo_and_nobody_waits_much_longer(share):
    jobs = make_workload(300, {"": 8}, load=2.5, seed=1)
    fifo, fair = (
        [*map(delay_s, simulate(jobs, partitions={"": 1}, policy=p, checkpoint_share=share).jobs)]
        for p in ("fifo", "fair")
    )
    assert max(fifo) > 72 * HOUR_S
    assert fmean(fair) < fmean(fifo) / 3
    assert max(fair) < 1.5 * max(fifo)


def test_a_job_that_can_save_goes_before_a_similar_one_that_cannot():
    rig = Rig(nodes=1, policy="fair")
    running, plain, saver = rig.run(4), rig.submit(4), rig.submit(4, can_save=True)
    rig.end(running)
    assert (plain.state, saver.state) == (State.PENDING, State.STARTING)


def test_nothing_that_happens_later_changes_an_earlier_decision():
    def schedule_until(until_s, last_duration_s):
        jobs = [TraceJob(str(n), 100 * n, 300 * (n % 7 + 1), 2 ** (n % 4)) for n in range(40)]
        jobs.append(TraceJob("open", 50, last_duration_s, 4))
        rows = simulate(jobs, partitions={"": 1}, policy="fair").schedule
        return [(row.job, row.start_s) for row in rows if row.start_s < until_s]

    assert schedule_until(9000, 9000) == schedule_until(9000, 900_000)


def test_a_wave_of_stops_is_spread_out_and_still_completes():
    rig = Rig(nodes=40, policy="fair")
    old = [rig.run(4, can_save=True) for _ in range(40)]
    new = [rig.submit(4, can_save=True) for _ in range(40)]
    rig.wait(5 * HOUR_S)
    assert len(rig.stopping()) == 32
    rig.let_stop()
    assert len(rig.stopping()) == 8
    rig.let_stop()
    assert ({job.state for job in old}, {job.state for job in new}) == ({"PENDING"}, {"STARTING"})
