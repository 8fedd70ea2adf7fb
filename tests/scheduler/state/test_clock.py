"""The scheduler's own time, while the wall clock is set and the scheduler or its host restarts."""

import pytest

from yarn_gpu_scheduler.state import clock as clock_module

START_S, HOUR_S = 1_800_000_000, 3600


class Host:
    def __init__(self, journal):
        self.journal, self.wall_s, self.up_s, self.boot = journal, START_S, 500, "first"

    def monotonic_s(self):
        return self.up_s

    def wall_clock_lead_s(self):
        return self.wall_s - self.up_s

    def boot_id(self):
        return self.boot

    def wait(self, seconds):
        self.wall_s += seconds
        self.up_s += seconds

    def reboot(self, down_s):
        self.wall_s += down_s
        self.up_s, self.boot = 20, f"after {self.boot}"

    def start(self):
        clock = clock_module.Clock(self.journal, self)
        clock.follow_wall_clock()
        return clock


@pytest.fixture
def host(journal):
    return Host(journal)


@pytest.mark.parametrize("step_s", [2 * HOUR_S, -2 * HOUR_S])
@pytest.mark.parametrize("then", ["runs on", "restarts", "was down", "reboots"])
def test_a_step_moves_only_the_times_that_are_shown(host, step_s, then):
    clock = host.start()
    host.wait(7)
    host.wall_s += step_s
    if then != "was down":
        clock.follow_wall_clock()
    (host.reboot if then == "reboots" else host.wait)(60)
    if then != "runs on":
        clock = host.start()
    assert clock.now_s() == START_S + 67
    assert clock.to_wall_s(START_S + 1) == START_S + 1
    assert clock.to_wall_s(clock.now_s()) == host.wall_s
    assert clock.from_wall_s(host.wall_s) == clock.now_s()


def test_a_host_that_boots_with_an_old_date_takes_no_time_back(host):
    host.start()
    host.reboot(-1000 * HOUR_S)
    clock = host.start()
    assert clock.now_s() == START_S
    assert clock.to_wall_s(START_S) == host.wall_s


def test_a_host_that_boots_with_a_late_date_makes_nothing_old_enough_to_prune(host):
    host.start()
    host.reboot(1000 * HOUR_S)
    assert clock_module.Clock(host.journal, host).unproven_s == 1000 * HOUR_S
    host.start()
    clock = host.start()
    assert clock.surely_ago_s(HOUR_S) < START_S
    host.wait(2 * HOUR_S)
    assert clock.surely_ago_s(HOUR_S) == clock.now_s() - HOUR_S


def test_the_hours_that_the_wall_clock_skipped_are_an_empty_period(host):
    clock = host.start()
    host.wait(7)
    host.wall_s += 2 * HOUR_S
    clock.follow_wall_clock()
    assert clock.from_wall_s(START_S + 60) == clock.from_wall_s(START_S + HOUR_S) == START_S + 7


@pytest.mark.parametrize(("step_s", "age_s"), [(5 * HOUR_S, 6 * HOUR_S), (-5 * HOUR_S, HOUR_S)])
def test_a_step_makes_no_file_old_enough_to_prune(host, step_s, age_s):
    clock = host.start()
    host.wait(7)
    host.wall_s += step_s
    clock.follow_wall_clock()
    assert clock.wall_age_s(HOUR_S) == age_s
