"""Two schedulers on one database. On SQLite only the simulation has two."""

import contextlib

import pytest
from past import past_job, record
from state_stores import config_for, let_lease_run_out

from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.database.errors import NotActiveError
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import StateStore, connect_database, files_of

FIRST, SECOND = SchedulerInfo("first", "first:7390"), SchedulerInfo("second", "second:7390")
LEASE_S, HOUR_S = 300, 3600


class OtherHost(Host):
    def __init__(self):
        self.up_s = self.wrong_s = 0

    def monotonic_s(self):
        return super().monotonic_s() + self.up_s

    def wall_clock_lead_s(self):
        return super().wall_clock_lead_s() - self.up_s + self.wrong_s

    def boot_id(self):
        return str(id(self))


@pytest.fixture
def pair(state_keys, tmp_path):
    """The first is active."""

    def scheduler():
        database = connect_database(config_for(tmp_path, state_keys))
        stack.enter_context(contextlib.closing(database))
        host = OtherHost()
        store = StateStore(Journal(database), files_of(database, tmp_path), host, LEASE_S)
        store.host = host
        return store

    with contextlib.ExitStack() as stack:
        first, second = scheduler(), scheduler()
        assert first.acquire(FIRST)
        yield first, second


def test_one_is_active_until_it_hands_over(pair):
    first, second = pair
    assert second.acquire(SECOND) is second.lease.acquire(SECOND) is None
    with pytest.raises(NotActiveError):
        record(second.journal, [past_job(1)])
    first.lease.renew()
    scheduler, epoch, left_s = second.lease.holder()
    assert (scheduler, epoch, 0 < left_s <= LEASE_S + 1) == (FIRST, first.lease.epoch, True)
    record(first.journal, [past_job(1)])
    first.lease.release()
    assert second.lease.holder() is None
    assert second.acquire(SECOND) > epoch
    assert second.journal.job("1")
    first.lease.release()
    assert first.lease.holder().scheduler == SECOND


@pytest.mark.parametrize(
    "act",
    [
        lambda store: record(store.journal, [past_job(1)]),
        lambda store: store.journal.save_drain("node", "Why not."),
        lambda store: store.journal.skip_numbers(7),
        lambda store: store.lease.renew(),
    ],
)
def test_a_scheduler_that_has_not_noticed_a_takeover_changes_nothing(pair, act):
    first, second = pair
    let_lease_run_out(second.database)
    assert second.acquire(SECOND)
    first.lease.check()
    for step in (lambda: act(first), first.lease.check):
        with pytest.raises(NotActiveError, match="taken over"):
            step()
    assert (second.journal.last_number(), second.journal.drains()) == (0, {})


def test_a_scheduler_that_was_frozen_in_a_commit_does_not_acknowledge_it(pair):
    first, _ = pair
    with pytest.raises(NotActiveError, match="run out"), first.journal.transaction():
        first.host.up_s += LEASE_S
    with pytest.raises(NotActiveError):
        first.lease.renew()
    let_lease_run_out(first.database)
    assert first.acquire(FIRST)
    first.lease.check()


def test_a_later_term_sees_what_another_scheduler_has_changed(pair):
    first, second = pair
    record(first.journal, [past_job(1)])
    (task := first.journal.task("1-bcdfg")).revision = 2
    first.lease.release()
    assert second.acquire(SECOND)
    second.journal.replace_task(task)
    second.lease.release()
    assert first.acquire(FIRST)
    assert first.journal.task("1-bcdfg") == task


def test_a_database_clock_that_is_set_back_delays_no_takeover(pair):
    first, second = pair
    first.database.unguarded("UPDATE lease SET renewed_s = renewed_s + ?", 24 * HOUR_S)
    assert second.acquire(SECOND)


def test_schedulers_are_known_until_they_withdraw(pair):
    first, second = pair
    for store, scheduler in (
        (second, SECOND),
        (first, SchedulerInfo("first", "old:1")),
        (first, FIRST),
    ):
        store.lease.announce(scheduler)
    assert [seen.scheduler for seen in second.lease.schedulers()] == [FIRST, SECOND]
    second.lease.withdraw(SECOND)
    assert [seen.scheduler for seen in first.lease.schedulers()] == [FIRST]


@pytest.mark.parametrize("wrong_s", [1000 * HOUR_S, -1000 * HOUR_S])
def test_time_goes_on_evenly_on_a_host_whose_clocks_differ(pair, wrong_s):
    first, second = pair
    (before := Clock(first.journal, first.host)).follow_wall_clock()
    first.lease.release()
    second.host.up_s, second.host.wrong_s = 77 * HOUR_S, wrong_s
    assert second.acquire(SECOND)
    (after := Clock(second.journal, second.host)).follow_wall_clock()
    assert after.now_s() == pytest.approx(before.now_s(), abs=60)
    assert after.surely_ago_s(HOUR_S) == pytest.approx(before.now_s() - HOUR_S, abs=60)
