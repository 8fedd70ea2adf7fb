from core_harness import NODE, Rig

from yarn_gpu_scheduler.core.lifecycle.device_ledger import choose_gpus
from yarn_gpu_scheduler.core.model.gangs import Constraints
from yarn_gpu_scheduler.core.model.jobs import Gpu, State

A100 = Constraints(gpu_model="a100")


def test_a_gang_goes_in_the_smallest_rack_that_holds_it():
    racks = {f"n{number + 1}": {"rack": rack} for number, rack in enumerate("abcbcb")}
    rig = Rig(nodes=6, facts=racks)
    assert rig.run(4, workers=2).allocation.nodes == ("n3", "n5")
    assert rig.run(4, workers=4).allocation.nodes == ("n1", "n2", "n4", "n6")


def test_a_job_with_no_gpu_keeps_off_gpu_nodes_while_it_can():
    rig = Rig()
    rig.totals["n3"] = NODE._replace(gpus=0, cpus=64)
    rig.see()
    assert rig.run(0, cpus=8, workers=8).allocation.nodes == ("n3",) * 8
    assert rig.run(0).allocation.nodes == ("n1",)


def test_a_hungry_job_goes_where_it_strands_no_gpu():
    rig = Rig()
    rig.run(1, cpus=8)
    assert rig.run(1, cpus=8).allocation.nodes == ("n2",)


def test_constraints_choose_the_node():
    facts = {
        "n1": {"gpu_model": "Tesla T4", "gpu_memory_mib": 16384},
        "n2": {"gpu_model": "NVIDIA A100", "gpu_memory_mib": 40960},
        "n3": {"gpu_model": "NVIDIA H100", "gpu_memory_mib": 81920, "label": "new"},
    }
    for constraints, node in (
        (A100, "n2"),
        (Constraints(min_gpu_memory_mib=50000), "n3"),
        (Constraints(label="new"), "n3"),
        (Constraints(avoid=("n1", "n3")), "n2"),
    ):
        assert Rig(3, facts=facts).submit(1, constraints=constraints).allocation.nodes == (node,)


def test_a_gang_that_finds_the_wrong_model_runs_nothing_and_moves_on():
    rig = Rig(nodes=6)
    job = rig.submit(1, constraints=A100)
    for number in range(1, 5):
        rig.start(job, **{f"n{number}": "Tesla T4"})
    assert (job.allocation.nodes, job.attempts, job.retry.infra_failures) == (("n5",), [], 0)
    assert job.allocations[0].outcome.message.endswith("does not accept: Tesla T4.")
    rig.end(rig.start(job, n5="NVIDIA A100"))
    rig.run(3, constraints=Constraints(avoid=("n1", "n2", "n3", "n4", "n5")))
    assert rig.submit(1, constraints=A100).allocation.nodes == ("n5",)


def test_a_model_that_no_node_has_blocks_nobody():
    rig = Rig(nodes=1)
    job = rig.start(rig.submit(4, constraints=A100), n1="Tesla T4")
    assert (job.reason, job.message) == ("NODES_MISSING", "No node has GPU model a100.")
    assert rig.submit(4).state == State.STARTING


def test_close_gpus_are_chosen_and_close_pairs_kept():
    # 0 and 2 are a close pair, and so are 1 and 3.
    gpus = [
        Gpu(str(a), near=tuple(0 if a == b else 1 if a % 2 == b % 2 else 5 for b in range(4)))
        for a in range(4)
    ]
    assert choose_gpus([2], [gpus], set()) == [(Gpu("0"), Gpu("2"))]
    assert choose_gpus([2], [gpus], {"2"}) == [(Gpu("1"), Gpu("3"))]
    assert choose_gpus([1], [gpus], {"1"}) == [(Gpu("3"),)]
