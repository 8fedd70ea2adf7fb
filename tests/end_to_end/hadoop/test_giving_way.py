import pytest
from giving_way import give_way

pytestmark = pytest.mark.hadoop


def test_a_job_that_started_early_gives_way_and_loses_no_step(yarn, tmp_path):
    give_way(yarn, tmp_path)
