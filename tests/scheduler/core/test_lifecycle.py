from core_harness import NODE, Rig

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, State
from yarn_gpu_scheduler.core.model.resources import Resources


def uuids(job):
    return [[gpu.uuid for gpu in gpus] for gpus in job.attempt.gpus]


def test_jobs_on_one_node_get_different_gpus():
    rig = Rig(nodes=1)
    first, second, none = rig.run(1), rig.run(1, workers=2), rig.run(0)
    assert (uuids(first), uuids(second), uuids(none)) == ([["n1/0"]], [["n1/1"], ["n1/2"]], [[]])
    rig.end(first)
    assert uuids(rig.run(2)) == [["n1/0", "n1/3"]]


def test_a_node_with_fewer_gpus_than_yarn_counts_starts_no_rank():
    rig = Rig(nodes=1)
    job = rig.submit(2)
    rig.handle(ev.GangReady(rig.name(job), ((Gpu("only"),),)))
    assert (job.state, job.reason, job.attempts) == (State.PENDING, "NODES_MISSING", [])
    assert "n1 needs 2 GPUs, but NVML shows 1" in job.allocations[0].outcome.message


def test_a_refused_gang_backs_off_lets_others_pass_and_keeps_its_place():
    rig = Rig(nodes=1)
    refused, passer = rig.submit(4), rig.submit(4)
    rig.handle(ev.DelayExplained(rig.name(refused), "The user limit is reached."))
    rig.end(refused, EndReason.NOT_GRANTED)
    assert (refused.state, refused.reason, refused.attempts) == (State.PENDING, "NOT_GRANTED", [])
    assert "The user limit is reached." in refused.message
    later = rig.submit(4)
    rig.start(passer)
    rig.wait(5)
    rig.end(passer)
    assert (refused.state, later.state) == (State.STARTING, State.PENDING)


def test_repeated_refusals_slow_down_and_never_fail_the_job():
    rig = Rig()
    job, waits = rig.submit(1), []
    for _ in range(12):
        rig.end(job, EndReason.NOT_GRANTED)
        waits.append(job.retry.not_before_s - rig.now_s)
        rig.wait(waits[-1])
    assert waits == [5, 10, 20, 40, 80, 160, 320, 600, 600, 600, 600, 600]
    assert (job.state, job.retry.retries_spent, len(job.allocations)) == (State.STARTING, 0, 10)


def test_a_master_that_takes_the_memory_of_a_gang_is_named():
    rig = Rig(master=Resources(0, 1, 512))
    gang, other = rig.submit(4, memory_mib=NODE.memory_mib - 512), rig.submit(4)
    rig.claim(gang, "n1")
    rig.claim(other, "n1")
    rig.end(gang, EndReason.NOT_GRANTED)
    assert "Node n1 is now 512MiB of memory short: masters landed there." in gang.message
    assert other.state == State.STARTING


def test_what_could_be_a_master_of_ours_is_not_blamed_on_other_applications_alone():
    master = Resources(0, 1, 512)
    rig = Rig(nodes=1, master=master)
    gang = rig.submit(1, cpus=NODE.cpus - 1)
    rig.see(n1=master)
    rig.handle(ev.DelayExplained(rig.name(gang), ""))
    cause = "YARN applications, or masters that are starting or exiting, use 1 CPU"
    assert f"Node n1 is now 1 CPU short: other {cause} there." in gang.message
    assert f"Other {cause}." in rig.submit(1).message
    rig.see(n1=Resources(4, 0, 0))
    rig.handle(ev.DelayExplained(rig.name(gang), ""))
    assert "other YARN applications use 4 GPUs there." in gang.message


def test_a_gangs_own_container_is_not_taken_for_another_applications_while_its_master_starts():
    rig = Rig(nodes=1)
    gang = rig.submit(4)

    def delay():
        rig.see(n1=gang.allocation.slots[0].size)
        rig.handle(ev.DelayExplained(rig.name(gang), ""))
        return gang.allocation.delay

    rig.wait(20)
    assert delay() == ""
    rig.claim(gang)
    assert delay() == ""
    # By now the master would have reported it.
    rig.wait(6)
    assert delay() == "Node n1 is now 4 GPUs short: other YARN applications use 4 GPUs there."


def test_a_master_that_never_comes_is_timed_out_and_killed():
    rig = Rig(start_timeout_s=60)
    job = rig.submit(1)
    assert rig.wait(59) == []
    assert ev.KillApplication(rig.name(job)) in rig.wait(1)
    assert (job.reason, rig.core.cluster.free("n1")) == ("NOT_GRANTED", NODE)


def test_only_one_application_claims_an_allocation():
    rig = Rig()
    job = rig.submit(1)
    rig.handle(ev.MasterClaimed(rig.name(job), "first", "n1"))
    assert rig.handle(ev.MasterClaimed(rig.name(job), "second", "n2")) == []
    assert job.allocation.application_id == "first"


def test_own_failures_spend_retries_and_the_clusters_do_not():
    rig = Rig()
    job = rig.run(1, retries=1)
    for reason in (EndReason.NODE_LOST, EndReason.RANK_FAILED, EndReason.MASTER_LOST):
        rig.end(job, reason)
        rig.wait(60)
        rig.start(job)
    rig.end(job, EndReason.RANK_FAILED)
    assert (job.state, job.reason, len(job.attempts)) == (State.FAILED, "RANK_FAILED", 4)


def test_the_clusters_failures_have_a_cap():
    rig = Rig()
    job = rig.submit(1)
    while not job.state.ended:
        rig.end(job, EndReason.START_FAILED)
        rig.wait(60)
    assert (job.state, len(job.allocations)) == (State.FAILED, 6)


def test_news_of_an_earlier_allocation_changes_nothing():
    rig = Rig()
    job = rig.run(1, retries=1)
    old = rig.name(job)
    rig.end(job, EndReason.RANK_FAILED)
    rig.wait(1)
    assert rig.handle(ev.ApplicationGone(old)) == []
    assert job.state == State.STARTING


def test_cancel_in_each_state():
    rig = Rig()
    running, starting, pending = rig.run(4), rig.submit(4), rig.submit(4)
    for job in (pending, starting, running):
        rig.handle(ev.CancelRequested(job.id))
    assert (pending.state, starting.state) == (State.CANCELLED, State.CANCELLED)
    assert running.state == State.STOPPING
    rig.end(running, EndReason.NODE_LOST)
    assert running.state == State.CANCELLED


def test_a_master_cannot_outstay_the_time_limit():
    rig = Rig()
    job = rig.run(1, time_limit_s=100)
    rig.wait(101)
    assert ev.KillApplication(rig.name(job)) in rig.wait(90)
    assert job.reason == "TIME_LIMIT"
