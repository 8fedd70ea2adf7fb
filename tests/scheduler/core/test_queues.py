import pytest
from core_harness import Rig

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Constraints
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits

HALVES = {"a": QueueLimits(guaranteed_gpus=4), "b": QueueLimits(guaranteed_gpus=4)}


def test_an_idle_share_is_lent_only_to_jobs_that_give_it_back():
    rig = Rig(queues=HALVES)
    rig.run(4, queue="a")
    keeper = rig.submit(4, queue="a")
    borrower = rig.run(4, queue="a", can_save=True, priority=5)
    assert keeper.reason == "QUEUE_SHARE"
    owner = rig.submit(2, queue="b")
    assert borrower.message.startswith("It gives GPUs back to queue b, for job 4-job.")
    rig.let_stop()
    assert (owner.state, borrower.state) == (State.STARTING, State.PENDING)


def test_no_priority_takes_another_queues_guarantee():
    rig = Rig(queues=HALVES)
    rig.run(4, queue="a", can_save=True), rig.run(4, queue="b")
    rig.submit(4, queue="b", can_save=True, priority=9)
    assert rig.stopping() == []


def test_a_borrower_moves_into_the_guarantee_that_its_queue_frees():
    rig = Rig(nodes=3, queues=HALVES)
    first, second, third = (rig.run(4, queue="a", can_save=True) for _ in range(3))
    rig.end(first)
    rig.run(4, queue="b")
    rig.submit(4, workers=2, queue="b", can_save=True, priority=9)
    assert rig.stopping() == []
    rig.submit(4, queue="c", can_save=True, priority=9)
    assert (second.state, third.state) == (State.RUNNING, State.STOPPING)


def test_a_queue_may_allow_stopping_jobs_that_cannot_save():
    rig = Rig(nodes=1, queues={"spot": QueueLimits(stop_any=True)})
    spot = rig.run(4, queue="spot")
    rig.submit(4, priority=1)
    rig.let_stop()
    assert (spot.state, spot.retry.retries_spent) == (State.PENDING, 0)


def test_a_capped_user_blocks_nobody_else():
    rig = Rig(queues={"default": QueueLimits(max_gpus_per_user=2)})
    first, second = rig.run(2, owner="ann"), rig.submit(1, owner="ann")
    assert second.message == (
        "It needs 1 GPU. Queue default allows each user 2 GPUs, and ann holds 2 GPUs."
    )
    assert rig.submit(2, owner="bob").state == State.STARTING
    rig.end(first)
    assert second.state == State.STARTING


@pytest.mark.parametrize("reserve_after", ["strict", 0])
def test_later_jobs_do_not_keep_a_queues_cap_from_an_earlier_one(reserve_after):
    rig = Rig(reserve_after=reserve_after, queues={"default": QueueLimits(max_gpus=4)})
    running, big = rig.run(2), rig.submit(4)
    keeper, borrower = rig.submit(1), rig.run(1, can_save=True)
    assert (big.reason, keeper.reason) == ("QUEUE_CAP", "QUEUE_ORDER")
    rig.end(running)
    assert rig.stopping() == [borrower]
    rig.let_stop()
    assert big.state == State.STARTING


def test_the_yarn_queues_ceiling_holds_without_counting_our_jobs_twice():
    rig = Rig()
    rig.run(2)
    rig.handle(ev.YarnLimitsSeen({"default": Resources(2, 99, 99999)}))
    fits, over = rig.submit(2), rig.submit(1)
    assert (fits.state, over.reason) == (State.STARTING, "YARN_LIMIT")
    rig.handle(ev.YarnLimitsSeen({}))
    assert over.state == State.STARTING


def test_a_partition_confines_its_queue():
    rig = Rig(facts={"n2": {"label": "lab"}}, queues={"lab": QueueLimits(partition="lab")})
    assert rig.run(4, queue="lab").allocation.nodes == ("n2",)
    assert rig.submit(1, queue="lab").reason == "GPUS"


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        (SizeRequest(2, 2, queue="small"), "queue small allows its jobs at most 3"),
        (
            SizeRequest(2, 4, queue="a", can_save=False),
            "all beyond 4 are guaranteed to other queues",
        ),
        (SizeRequest(1, 1, constraints=Constraints(label="x")), "no node has label x"),
        (SizeRequest(2, 4, constraints=Constraints(avoid=("n1",))), "at most 1 .* other than n1"),
        (SizeRequest(9, 4, min_workers=3), "holds at most 2"),
    ],
)
def test_a_job_that_could_never_start_is_refused(request_, said):
    rig = Rig(queues={**HALVES, "small": QueueLimits(max_gpus=3)})
    with pytest.raises(YarnGpuError, match=said):
        rig.core.size(request_)


def test_min_workers_lets_a_gang_larger_than_the_cap_in():
    rig = Rig(queues={"default": QueueLimits(max_gpus=5)})
    assert rig.core.size(SizeRequest(9, 2, min_workers=2))[0][0].gpus == 2
    assert rig.submit(2, workers=9, min_workers=2).workers == 2
