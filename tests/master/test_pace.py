"""Heartbeats slow down on a large cluster, and neither news nor finding a failure does."""

import math
from collections import Counter

import pytest
from simulation.world import simulate

from yarn_gpu.master.pacer import Pacer
from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.calls import Outbox
from yarn_gpu.v1.master_pb2 import AllocationReport
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.reconcile import heartbeat
from yarn_gpu_scheduler.reconcile.failure_detector import FailureDetector

MASTERS = [(ev.AllocationId(str(number), 1), 20) for number in range(2000)]
FIRST = MASTERS[0][0]


def goes_at_once(heartbeat_s, **changes):
    pacer = Pacer(outbox := Outbox(lambda: None))
    pacer.follow(heartbeat_s)
    running = {"attempt": 1, "training": {"progress": {"step": 1}}}
    pacer.changed(AllocationReport(**running))
    outbox._wake.clear()
    pacer.changed(AllocationReport(**running | changes))
    return outbox.is_due


@pytest.mark.parametrize(
    ("changes", "is_news"),
    [
        ({"training": {"progress": {"step": 2, "metrics": {"loss": 0.5}}}}, False),
        ({"gpu_use": [{"uuid": "GPU-0", "busy_percent": 90}]}, False),
        ({"training": {"checkpoint": {"name": "step-2"}}}, True),
        ({"training": {"save_answered": 1}}, True),
        ({"stopping": "END_REASON_TIME_SLICE"}, True),
        ({"outcome": {}}, True),
    ],
)
def test_only_progress_and_readings_wait(changes, is_news):
    assert goes_at_once(heartbeat.heartbeat_s(2000), **changes) == is_news
    assert goes_at_once(heartbeat.heartbeat_s(500), **changes)


@pytest.mark.parametrize(("asked_s", "kept_s"), [(0, 1), (math.nan, 1), (2.5, 2.5), (3600, 4)])
def test_a_master_keeps_to_a_pace_that_its_lease_allows(asked_s, kept_s):
    Pacer(outbox := Outbox(lambda: None)).follow(asked_s)
    assert outbox.heartbeat_s == kept_s


def test_a_slow_heartbeat_is_not_quiet_and_silence_is_found_as_soon():
    detector, found = FailureDetector(), {}
    for now_s in range(0, 100, 2):
        for name, _ in MASTERS[now_s > 60 :] if now_s % 4 == 0 else ():
            detector.heard_from(name, now_s)
        for event in detector.check(MASTERS, now_s, cut_off=False):
            if isinstance(event, ev.MasterFellSilent):
                found.setdefault(event.allocation, now_s)
        assert not detector.is_quiet(MASTERS[1][0], now_s + 1.9)
    assert found == {FIRST: 60 + 20}


def test_a_master_is_given_time_to_hear_of_a_quicker_pace():
    detector = FailureDetector()
    detector.check(MASTERS, 0, cut_off=False)
    for now_s in range(1, 60):
        detector.check(MASTERS[:1], now_s, cut_off=False)
        assert now_s > 2 * leases.SLOWEST_HEARTBEAT_S or not detector.is_quiet(FIRST, now_s)
    detector.heard_from(FIRST, 60)
    assert detector.is_quiet(FIRST, 63.5)


def test_heartbeats_that_a_pause_has_bunched_up_spread_out_again():
    waits_s = [heartbeat.until_heartbeat_s(4, number, 1234.5) for number in range(2000)]
    assert all(0 < wait_s <= 4 for wait_s in waits_s)
    assert max(Counter(int(10 * wait_s) for wait_s in waits_s).values()) <= 60


@pytest.mark.slow
def test_the_promises_hold_at_the_slowest_pace(monkeypatch):
    monkeypatch.setattr(heartbeat, "_HEARTBEATS_A_SECOND", 0.01)
    followed, follow = set(), Pacer.follow
    monkeypatch.setattr(Pacer, "follow", lambda p, s: (followed.add(s), follow(p, s)))
    assert sum(simulate(seed).counts.total() for seed in range(12)) > 24
    assert leases.SLOWEST_HEARTBEAT_S in followed
