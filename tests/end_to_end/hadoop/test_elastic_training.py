"""Real training scripts change their size on YARN, and end as if they had not."""

import pytest
from elastic_runs import STEPS, ElasticRun

pytestmark = [pytest.mark.slow, pytest.mark.hadoop]


@pytest.mark.parametrize("name", ["ddp", pytest.param("trainer", marks=pytest.mark.extended)])
def test_a_job_shrinks_for_an_urgent_one_and_grows_back_with_no_step_lost(yarn, gate, name):
    ElasticRun(yarn, gate, name).assert_shrinks_and_grows()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["ddp", "trainer"])
def test_a_job_goes_on_from_its_checkpoint_with_the_node_that_is_left(yarn, gate, name):
    run = ElasticRun(yarn, gate, name)
    run.until_steps_on(2, attempt=1)
    yarn.run("checkpoints", run.job, "--save")
    status = yarn.status(run.job)
    yarn.kill(status["attempts"][0]["workers"][1]["node"], containers=True)
    reasons = run.finish()
    assert reasons[0] in ("NODE_LOST", "MASTER_LOST")
    assert len(yarn.status(run.job)["attempts"][-1]["workers"]) == 1
    saved = status["checkpoint"]["step"]
    assert run.steps(attempt=len(reasons)) == list(range(saved + 1, STEPS + 1))
