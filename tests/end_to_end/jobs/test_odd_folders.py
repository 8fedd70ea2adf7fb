import pytest
from harness import LocalCluster

pytestmark = pytest.mark.slow


def test_a_colon_in_the_state_folder_splits_no_search_path(tmp_path):
    ask = "import yarn_gpu, _yarn_gpu_mpi_exit as hook; print(yarn_gpu.__file__, hook.__file__)"
    with LocalCluster(tmp_path / "12:30") as cluster:
        job = cluster.submit(["python3", "-S", "-c", ask])
        cluster.succeeds(job)
        [line] = cluster.lines(job)
    assert "/python/yarn_gpu/__init__.py " in line
    assert line.endswith("/rank_path/_yarn_gpu_mpi_exit.py")
