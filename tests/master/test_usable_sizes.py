"""The numbers of workers at which an elastic job's script can keep its global batch."""

from gang_harness import GangRig

from yarn_gpu.v1 import job_pb2


def test_the_sizes_that_all_workers_can_use_are_reported_with_one_warning():
    rig = GangRig(4).start()
    rig.report([0, 1], "RUNNING", library={"usable_workers": [1, 2, 4], "size_warnings": ["Why."]})
    rig.report([2], "RUNNING", library={"usable_workers": [2, 3, 4], "size_warnings": ["Why."]})
    training = rig.gang.report.training
    assert (training.usable_workers, training.warnings) == ([2, 4], ["Why."])
    assert not rig.orders[0].stop


def test_a_gang_of_another_size_ends_with_no_checkpoint_and_no_blame():
    rig = GangRig(3, spec={"checkpoint": {}}).start()
    rig.report([1], "RUNNING", library={"usable_workers": [2, 4], "size_warnings": ["Why."]})
    assert all(order.stop for order in rig.orders)
    rig.report(rig.workers, "CLEAN")
    outcome = rig.outcome
    assert (outcome.reason, outcome.message) == (job_pb2.END_REASON_RESIZED, "Why.")
    assert (outcome.training.usable_workers, outcome.exits_confirmed) == ([2, 4], True)
    assert (rig.published, outcome.HasField("worker")) == ([], False)
