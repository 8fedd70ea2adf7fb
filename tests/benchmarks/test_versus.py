"""The arithmetic of the comparison with plain FIFO."""

import hashlib

import benchmark_runs  # noqa: F401
import pytest
from harness import until
from versus_arms import Ours
from versus_fifo import DEADLOCK_S, Stuck
from versus_tally import overlap_s, read_notes, tally
from versus_trace import scaled, stretch
from versus_workload import Job, workload

from yarn_gpu.client import has_ended
from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob


def notes(job, pid, gpu, *steps):
    """Of a job with one rank. Each step is its number and its time."""
    own = {"job": job, "rank": 0, "pid": pid, "gpu": gpu}
    return [own | {"step": n, "state": n * (n + 1) // 2, "time": time_s} for n, time_s in steps]


def test_the_workload_is_the_one_that_was_fixed_before_tuning():
    jobs = [job[:5] for job in workload()]
    assert hashlib.sha256(repr(jobs).encode()).hexdigest()[:12] == "1e2202b01d87"


def test_a_stretch_of_a_trace_keeps_its_order_users_and_load():
    trace = [
        TraceJob("late", 1300, 9000, 32, "b", "vcEwI"),
        TraceJob("earlier", 0, 1, 1, "c", "vcEwI"),
        TraceJob("801977", 100, 100, 1, "b", "vcEwI"),
        TraceJob("elsewhere", 200, 1, 1, "c", "other"),
        TraceJob("next", 700, 500, 8, "a", "vcEwI"),
    ]
    # The partition needs 292,100 / 72 s for them, and the sandbox 1,710 / 20 s.
    assert scaled(stretch(trace, 3)) == [
        Job("job-1", 0, 1, 1, 40, "user1"),
        Job("job-2", 12.6, 1, 2, 200, "user2"),
        Job("job-3", 25.3, 4, 2, 800, "user1"),
    ]
    with pytest.raises(BadInputError, match="lacks the 4 jobs"):
        stretch(trace, 4)


def test_starting_and_being_preempted_count_as_waiting_and_a_shared_gpu_shows():
    jobs = [Job("stopped", 0, 1, 1, 2), Job("other", 1, 1, 1, 1)]
    seen = notes("stopped", 1, "x", (0, 105), (1, 106)) + notes("other", 2, "y", (0, 110), (1, 121))
    seen += notes("stopped", 3, "y", (1, 119), (2, 120))
    measures, rows = tally(jobs, {"stopped": 100, "other": 101}, seen, 8)
    assert [(row["wait_s"], row["running_s"]) for row in rows] == [(18, 2), (9, 11)]
    expected = {"Mean wait": 13.5, "Makespan": 21, "Stops": 1, "GPU use": 100 * 0.75 / (8 * 21)}
    expected |= {"Double-booked GPUs": 1, "Double-booked time": 1}
    assert {name: measures[name][0] for name in expected} == pytest.approx(expected)


def test_a_job_that_lacks_a_step_or_a_rank_is_no_result():
    seen = notes("job", 1, "x", (0, 1), (1, 2))
    for job in (Job("job", 0, 1, 1, 2), Job("job", 0, 2, 1, 1)):
        with pytest.raises(RuntimeError, match="wrong result"):
            tally([job], {"job": 0}, seen, 8)


def test_one_gpu_handed_straight_on_is_not_shared():
    assert overlap_s([(0, 1), (1, 2)]) == 0
    assert overlap_s([(0, 5), (1, 3), (2, 4)]) == 3


def test_only_several_partial_gangs_that_stay_so_are_a_deadlock():
    stuck = Stuck()
    seen = [["a"], ["a"], ["a", "b"], ["a", "c"], ["a", "c"], ["a", "c"]]
    victims = [stuck.victim(gangs, DEADLOCK_S * turn) for turn, gangs in enumerate(seen)]
    assert victims == [None, None, None, None, "c", None]


@pytest.mark.slow
def test_a_gang_that_is_stopped_resumes_and_has_the_right_result(cluster, tmp_path):
    (tmp_path / "gpus").mkdir()
    (tmp_path / "notes").touch()
    arm, job = Ours(cluster.client, saves=True), Job("job", 0, 2, 1, 40)
    arm.submit(job, tmp_path)
    (name,) = (each.id for each in cluster.client.list_jobs() if not has_ended(each))
    until(lambda: read_notes(tmp_path))
    cluster.client.suspend(name)
    cluster.until_state(name, "SUSPENDED")
    cluster.client.resume(name)
    until(lambda: arm.has_ended(job))
    arm.close()
    measures, _ = tally([job], {"job": 0}, read_notes(tmp_path), 8)
    assert (measures["Stops"][0], measures["Double-booked GPUs"][0]) == (1, 0)
