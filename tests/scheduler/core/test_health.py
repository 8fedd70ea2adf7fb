"""Nodes that shrink, break, go away or are drained."""

from core_harness import NODE, Rig

from yarn_gpu_scheduler.core.cluster.health import FIRST_AVOIDANCE_S, REMEMBERED_S
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, State
from yarn_gpu_scheduler.core.model.resources import Resources


def condition(rig, node):
    return rig.core.cluster.health.condition(node)


def run_out(rig, job, fails):
    """Play the job to its end. Returns the nodes that it was tried on."""
    tried = []
    while not job.state.ended:
        if not job.allocation:
            rig.wait(5)
            continue
        tried.append(node := rig.start(job).attempt.nodes[0])
        reason = EndReason.RANK_FAILED if fails(node) else EndReason.COMPLETED
        outcome = Outcome(reason, "It ended.", exits_confirmed=True, worker=0)
        rig.handle(ev.AllocationEnded(rig.name(job), outcome))
    return tried


def test_a_full_node_that_shrinks_is_not_overbooked_and_shows_its_loss():
    rig = Rig(nodes=1, node=Resources(8, 16, 32768))
    small, large, queued = rig.run(2), rig.run(6), rig.submit(6)
    rig.core.handle(ev.NodesSeen((ev.NodeReport("n1", Resources(6, 16, 32768)),), 0), 0)
    assert condition(rig, "n1") == ("DEGRADED", "It had 8 GPUs, and now has 6.")
    assert rig.core.cluster.free("n1").gpus == 0
    rig.end(large)
    assert (small.state, queued.state, queued.reason) == (State.RUNNING, State.PENDING, "GPUS")
    rig.end(small)
    assert queued.state == State.STARTING


def test_a_node_that_fails_every_job_is_avoided_and_later_tried_again():
    rig = Rig()

    def tries():
        return run_out(rig, rig.submit(1, retries=1), fails=lambda node: node == "n1")

    assert [tries() for _ in range(4)] == [["n1", "n2"]] * 3 + [["n2"]]
    assert condition(rig, "n1").state == "AVOIDED"
    assert "1-job, 2-job, 3-job failed on it" in condition(rig, "n1").message
    rig.wait(FIRST_AVOIDANCE_S)
    assert [tries(), tries()] == [["n1", "n2"], ["n2"]]
    rig.handle(ev.DrainChanged("n1", ""))
    assert condition(rig, "n1").state == "READY"


def test_strikes_and_avoidances_survive_restarts():
    rig = Rig()

    def fail_on_n1():
        run_out(rig, rig.submit(1, retries=1), fails=lambda node: node == "n1")
        rig.restart()
        return condition(rig, "n1").state

    assert [fail_on_n1() for _ in range(3)] == ["READY", "READY", "AVOIDED"]
    rig.wait(FIRST_AVOIDANCE_S)
    rig.restart()
    assert (condition(rig, "n1").state, fail_on_n1()) == ("READY", "AVOIDED")
    assert "tried again after 20m" in condition(rig, "n1").message
    rig.handle(ev.DrainChanged("n1", ""))
    assert not any(rig.health.values())


def test_nodes_that_shrank_or_went_are_remembered_until_they_recover_or_a_day_has_passed():
    rig = Rig(nodes=3)
    rig.totals = {"n1": NODE._replace(gpus=3)}
    rig.see()
    rig.restart()
    assert condition(rig, "n1") == ("DEGRADED", "It had 4 GPUs, and now has 3.")
    assert sorted(rig.core.cluster.total) == ["n1", "n2", "n3"]
    rig.totals = {"n1": NODE, "n2": NODE}
    rig.restart()
    assert [condition(rig, name).state for name in ("n1", "n2", "n3")] == ["READY", "READY", "DOWN"]
    rig.now_s += REMEMBERED_S
    rig.restart()
    rig.wait(REMEMBERED_S)
    assert (sorted(rig.core.cluster.total), any(rig.health.values())) == (["n1", "n2"], False)


def test_a_script_that_fails_everywhere_gets_no_node_avoided():
    rig = Rig(nodes=4)
    for retries in (0, 0, 0, 0, 3, 3, 3):
        run_out(rig, rig.submit(1, retries=retries), fails=lambda _: True)
    for owner in "abcd":
        run_out(rig, rig.submit(1, retries=1, owner=owner), fails=lambda _: True)
    assert {condition(rig, node).state for node in rig.totals} == {"READY"}


def test_a_fault_of_the_whole_cluster_closes_at_most_half_of_it():
    rig = Rig(nodes=4)
    for owner in range(20):
        run_out(rig, rig.submit(1, owner=str(owner)), fails=lambda _: True)
    assert [condition(rig, node).closed for node in rig.totals].count(True) == 2


def test_a_node_that_seems_down_takes_no_work_but_its_running_job_is_left_alone():
    rig = Rig()
    running, starting = rig.run(2), rig.submit(2)
    rig.facts = {"n1": {"problem": "Its NodeManager does not answer."}}
    rig.see()
    assert (running.state, starting.allocation.nodes, starting.retry.infra_failures) == (
        "RUNNING",
        ("n2",),
        0,
    )
    assert condition(rig, "n1") == ("DOWN", "Its NodeManager does not answer.")


def test_a_job_that_needs_a_drained_node_waits_and_blocks_nobody():
    rig = Rig()
    rig.handle(ev.DrainChanged("n1", "Repairs."))
    whole, small = rig.submit(NODE.gpus, workers=2), rig.submit(1)
    assert (whole.reason, small.allocation.nodes) == ("NODES_MISSING", ("n2",))
    rig.end(rig.start(small))
    rig.handle(ev.DrainChanged("n1", ""))
    assert whole.state == State.STARTING
