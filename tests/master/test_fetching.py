"""What the master makes of its workers' reports on `runtime.files`."""

from gang_harness import GangRig


def test_the_scheduler_hears_how_far_a_worker_has_come():
    rig = GangRig(workers=2)
    rig.report([1], "PREPARING", fetching="is copying runtime.files.a: 1GiB of 2GiB")
    rig.wait(1)
    assert rig.gang.report.fetching == "Worker 1 on n1 is copying runtime.files.a: 1GiB of 2GiB."
    assert rig.start().gang.report.fetching == ""


def test_a_gang_does_not_start_with_two_versions_of_its_data_and_no_node_is_blamed():
    rig = GangRig(workers=3)
    rig.report([0, 1], "READY", files_version="old")
    assert not rig.gang.report.HasField("outcome")
    rig.report([2], "READY", files_version="new")
    assert (rig.reason, list(rig.gang.report.ready)) == ("START_FAILED", [])
    assert not rig.outcome.HasField("worker")
