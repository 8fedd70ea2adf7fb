import pytest
from core_harness import NODE, Rig
from hypothesis import given, settings
from hypothesis import strategies as st

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.cluster.sizing import size_worker
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings

MASTER = Resources(0, 1, 512)
ON_YARN = Settings(master=MASTER, minimum=Resources(0, 1, 128), maximum=Resources(8, 16, 32768))


@pytest.mark.parametrize("policy", ["fifo", "gpu-fifo"])
def test_two_six_gpu_gangs_on_eight_gpus_run_in_turn(policy):
    rig = Rig(policy=policy)
    first, second = rig.run(1, workers=6), rig.submit(1, workers=6)
    assert (second.state, second.reason, second.allocations) == (State.PENDING, "GPUS", [])
    assert second.message.startswith("It needs 6 GPUs, and the cluster has 2 GPUs free.")
    assert ev.StartApplication(ev.AllocationId(second.id, 1)) in rig.end(first)


def test_best_fit_keeps_a_whole_node_free():
    rig = Rig(nodes=3)
    placed = [rig.run(gpus).allocation.nodes for gpus in (2, 3, 1, 2, 4)]
    assert placed == [("n1",), ("n2",), ("n2",), ("n1",), ("n3",)]


@pytest.mark.parametrize(
    ("held", "asked", "reason"),
    [
        ({"gpus": 0, "cpus": 15}, {"gpus": 1, "cpus": 4}, "CPUS"),
        ({"gpus": 0, "memory_mib": 32000}, {"gpus": 1, "memory_mib": 4096}, "MEMORY"),
        ({"gpus": 3}, {"gpus": 2}, "FRAGMENTED"),
    ],
)
def test_a_waiting_job_names_the_resource_that_it_lacks(held, asked, reason):
    rig = Rig()
    rig.run(workers=2, **held)
    assert rig.submit(**asked).reason == reason


def test_other_applications_use_counts_and_ours_does_not_count_twice():
    rig = Rig(nodes=1)
    ours = rig.run(1)
    rig.see(n1=ours.total().plus(Resources(2, 2, 2048)))
    assert rig.core.cluster.free("n1") == Resources(1, 13, 29696)
    assert "Other YARN applications use 2 GPUs." in rig.submit(2).message


def test_a_grant_newer_than_the_view_hides_no_other_application():
    rig = Rig(nodes=1)
    job = rig.submit(2)
    rig.now_s = 5
    rig.start(job)
    rig.handle(ev.NodesSeen((ev.NodeReport("n1", NODE, Resources(2, 1, 1024)),), asked_s=4))
    assert rig.core.cluster.free("n1").gpus == 0


def test_every_node_of_a_gang_keeps_room_for_the_master():
    rig = Rig(nodes=1, master=MASTER)
    rig.see(n1=Resources(0, 0, 16384))
    assert rig.submit(1, memory_mib=16384).reason == "MEMORY"


def test_fifo_lets_nobody_pass_and_strict_gpu_fifo_only_those_who_delay_nobody():
    def passers(policy):
        rig = Rig(policy=policy, reserve_after="strict")
        rig.run(4, time_limit_s=3600)
        rig.submit(4, workers=2)
        later = {
            "ends in time": rig.submit(1, time_limit_s=3000),
            "ends too late": rig.submit(1, time_limit_s=4000),
            "no limit": rig.submit(1),
            "needs no GPU": rig.submit(0),
        }
        return {name for name, job in later.items() if job.state == State.STARTING}

    assert passers("fifo") == set()
    assert passers("gpu-fifo") == {"ends in time", "needs no GPU"}


def test_behind_a_job_with_no_limit_strict_lends_only_max_grace():
    rig = Rig(reserve_after="strict", max_grace_s=120)
    rig.run(4)
    rig.submit(4, workers=2)
    assert rig.submit(1, time_limit_s=600).reason == "QUEUE_ORDER"
    assert rig.submit(1, time_limit_s=60).state == State.STARTING


def test_a_higher_priority_goes_first():
    rig = Rig(nodes=1)
    running, low, high = rig.run(4), rig.submit(4), rig.submit(4, priority=1)
    rig.end(running)
    assert (low.state, high.state) == (State.PENDING, State.STARTING)


