"""The arithmetic of the comparison with plain FIFO."""

import hashlib

import benchmark_runs  # noqa: F401
import pytest
from harness import until
from versus_arms import Ours
from versus_fifo import DEADLOCK_S, Stuck
from versus_tally import overlap_s, read_notes, tally
from versus_workload import Job, workload

from yarn_gpu.client import has_ended


def notes(job, pid, gpu, *steps):
    """Of a job with one rank. Each step is its number and its time."""
    own = {"job": job, "rank": 0, "pid": pid, "gpu": gpu}
    return [own | {"step": n, "state": n * (n + 1) // 2, "time": time_s} for n, time_s in steps]


def test_the_workload_is_the_one_that_was_fixed_before_tuning():
    jobs = [tuple(job) for job in workload()]
    assert hashlib.sha256(repr(jobs).encode()).hexdigest()[:12] == "1e2202b01d87"


def test_starting_and_being_preempted_count_as_waiting_and_a_shared_gpu_shows():
    jobs = [Job("stopped", 0, 1, 1, 2), Job("other", 1, 1, 1, 1)]
    seen = notes("stopped", 1, "x", (0, 105), (1, 106)) + notes("other", 2, "y", (0, 110), (1, 121))
    seen += notes("stopped", 3, "y", (1, 119), (2, 120))
    measures, rows = tally(jobs, {"stopped": 100, "other": 101}, seen)
    assert [(row["wait_s"], row["running_s"]) for row in rows] == [(18, 2), (9, 11)]
    expected = {"Mean wait": 13.5, "Makespan": 21, "Stops": 1, "GPU use": 100 * 0.75 / (8 * 21)}
    expected |= {"Double-booked GPUs": 1, "Double-booked time": 1}
    assert {name: measures[name][0] for name in expected} == pytest.approx(expected)


def test_a_job_that_lacks_a_step_or_a_rank_is_no_result():
    seen = notes("job", 1, "x", (0, 1), (1, 2))
    for job in (Job("job", 0, 1, 1, 2), Job("job", 0, 2, 1, 1)):
        with pytest.raises(RuntimeError, match="wrong result"):
            tally([job], {"job": 0}, seen)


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
    arm, job = Ours(cluster.client, saves=True), Job("job", 0, 2, 1, 20)
    arm.submit(job, tmp_path)
    (name,) = (each.id for each in cluster.client.list_jobs() if not has_ended(each))
    until(lambda: read_notes(tmp_path))
    cluster.client.suspend(name)
    cluster.until_state(name, "SUSPENDED")
    cluster.client.resume(name)
    until(lambda: arm.has_ended(job))
    measures, _ = tally([job], {"job": 0}, read_notes(tmp_path))
    assert (measures["Stops"][0], measures["Double-booked GPUs"][0]) == (1, 0)
