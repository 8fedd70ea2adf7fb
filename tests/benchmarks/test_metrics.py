import pytest
from benchmark_runs import medians, tiny


@pytest.mark.slow
@pytest.mark.extended
def test_the_benchmark_reads_both_shapes_of_job(tmp_path):
    assert medians(tiny("metrics", tmp_path), "First read").keys() == {"1 metric", "100 metrics"}
