"""Which devices a gang gets: nominal memory, MIG, and unfit GPUs that YARN's plugin picks."""

import pytest
from core_harness import Rig
from nvml_stub import CARDS

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu_scheduler.core.cluster.health import UNFIT_GPUS_S
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Constraints
from yarn_gpu_scheduler.core.model.jobs import Gpu, State
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.submit.sizes import requests_for, within_devices

SEVERAL = Constraints(whole_gpus=True)
BAD = Gpu("GPU-0", defect="needs a reset")
PLUGIN = {"n1": {"has_gpu_plugin": True}}


def ready(rig, job, *seen):
    """Its one worker reports the devices. Returns the UUIDs that it was given."""
    rig.claim(job)
    gpus = tuple(Gpu(each) if isinstance(each, str) else each for each in seen)
    rig.handle(ev.GangReady(rig.name(job), (gpus,)))
    return job.attempt and [gpu.uuid for gpu in job.attempt.gpus[0]]


def condition(rig):
    return rig.core.cluster.health.condition("n1")


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(("name", "mib", "sold_as_gib"), CARDS.values())
def test_a_card_suits_a_job_that_asks_for_the_size_on_its_box(name, mib, sold_as_gib, is_listed):
    rig = Rig(nodes=1, facts={"n1": {"gpu_memory_mib": mib * is_listed}})
    job = rig.submit(1, constraints=Constraints(min_gpu_memory_mib=sold_as_gib * 1024))
    assert ready(rig, job, Gpu("GPU-0", name, memory_mib=mib)) == ["GPU-0"]
    greedy = rig.submit(1, constraints=Constraints(min_gpu_memory_mib=(sold_as_gib + 1) * 1024))
    assert greedy.state == State.PENDING


@pytest.mark.parametrize("facts", [PLUGIN, {}])
def test_an_unfit_gpu_that_yarn_would_grant_again_draws_no_job(facts):
    rig = Rig(facts=facts)
    first = rig.submit(1)
    assert not ready(rig, first, BAD)
    assert [job.allocation.nodes for job in (first, rig.submit(1))] == [("n2",), ("n2",)]
    assert condition(rig).state == "DEGRADED"
    assert "GPU-0 needs a reset" in condition(rig).message
    assert "allowed-gpu-devices" in condition(rig).message


def test_a_job_waits_at_no_cost_for_its_only_node_to_be_fixed():
    rig = Rig(nodes=1)
    job = rig.submit(1)
    for _ in range(10):
        assert not ready(rig, job, BAD)
        assert (job.state, job.retry.infra_failures) == (State.PENDING, 0)
        assert "GPU-0 needs a reset" in job.message
        rig.wait(UNFIT_GPUS_S)
    assert ready(rig, job, "GPU-0") == ["GPU-0"]


def test_a_node_with_an_unfit_gpu_still_runs_its_jobs_and_those_without_gpus():
    rig = Rig(nodes=1)
    running = rig.submit(1)
    ready(rig, running, "GPU-1")
    ready(rig, rig.submit(1), BAD)
    assert (running.state, rig.submit(0).state) == (State.RUNNING, State.STARTING)


def test_under_the_plugin_mig_is_named_as_the_cause():
    rig = Rig(nodes=1, facts=PLUGIN)
    job = rig.submit(1)
    assert not ready(rig, job, "MIG-0", "MIG-1")
    assert job.state == State.PENDING
    assert "MIG-0 is a MIG instance, but YARN's plugin grants only whole" in condition(rig).message


def test_jobs_of_one_gpu_get_an_instance_each_once_the_whole_gpus_are_taken():
    rig = Rig(nodes=1)
    given = [ready(rig, rig.submit(1), "MIG-0", "GPU-1", "MIG-1", "MIG-2") for _ in range(4)]
    assert given == [["GPU-1"], ["MIG-0"], ["MIG-1"], ["MIG-2"]]
    assert condition(rig).state == "READY"


def test_a_job_of_several_gpus_leaves_a_node_with_instances_for_good():
    rig = Rig()
    job = rig.submit(2, constraints=SEVERAL)
    assert not ready(rig, job, "MIG-0", "MIG-1", "MIG-2", "MIG-3")
    assert (job.allocation.nodes, job.retry.infra_failures) == (("n2",), 0)
    waiting = rig.submit(4, constraints=SEVERAL)
    assert waiting.state == State.PENDING
    assert "MIG" in waiting.message


def test_mig_is_mentioned_only_once_a_node_has_it():
    rig = Rig(nodes=1)
    request = SizeRequest(workers=1, gpus=5, constraints=SEVERAL)
    with pytest.raises(YarnGpuError) as refusal:
        rig.core.size(request)
    assert "MIG" not in str(refusal.value)
    ready(rig, rig.submit(1), "MIG-0", "MIG-1", "MIG-2", "MIG-3")
    with pytest.raises(YarnGpuError, match="no node has whole GPUs"):
        rig.core.size(request)


def test_a_reload_of_the_queues_keeps_what_is_known_of_mig():
    rig = Rig()
    assert ready(rig, rig.submit(1), "MIG-0", "MIG-1", "MIG-2", "MIG-3")
    rig.handle(ev.QueuesChanged({}))
    assert rig.submit(2, constraints=SEVERAL).allocation.nodes == ("n2",)


def test_a_node_whose_count_leaves_out_its_mig_cards_takes_gangs():
    rig = Rig(nodes=1)
    whole = [f"GPU-{number}" for number in range(1, 5)]
    empty = Gpu("GPU-5", defect="is in MIG mode, with no instance to use")
    assert ready(rig, rig.submit(4, constraints=SEVERAL), "MIG-0", *whole, empty) == whole
    assert condition(rig).state == "READY"


SMALL, LARGE = Gpu("MIG-0", memory_mib=4864), Gpu("MIG-1", memory_mib=20096)
MIXED = (SMALL, Gpu("GPU-1", memory_mib=40960), Gpu("GPU-2", memory_mib=40960), LARGE)


def on_one_machine(devices, workers=1, **resources):
    spec = JobSpec(command="true", workers=workers, resources=ResourceRequest(**resources))
    node = ev.NodeReport("here", None, gpus=devices)
    fitted = within_devices(requests_for({"": spec}, None), None, [node])
    assert fitted.asked[0].constraints == Constraints()
    return fitted.asked[0].gpus, fitted.devices


def test_on_one_machine_a_job_is_kept_to_the_devices_that_suit_it():
    assert on_one_machine(MIXED, gpus=1) == (1, None)
    assert on_one_machine(MIXED, gpus=2, min_gpu_memory_mib=20480) == (2, ("GPU-1", "GPU-2"))
    assert on_one_machine((SMALL, LARGE), gpus=1, min_gpu_memory_mib=20480) == (1, ("MIG-1",))
    assert on_one_machine((SMALL, LARGE), gpus=2, min_gpus=1) == (1, ("MIG-0", "MIG-1"))


def test_on_one_machine_a_job_that_no_devices_suit_is_refused():
    for devices, workers, gpus in [((SMALL, LARGE), 1, 2), ((SMALL, LARGE), 2, 1), (MIXED, 1, 3)]:
        with pytest.raises(YarnGpuError, match="or one MIG instance"):
            on_one_machine(devices, workers, gpus=gpus)
    with pytest.raises(YarnGpuError, match="accepts none of the GPUs here"):
        on_one_machine(MIXED, gpus=1, gpu_model="H100")
