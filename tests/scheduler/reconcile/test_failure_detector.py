from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.reconcile.failure_detector import FailureDetector

NAME = AllocationId("1-job", 1)


def watched(seconds, cut_off=(), last_heard_s=0):
    detector = FailureDetector()
    for now_s in range(-60, seconds + 1):
        detector.check([(NAME, 20)], now_s, cut_off=now_s in cut_off)
        if now_s <= last_heard_s:
            detector.heard_from(NAME, now_s)
    return detector


def test_a_master_is_not_missed_while_the_schedulers_own_outage_may_be_the_cause():
    """A recovering ResourceManager does not list it either, and the two would end a healthy job."""
    assert watched(10).is_missing(NAME, 10)
    assert not watched(10, cut_off=range(8)).is_missing(NAME, 10)
    assert not watched(0).is_missing(NAME, 10)
    assert watched(60, cut_off=range(8)).is_missing(NAME, 60)
    assert watched(20, cut_off=range(8), last_heard_s=10).is_missing(NAME, 20)
