import pytest
from benchmark_runs import medians, tiny

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_no_fault_of_the_active_scheduler_or_its_database_harms_a_job(tmp_path):
    found = tiny("failover", tmp_path, "--no-hadoop")
    assert len(medians(found, "Until it serves")) == 5
    assert found["problems"] == []
    assert found["acknowledged"] > 10
