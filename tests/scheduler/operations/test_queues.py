import pytest
from past import engine_on, past_job, record

from yarn_gpu.spec import CheckpointPolicy, JobSpec
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.operations.queues import Reloader


@pytest.fixture
def reloading(journal, tmp_path):
    """A job that waits in the queue `a`, and asks for slices of two hours."""

    def write(queues):
        path.write_text(f"state_dir: state\nbackend: local\nqueues: {queues}\n")

    def reload(queues):
        write(queues)
        reloader.reload()
        return engine.job("1")

    path = tmp_path / "scheduler.yaml"
    write("{a: {}}")
    spec = JobSpec(command="true", time_slice_s=7200, checkpoint=CheckpointPolicy()).to_proto()
    job = past_job(1, state=State.PENDING, queue="a", gpus=8, can_save=True, time_slice_s=7200)
    record(journal, [job], spec=spec)
    reload.config, reload.engine = config, engine = load_config(path), engine_on(journal)
    reloader = Reloader(config, path)
    reloader.engine = engine
    return reload


def test_a_waiting_job_gets_the_shorter_of_its_own_slice_and_its_queues(reloading):
    queues = ("{a: {time_slice: 1h}}", "{a: {time_slice: 3h}}", "{a: {time_slice: 1m}}", "{a: {}}")
    assert [reloading(each).request.time_slice_s for each in queues] == [3600, 7200, 60, 7200]


def test_a_job_waits_for_its_queue_to_come_back(reloading):
    def reason(queues):
        return reloading.engine.waiting_reason(reloading(queues)).reason

    assert reason("{b: {}}") == "QUEUE_REMOVED"
    assert reason("{a: {yarn_queue: ml}}") != "QUEUE_REMOVED"
    # Which the backend reads at each launch.
    assert reloading.config.queues["a"].yarn_queue == "ml"