@pytest.mark.parametrize("policy", ["fifo", "gpu-fifo"])
def test_a_job_that_no_longer_fits_blocks_nobody(policy):
    rig = Rig(policy=policy)
    rig.run(1)
    big = rig.submit(4, workers=2)
    del rig.totals["n2"]
    rig.see()
    assert big.reason == "NODES_MISSING"
    assert rig.submit(1).state == State.STARTING


def test_nothing_starts_while_the_cluster_cannot_be_seen():
    rig = Rig()
    rig.handle(ev.ClusterUnreachable("The ResourceManager is down."))
    job = rig.submit(1)
    assert (job.reason, job.message) == ("CLUSTER_UNREACHABLE", "The ResourceManager is down.")
    rig.see()
    assert job.state == State.STARTING


@pytest.mark.parametrize(
    ("request_", "nodes", "said"),
    [
        (
            SizeRequest(1, 5),
            [NODE] * 2,
            "resources.gpus asks for 5 GPUs .* largest node has 4 GPUs",
        ),
        (SizeRequest(1, 1), [NODE._replace(gpus=0)], "no node has a GPU.*min_gpus: 0.*sandbox up"),
        (SizeRequest(1, 1, memory_mib=65536), [NODE], "resources.memory .* 64GiB .* has 32GiB"),
        (SizeRequest(1, 1, memory_mib=32768), [NODE], "31.5GiB of memory beside a master"),
        (SizeRequest(1, 0, cpus=20), [NODE._replace(cpus=64)], "resources.cpus .* at most 16 CPUs"),
        (SizeRequest(3, 4), [NODE] * 2, "workers is 3, but the idle cluster holds at most 2"),
        (SizeRequest(1, 8, min_gpus=6), [NODE], "6 GPUs .* largest node has 4"),
        (SizeRequest(1, 0), [], "no running node"),
    ],
)
def test_a_job_that_can_never_fit_is_refused_naming_the_key_and_the_limit(request_, nodes, said):
    with pytest.raises(YarnGpuError, match=said):
        size_worker(request_, nodes, ON_YARN)


@pytest.mark.parametrize(
    ("request_", "size", "warned"),
    [
        (SizeRequest(1, 1), Resources(1, 3, 7680), False),
        (SizeRequest(2, 4), Resources(4, 12, 30720), False),
        (SizeRequest(1, 0), Resources(0, 1, 2048), False),
        (SizeRequest(1, 1, memory_mib=1000), Resources(1, 3, 1024), False),
        (SizeRequest(2, 8, min_gpus=0), Resources(4, 12, 30720), True),
        (SizeRequest(4, 4, min_gpus=1), Resources(2, 6, 15360), True),
    ],
)
def test_defaults_rounding_and_min_gpus(request_, size, warned):
    got, warnings = size_worker(request_, [NODE] * 2, ON_YARN)
    assert (got, bool(warnings)) == (size, warned)


@settings(max_examples=100)
@given(st.data(), st.sampled_from(["fifo", "gpu-fifo"]))
def test_any_history_keeps_the_promises_and_then_drains(data, policy):
    rig = Rig(nodes=3, policy=policy, master=MASTER)
    for _ in range(data.draw(st.integers(1, 30))):
        live = [job for job in rig.jobs if job.allocation]
        action = data.draw(st.sampled_from(["submit", "submit", "start", "end", "cancel", "wait"]))
        if action == "submit" or not live:
            rig.submit(
                data.draw(st.integers(0, 4)),
                workers=data.draw(st.integers(1, 3)),
                time_limit_s=data.draw(st.sampled_from([None, 60, 600])),
                retries=1,
            )
        elif action == "start":
            rig.start(data.draw(st.sampled_from(live)))
        elif action == "end":
            reason = data.draw(st.sampled_from(EndReason))
            rig.end(data.draw(st.sampled_from(live)), reason, data.draw(st.booleans()))
        elif action == "cancel":
            rig.handle(ev.CancelRequested(data.draw(st.sampled_from(rig.jobs)).id))
        else:
            rig.wait(data.draw(st.sampled_from([1, 100])))
    for _ in range(5 * len(rig.jobs)):
        for job in [job for job in rig.jobs if job.allocation]:
            rig.end(job)
        rig.wait(600)
    assert not rig.core.jobs
    assert all(rig.core.cluster.free(name) == NODE for name in rig.totals)
