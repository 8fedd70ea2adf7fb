import pytest
from core_harness import Rig

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model.gangs import Constraints, Group
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.core.model.resources import Resources

WORKERS = Group(4, Resources(1, 2, 1024), ranks_per_worker=2, role="worker")
SERVERS = Group(2, Resources(0, 10, 1024), role="ps", helper=True)


def submit(rig, *groups, **fields):
    return rig.submit(0, groups=groups, **fields)


def test_each_worker_gets_a_slot_with_its_roles_size_and_its_ranks():
    rig = Rig()
    job = rig.start(submit(rig, WORKERS, SERVERS))
    assert [(s.role, s.size.cpus, s.first_rank, s.helper) for s in job.attempt.slots] == [
        *(("worker", 2, rank, False) for rank in (0, 2, 4, 6)),
        *(("ps", 10, rank, True) for rank in (8, 9)),
    ]
    assert [len(gpus) for gpus in job.attempt.gpus] == [1, 1, 1, 1, 0, 0]
    # Packed on one node, the workers would have left no room for one of the servers.
    assert sorted(job.attempt.nodes[4:]) == ["n1", "n2"]


def test_no_role_starts_until_all_have_room():
    rig = Rig()
    other = rig.run(0, cpus=8)
    job = submit(rig, WORKERS, SERVERS)
    assert (job.state, job.reason) == (State.PENDING, "CPUS")
    assert rig.core.cluster.free("n2") == rig.totals["n2"]
    rig.end(other)
    assert job.workers == len(job.allocation.slots) == 6


def test_why_names_the_role_that_has_no_room():
    rig = Rig(nodes=3)
    for _ in range(2):
        rig.run(0, cpus=9)
    job = submit(rig, WORKERS, SERVERS)
    assert job.reason == "FRAGMENTED"
    assert job.message.startswith("Its role ps has no room. It needs 2 workers of 0 GPUs, 10 CPUs")


def test_each_role_keeps_to_its_own_label():
    rig = Rig(nodes=3, facts={"n3": {"label": "big"}})
    head = Group(1, Resources(0, 1, 1024), constraints=Constraints(label="big"), role="head")
    # The others could take the one node that suits the head.
    job = submit(rig, Group(2, Resources(0, 16, 1024), role="worker"), head)
    assert job.allocation.nodes == ("n1", "n2", "n3")


def test_a_gang_preempts_for_all_of_its_roles_or_for_none():
    rig = Rig()
    saver, stays = rig.run(4, cpus=8, can_save=True), rig.run(1, cpus=8)
    job = submit(rig, WORKERS, SERVERS, priority=1)
    assert (rig.stopping(), job.state) == ([], State.PENDING)
    rig.end(stays)
    assert (rig.stopping(), job.reason) == ([saver], "PREEMPTING")
    rig.let_stop()
    assert job.state == State.STARTING


def test_nodes_are_reserved_for_every_role():
    rig = Rig(reserve_after=0)
    first = rig.run(0, cpus=9)
    rig.wait(5000)
    second = rig.run(0, cpus=9)
    # Now a new job is expected to run for longer than the second has left, so it cannot borrow.
    rig.wait(2000)
    job = submit(rig, WORKERS, SERVERS)
    rig.end(first)
    assert rig.submit(0, cpus=9).reason == "QUEUE_ORDER"
    rig.end(second)
    assert job.state == State.STARTING


def test_a_helpers_failure_restarts_the_whole_gang():
    rig = Rig()
    job = rig.start(submit(rig, WORKERS, SERVERS, retries=1))
    rig.end(job, EndReason.RANK_FAILED)
    rig.wait(1)
    assert (job.allocation.number, len(job.allocation.slots)) == (2, 6)


def test_default_shares_leave_room_for_the_other_roles():
    rig = Rig()
    workers, servers = SizeRequest(8, 1, role="worker"), SizeRequest(2, 0, cpus=4, role="ps")
    assert rig.core.size(workers)[0] == (Resources(1, 4, 8192),)
    assert rig.core.size(workers, servers)[0] == (Resources(1, 3, 6144), Resources(0, 4, 2048))


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        (SizeRequest(1, 5, role="b"), "because of role b: resources.gpus asks for 5 GPUs"),
        (SizeRequest(1, 3, role="b"), "each of its roles fits alone, but together they need 9"),
    ],
)
def test_roles_that_could_never_run_are_refused(other, problem):
    with pytest.raises(YarnGpuError, match=problem):
        Rig().core.size(SizeRequest(2, 3, role="a"), other)
